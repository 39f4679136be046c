"""The rules for proposals and tool calls."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quotad import hook
from quotad.policy.rules import Proposals, Tools

ONLY_SOME = Tools(
    default="block",
    rules=[{"command": ["git status", "ls"], "verdict": "allow"}, {"path": "/work/*", "verdict": "allow"}],
)
NO_PUSH = Tools(rules=[{"command": "git push --force*", "verdict": "block"}])


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("git status -s && ls 2>&1", "allow"),
        ("ls; rm a", "block"),
        ("ls $(rm a)", "block"),
        ("ls `rm a`", "block"),
        ("ls\nrm a", "block"),
        ("ls & rm a", "block"),
        ("./ls", "block"),
        ("git -c alias.status=push status", "block"),
        ("", "block"),
    ],
)
def test_to_be_allowed_every_command_must_start_with_a_rules_words(command, verdict):
    assert ONLY_SOME.judge("Bash", [], command).verdict == verdict


def test_to_be_allowed_every_path_must_fit():
    assert [ONLY_SOME.judge("Edit", paths, "").verdict for paths in (["/work/a"], ["/work/a", "/etc/a"])] == [
        "allow",
        "block",
    ]


@given(
    st.lists(st.sampled_from(["ls", "&&", ";", "|", "sudo", "env A=1", "bash -c '", "(", "\n"])),
    st.sampled_from(["git", "/bin/git", '"git"']),
)
def test_a_blocked_command_is_found_wherever_it_stands(before, program):
    assert (
        NO_PUSH.judge("Bash", [], f"{' '.join(before)} {program} -C a push origin --force-with-lease").verdict
        == "block"
    )
    assert NO_PUSH.judge("Bash", [], f"{' '.join(before)} {program} push; echo --force").verdict == "allow"


@given(st.text(alphabet="ab@.,; <>/#\n", max_size=8))
def test_an_allowed_recipient_cannot_bring_another_along(other):
    rules = Proposals(rules=[{"recipient": "*@example.com", "verdict": "allow"}])
    for recipient in (f"{other}x@evil.test{other}a@example.com", ["a@example.com", f"{other}x@evil.test"]):
        assert rules.judge("mail", {"recipient": recipient}, reversible=False).verdict == "escalate"
    assert rules.judge("mail", {"recipient": "A.b+c@Example.COM"}, reversible=False).verdict == "allow"
    assert rules.judge("mail", {}, reversible=False).verdict == "escalate"


@given(st.floats(-1000, 1000))
def test_amounts_are_compared_whatever_their_sign(amount):
    rules = Proposals(rules=[{"amount_up_to": "0.1", "verdict": "allow"}, {"amount_above": 100, "verdict": "block"}])
    expected = "allow" if abs(amount) <= 0.1 else "block" if abs(amount) > 100 else "escalate"
    assert rules.judge("refund", {"amount": amount}, reversible=False).verdict == expected


@pytest.mark.parametrize("recipient", ["r&d@rival.com", "a=b@rival.com", "a@rival.com(x)", "*@rival.com"])
def test_a_blocked_recipient_is_found_however_it_is_spelled(recipient):
    rules = Proposals(rules=[{"recipient": "*@rival.com", "verdict": "block"}])
    assert rules.judge("mail", {"recipient": recipient}, reversible=True).verdict == "block"


def test_a_blocked_folder_and_a_word_before_a_redirect_are_found():
    rules = Tools(rules=[{"path": "~/.ssh/*", "verdict": "block"}, {"command": "rm -rf", "verdict": "block"}])
    assert rules.judge("Grep", ["/root/.ssh"], "").verdict == "block"
    assert rules.judge("Bash", [], "rm -rf>/dev/null a").verdict == "block"
    assert rules.judge("Grep", ["/root/.ssh-notes"], "rm a").verdict == "allow"


def test_an_approver_is_shown_a_tools_parameters_and_each_tells_calls_apart():
    def call(**given):
        event = {"hook_event_name": "PreToolUse", "tool_name": "mcp__pay", "cwd": "/", "tool_input": given}
        return hook.describe(json.dumps(event).encode())

    assert call(amount=9000, path=[{"x": 1}])["shown"] == {"amount": "9000", "path": "[{'x': 1}]"}
    assert call(description="a")["digest"] != call(description="b")["digest"]
