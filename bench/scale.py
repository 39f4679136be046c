"""The whole daemon, as the number of sandboxes grows. Each has a cgroup, a veth, budgets and every signal."""

import json
import os
import signal
import socket
import sqlite3
import statistics
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import psutil

from bench import upstream
from bench.figures import Figure, medians, milliseconds, p99
from bench.gateway import PORT, UPSTREAM, Child, Target, freeze_times, megabytes
from quotad.core import chain
from tests.lab.boxes import Box, Crowd
from tests.lab.providers import Caller
from tests.lab.receivers import Owner
from tests.lab.world import PRIVATE, PUBLIC, RESOLVER, eventually

SIZES, EVENTS, REST_SECONDS = (10, 100, 1000), 1_000_000, 40
JOB = {
    "budgets": {"cpu_time": "1h", "wall_time": "24h", "network_sent": "1Gi", "connections": 0, "api_usd": "$5"},
    "network": {"allow": ["pypi.org", PUBLIC[4]]},
}
FLOOD = """
import itertools, socket, sys
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
for number in itertools.islice(itertools.count(), 10**8):
    query = b"\\0\\1\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\10%08d\\4test\\0\\0\\1\\0\\1" % number
    sender.sendto(query, (sys.argv[1], int(sys.argv[2]) or 1 + number % 65535))
"""


def at_rest(enforcer):
    """Percent of one core. The first wait lets what the attaches began end."""
    time.sleep(5)
    before = sum(enforcer.cpu_times()[:2])
    time.sleep(REST_SECONDS)
    return (sum(enforcer.cpu_times()[:2]) - before) / REST_SECONDS * 100


def grow(world, daemon, keep, boxes):
    enforcer = psutil.Process(daemon.process.pid)
    for size in SIZES:
        added, is_last = keep(Crowd(world, size - len(boxes))).boxes, size == SIZES[-1]
        times = [milliseconds(partial(daemon.client.attach, box.link, profile="job", **box.target)) for box in added]
        boxes += added
        yield Figure(f"{size}: attach, median of the last 100", statistics.median(times[-100:]), "ms", "<= 15")
        yield Figure(f"{size}: enforcer at rest", at_rest(enforcer), "%", "<= 1" * is_last)
        yield Figure(f"{size}: enforcer resident", megabytes(enforcer), "MB", "<= 100" * is_last)
        yield Figure(f"{size}: edge resident", megabytes(*enforcer.children()), "MB", "<= 80" * is_last)


def store_events(daemon, sessions):
    with closing(sqlite3.connect(daemon.state_dir / "quotad.db")) as database, database:
        last, previous = database.execute("SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1").fetchone()
        for seq in range(last + 1, EVENTS + 1):
            event = {"at": time.time(), "kind": "warning", "session": sessions[seq % len(sessions)]}
            event |= {"rule": "budgets.cpu_time", "limit": 3600, "used": 2880}
            row = (seq, event["at"], event["session"], json.dumps(event), previous, chain.link(seq, previous, event))
            database.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", row)
            previous = row[-1]


def commands(daemon, session):
    asked = {
        "quotad status": partial(daemon.cli, "status", check=True),
        "quotad top": partial(daemon.cli, "top", check=True),
        "/metrics": partial(daemon.client.call, "GET", "/metrics"),
        "quotad events": partial(daemon.cli, "events", check=True),
        "quotad explain ID": partial(daemon.cli, "explain", session, check=True),
    }
    for name, taken in zip(asked, medians(7, *(partial(milliseconds, each) for each in asked.values())), strict=True):
        yield Figure(f"{name}, with {EVENTS:,} events", taken, "ms", "<= 300")


def reload_time(daemon, **job):
    """From the signal until the daemon says that the new policy is in force."""
    daemon.profiles["job"] |= job
    daemon.write_policy()
    with daemon.log.open() as log:
        log.seek(0, os.SEEK_END)
        started = time.perf_counter()
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: '"policy_loaded"' in log.read(), 30)
    return (time.perf_counter() - started) * 1000


def reloads(daemon):
    edits = {
        "another profile": lambda step: daemon.profiles.update(other={"budgets": {"connections": step}}) or {},
        "everyone's budget": lambda step: {"budgets": JOB["budgets"] | {"cpu_time": f"{step}h"}},
        "everyone's allowlist": lambda step: {"network": {"allow": [*JOB["network"]["allow"], f"203.0.113.{step}"]}},
    }
    for name, edit in edits.items():
        times = [time.sleep(1) or reload_time(daemon, **edit(step)) for step in range(20, 23)]
        yield Figure(f"reload that changes {name}", statistics.median(times), "ms", "<= 200")


def flooded(world, daemon):
    with ExitStack() as stack:
        callers, askers, scanners, victim = (stack.enter_context(closing(Box(world))) for _ in range(4))
        daemon.define("flooder", gateway={"upstreams": ["openai"]}, network={"allow": ["pypi.org"]})
        for box in (callers, askers, scanners):
            daemon.client.attach(box.link, profile="flooder", **box.target)
        floods = [
            Child(world.internet, [sys.executable, "-m", upstream.__name__, str(PORT)]),
            Target(callers, f"http://{Caller(callers).address}/openai", daemon.folder).start_load(256, 1, 120),
            Child(askers, [sys.executable, "-c", FLOOD, RESOLVER, "53"]),
            Child(scanners, [sys.executable, "-c", FLOOD, PRIVATE[4], "0"]),
        ]
        for flood in floods:
            stack.enter_context(closing(flood))
        times = freeze_times(victim, daemon, "victim")
        assert all(flood.process.poll() is None for flood in floods)
    beside = f"median {statistics.median(times):.1f}"
    yield Figure("kernel trip to freeze set, under three floods, p99", p99(times), "ms", "<= 20", beside)


def all_trip(daemon, boxes, owner):
    senders = [box.socket(socket.AF_INET, socket.SOCK_DGRAM) for box in boxes]
    started = time.perf_counter()
    for sender in senders:
        with sender:
            sender.sendto(b"one flow too many", (PUBLIC[4], 9))
    for box in boxes:
        eventually(lambda box=box: box.frozen, 30)
    yield Figure(f"{len(boxes)} trips at once, until all are frozen", time.perf_counter() - started, "s", "<= 1")
    sessions, deadline = {box.link for box in boxes}, time.monotonic() + 60
    while (
        untold := sessions - {each["session"] for each in owner.data("trip.firing")}
    ) and time.monotonic() < deadline:
        time.sleep(0.2)
    beside = f"the last arrived after {time.perf_counter() - started:.1f} s"
    yield Figure("of those, missing at the webhook", len(untold), "", "<= 0", beside)
    recorded = {each["session"] for each in daemon.client.events(None, 20_000) if each["kind"] == "tripped"}
    yield Figure("of those, missing from the audit trail", len(sessions - recorded), "", "<= 0")


def measure(world, daemon, keep):
    owner, boxes = keep(Owner()), []
    daemon.env["QUOTAD_RECEIVERS"] = json.dumps({"owner": owner.settings})
    daemon.env["QUOTAD_UPSTREAMS"] = json.dumps({"openai": {"kind": "openai", "url": UPSTREAM, "key": "sk-real"}})
    daemon.start().define("job", **JOB)
    yield from grow(world, daemon, keep, boxes)
    daemon.kill()
    store_events(daemon, [box.link for box in boxes])
    yield Figure("restart after kill -9, until it answers", milliseconds(daemon.start) / 1000, "s", "<= 3")
    yield from commands(daemon, boxes[0].link)
    yield from reloads(daemon)
    yield from flooded(world, daemon)
    yield from all_trip(daemon, boxes, owner)
