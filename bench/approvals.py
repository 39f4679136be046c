"""What an agent waits for at the hook and at the approval gate."""

import json
import sqlite3
import statistics
import subprocess
import sys
from contextlib import closing
from functools import partial

from bench.figures import Figure, medians, milliseconds, p99
from quotad import hook
from tests.lab.actions import Billing, refund
from tests.lab.boxes import Box
from tests.lab.daemon import QUOTAD
from tests.lab.providers import Caller

STORED = 100_000


def store_copies(daemon):
    with closing(sqlite3.connect(daemon.state_dir / "ledger.db")) as database, database:
        (_, _, subject, at, _, data) = database.execute("SELECT * FROM quotad_proposals").fetchone()
        rows = ((f"{each:x}", f"old-{each // 30}", subject, at - each, "denied", data) for each in range(STORED))
        database.executemany("INSERT INTO quotad_proposals VALUES (?, ?, ?, ?, ?, ?)", rows)


def measure(world, daemon, keep):
    box = keep(Box(world))
    daemon.env["QUOTAD_ACTIONS"] = json.dumps(keep(Billing()).settings)
    rules = [{"command": ["git push", "rm -rf"], "verdict": "escalate"}, {"path": ".env", "verdict": "block"}]
    daemon.start().attach("agent", box, tools={"rules": rules}, proposals={"per_hour": 1000})

    def run(*command):
        call = {"command": f"ls -l {world.next_number()} | sort"}
        event = json.dumps({"hook_event_name": "PreToolUse", "cwd": "/", "tool_name": "Bash", "tool_input": call})
        with box.inside():
            return milliseconds(partial(subprocess.run, command, input=event, text=True, check=True))

    commands = [(sys.executable, "-c", "pass"), (QUOTAD, "hook"), (sys.executable, "-IS", hook.__file__)]
    bare, *hooks = medians(41, *(partial(run, *command) for command in commands))
    for name, taken in zip(("quotad hook", "hook.py by itself"), hooks, strict=True):
        yield Figure(name, taken, "ms", f"<= {max(40, round(2 * bare))}", f"{taken / bare:.1f} times python -c pass")

    caller = Caller(box)

    def propose():
        assert caller.call("/v1/proposals", refund()).status == 202

    propose()
    store_copies(daemon)
    times = [milliseconds(propose) for _ in range(300)]
    yield Figure(f"a proposal, with {STORED:,} stored", statistics.median(times), "ms", "<= 5", f"p99 {p99(times):.1f}")
