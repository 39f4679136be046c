"""The hook, run as the agents run it: by a shell in the sandbox, with the tool going ahead unless it blocks."""

import json
import re
import signal
import subprocess
import time

import pytest

from quotad import hook
from tests.lab.daemon import QUOTAD, shared_folder
from tests.lab.world import eventually

RULES = [
    {"tool": "Bash", "command": ["rm -rf /", "curl"], "verdict": "block", "reason": "not here"},
    {"command": "git push", "verdict": "escalate"},
    {"path": [".env", "/etc/*"], "verdict": "block"},
]
CONFIGURED = json.loads(subprocess.check_output([QUOTAD, "hook", "--print-config"]))["hooks"]["PreToolUse"][0]["hooks"][
    0
]


def event(tool="Bash", cwd="/tmp", **given):
    return json.dumps({"hook_event_name": "PreToolUse", "cwd": str(cwd), "tool_name": tool, "tool_input": given})


def blocked(box, payload, command=f"{QUOTAD} hook"):
    """The reason, if an agent would not run the tool."""
    child = box.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    printed, reason = child.communicate(payload, timeout=CONFIGURED["timeout"])
    assert printed == ""
    return reason if child.returncode == 2 else ""


def test_rules_block_by_tool_command_and_resolved_path_and_denials_are_counted(daemon, session, box):
    daemon.attach(session, box, tools={"rules": RULES}, signals={"denied_burst": {"above": 5}})
    (folder := shared_folder()).joinpath("innocent").symlink_to("/etc/passwd")
    allowed = [event(command="ls -l"), event("Read", file_path="README.md"), event("mcp__notes__add", text="curl")]
    assert [blocked(box, each, CONFIGURED["command"]) for each in allowed] == [""] * 3
    refused = [
        event(command="cd /; /usr/bin/curl example.test"),
        event(command=["bash", "-lc", "sudo rm  -rf '/'"]),
        event("Read", folder, file_path="innocent"),
        event("Edit", file_path="../etc/hosts"),
        event("NotebookEdit", notebook_path="a/.env"),
        event("apply_patch", command="*** Begin Patch\n*** Update File: app/.env\n*** End Patch"),
    ]
    reasons = [blocked(box, each) for each in refused]
    assert reasons[0] == "quotad: the policy blocks this: not here\n"
    assert all("the policy blocks this" in reason for reason in reasons)
    assert sum(each["count"] for each in daemon.events(session, "denied") if each["rule"] == "tools") == 6
    assert eventually(lambda: daemon.client.status(session)["signals"])[0]["rule"] == "signals.denied_burst"


def test_an_escalated_call_goes_through_once_after_approval(daemon, session, box):
    daemon.attach(session, box, tools={"rules": RULES})
    push = event(command="git push origin main", description="first try")
    (proposal,) = {re.search(r"proposal (\w+)", blocked(box, push))[1] for _ in range(2)}
    assert "git push origin main" in daemon.cli("approve", proposal).stdout
    assert "must approve" in blocked(box, event(command="git push origin main --force"))
    assert blocked(box, event(command="git push origin main", description="second try")) == ""
    assert "must approve" in blocked(box, push)


def test_loops_are_blocked_and_the_budget_trips(daemon, session, box):
    daemon.attach(session, box, budgets={"tool_calls": 6}, signals={"loop": {"above": 2, "polling_tools": "Wait"}})
    assert [bool(blocked(box, event(command="make"))) for _ in range(3)] == [False, False, True]
    assert [blocked(box, event("Wait")) for _ in range(4)] == [""] * 4
    last = box.spawn(f"{QUOTAD} hook", stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    last.stdin.write(event(command="ls"))
    last.stdin.close()
    assert daemon.wait_for_trip(session)["rule"] == "budgets.tool_calls"
    assert last.poll() in (None, 2)


def test_an_observed_session_is_not_blocked(daemon, session, box):
    daemon.attach(session, box, mode="observe", tools={"rules": RULES})
    assert blocked(box, event(command="curl a")) == ""
    assert daemon.events(session, "would_deny")[0]["rule"] == "tools"


def test_every_failure_blocks(daemon, session, box, new_box):
    daemon.attach(session, box)
    assert blocked(box, event(command="ls")) == ""
    shapes = ["", "{", "[]", "null", "[" * 100_000, event(command=7), event(file_path={"a": 1}), event(file_path="a\0")]
    shapes += [event().replace("PreToolUse", "PostToolUse"), event().replace("{}", '"ls"'), event(tool=None)]
    shapes += [event(command="a" * 200_000), event(command="\ud800")]
    assert [shape[:40] for shape in shapes if not blocked(box, shape)] == []
    assert blocked(box, "", f"{QUOTAD} hook <&-")
    assert "no answer from quotad" in blocked(new_box(), event(command="ls"))
    missing = CONFIGURED["command"].replace("hook.py", "gone.py")
    assert blocked(box, event(command="ls"), missing)
    assert blocked(box, "", "sh -c 'kill -SEGV $$' ||" + CONFIGURED["command"].partition("||")[2])


@pytest.mark.timeout(60)
def test_a_hang_blocks_before_the_agents_timeout(own_daemon, box):
    daemon = own_daemon().start()
    daemon.attach("hung", box)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        started, silent = time.monotonic(), box.spawn(f"{QUOTAD} hook", stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        assert f"no decision in {hook.SECONDS} s" in blocked(box, event(command="ls"))
        assert (silent.wait(5), bool(silent.stderr.read())) == (2, True)
        assert time.monotonic() - started < CONFIGURED["timeout"] / 2
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_an_approval_is_not_used_up_by_a_call_that_is_refused(daemon, session, box):
    daemon.attach(session, box, tools={"rules": RULES}, budgets={"tool_calls": 0})
    push = event(command="git push origin main")
    proposal = re.search(r"proposal (\w+)", blocked(box, push))[1]
    assert daemon.cli("approve", proposal).returncode == 0
    refused = box.spawn(f"{QUOTAD} hook", stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    refused.stdin.write(push)
    refused.stdin.close()
    assert daemon.wait_for_trip(session)["rule"] == "budgets.tool_calls"

    daemon.client.override(session, "budgets.tool_calls", "9", ttl="1h", reason="a test")
    daemon.client.command(session, "resume", "a test")

    assert refused.wait() == 2
    assert blocked(box, push) == ""
    assert "must approve" in blocked(box, push)
    assert daemon.client.status(session)["used"]["tool_calls"] == 1
