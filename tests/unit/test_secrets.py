"""Secrets in command lines and in settings, and the two things that are hashed or signed."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quotad.core import chain
from quotad.core.evidence import masked_command
from quotad.daemon.settings import load_settings
from quotad.errors import BadInput, Refused
from quotad.outbound.webhooks import signature
from quotad.store.tokens import Tokens


@pytest.mark.parametrize(
    "arguments",
    [
        ["psql", "postgres://app:hunter2@db/prod"],
        ["git", "clone", "https://hunter2@github.com/a/b"],
        ["curl", "-H", "Authorization: Bearer hunter2"],
        ["curl", "-H", "X-Api-Key: hunter2"],
        ["curl", "-u", "me:hunter2"],
        ["curl", "https://a.test/?page=2&access_token=hunter2&x=1"],
        ["curl", "-d", '{"client_secret": "a hunter2"}'],
        ["mysql", "-phunter2"],
        ["tool", "--api-key=hunter2"],
        ["tool", "--db-password", "two words hunter2"],
        ["env", "AWS_SECRET_ACCESS_KEY=a/b+hunter2", "aws"],
        ["sh", "-c", "login --token hunter2 && TOKEN='x hunter2' run"],
        ["tool", "sk-ant-hunter2hunter2"],
        ["tool", "0123456789abcdefhunter2abcdef"],
    ],
    ids=lambda arguments: arguments[-1][:20],
)
def test_a_secret_in_an_argument_is_masked(arguments):
    masked = masked_command(arguments)
    assert masked.startswith(arguments[0])
    assert "hunter2" not in masked


def test_an_ordinary_command_stays_readable():
    command = "/usr/bin/python3 -m pytest tests/unit/test_parsers.py --maxfail=2 -j 8 https://pypi.org/simple/"
    assert masked_command(command.split()) == command


@given(st.lists(st.text(st.characters() | st.sampled_from("\udc80\x1b\n"))))
def test_any_command_line_gives_one_short_printable_line(arguments):
    masked = masked_command(arguments)
    assert (masked.isprintable(), len(masked) <= 300) == (True, True)


@pytest.mark.parametrize("unit", ["-", "a", "key", "://", "-key ", "a="])
def test_a_hostile_command_line_is_masked_quickly(unit):
    started = time.process_time()
    masked_command([unit * 100_000] * 1000)
    assert time.process_time() - started < 2


def test_the_signature_matches_the_specifications_vector():
    vector = "v1,Th1fFlr0D/AXwT45+fnptn3rHYpnhY1XfT0KNJWVZsQ="
    assert signature("whsec_dGVzdC1rZXk=", "msg_1", 1700000000, b"{}") == vector
    assert signature("whsec_b2xk whsec_dGVzdC1rZXk=", "msg_1", 1700000000, b"{}").split()[1] == vector


@given(st.lists(st.text(), min_size=3, max_size=8), st.data())
def test_no_event_can_be_changed_dropped_or_moved_unnoticed(reasons, data):
    records, previous = [], chain.START
    for seq, reason in enumerate(reasons, 1):
        own = chain.link(seq, previous, {"reason": reason})
        records.append({"seq": seq, "previous": previous, "hash": own, "event": {"reason": reason}})
        previous = own
    assert chain.verify(records) == {"first": 1, "last": len(reasons), "head": previous}

    index = data.draw(st.integers(1, len(records) - 2))
    before, victim, after = records[:index], records[index], records[index + 1 :]
    forged = victim | {"event": {}, "hash": chain.link(victim["seq"], victim["previous"], {})}
    for broken in (before + after, [*before, victim | {"event": {}}, *after], [*before, forged, *after], records[::-1]):
        with pytest.raises(Refused, match="broken"):
            chain.verify(broken)


def test_a_token_opens_only_under_its_own_key_and_name(tmp_path):
    Tokens(tmp_path, lambda: "first").keep("a", "hunter2")
    (tmp_path / "tokens/b").write_bytes((tmp_path / "tokens/a").read_bytes())
    assert [Tokens(tmp_path, lambda: "first").read(name) for name in "ab"] == ["hunter2", None]
    assert Tokens(tmp_path, lambda: "second").read("a") is None


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("{kind: pagerduty, routing_kee: hunter2}", "did you mean routing_key"),
        ("{kind: pager, routing_key: hunter2}", "one of alertmanager, pagerduty, slack, webhook"),
        ("{kind: webhook, url: hunter2, secret: hunter2}", "not a web address"),
        ("{kind: slack, url: [hunter2]}", "single value"),
        ("{kind: slack, url: hunter2, min_severity: loud}", "'critical'"),
    ],
)
def test_a_fault_in_the_settings_is_placed_and_quotes_no_secret(tmp_path, monkeypatch, line, complaint):
    (tmp_path / "settings.yaml").write_text(f"receivers:\n  oncall: {line}\n")
    monkeypatch.setenv("QUOTAD_SETTINGS_FILE", str(tmp_path / "settings.yaml"))
    with pytest.raises(BadInput, match=rf"settings\.yaml:2: receivers\.oncall.*{complaint}") as raised:
        load_settings()
    assert "hunter2" not in str(raised.value)


def test_a_secret_may_come_from_the_environment_beside_the_file(tmp_path, monkeypatch):
    (tmp_path / "settings.yaml").write_text("issuers:\n  Vault: {kind: Vault, url: 'https://vault.test'}\n")
    monkeypatch.setenv("QUOTAD_SETTINGS_FILE", str(tmp_path / "settings.yaml"))
    monkeypatch.setenv("QUOTAD_ISSUERS__VAULT__TOKEN", "hunter2")
    monkeypatch.setenv("QUOTAD_TOKEN_KEY", "hunter3")
    settings = load_settings()
    assert (settings.issuers["vault"].token.reveal(), settings.token_key.reveal()) == ("hunter2", "hunter3")
    assert "hunter" not in repr(settings)
