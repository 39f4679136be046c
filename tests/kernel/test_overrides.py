"""An override that cannot be enforced is refused, and any can be withdrawn."""

import pytest

from quotad.errors import NotFound, Unenforceable
from tests.lab.traffic import try_connect
from tests.lab.world import OTHER_PUBLIC, PUBLIC


def test_one_that_cannot_be_enforced_is_refused_and_pauses_nothing(daemon, session, box, receiver):
    daemon.attach(session, box, network={"allow": ["public"]})
    with pytest.raises(Unenforceable, match="no workspace"):
        daemon.client.override(session, "limits.disk_space", "1Gi", ttl="1h", reason="a test")
    status = daemon.client.status(session)
    assert (status["state"], status["overrides"], box.frozen) == ("open", [], False)
    assert try_connect(box, PUBLIC[4], receiver.port) == "open"


def test_one_that_is_withdrawn_ends_at_once_and_alone(daemon, session, box, receiver):
    def reaches():
        return [try_connect(box, each[4], receiver.port) for each in (PUBLIC, OTHER_PUBLIC)]

    daemon.attach(session, box)
    for each in (PUBLIC, OTHER_PUBLIC):
        daemon.client.override(session, "network.allow", each[4], ttl="1h", reason="a test")
    assert reaches() == ["open", "open"]

    assert daemon.cli("withdraw", session, "network.allow", PUBLIC[4], "--reason", "a typo").returncode == 0

    assert reaches() == ["refused", "open"]
    assert daemon.events(session, "override_withdrawn")[0]["reason"] == "a typo"
    assert daemon.client.withdraw(session, "Network.Allow", reason="done")["overrides"] == []
    assert reaches() == ["refused", "refused"]
    with pytest.raises(NotFound, match="no override"):
        daemon.client.withdraw(session, "network.allow", reason="again")


def test_a_session_that_a_withdrawal_puts_in_breach_is_only_paused(daemon, session, box, receiver):
    profile = {"network": {"allow": ["public"]}, "budgets": {"connections": 1}, "breaker": {"action": "terminate"}}
    daemon.attach(session, box, **profile)
    daemon.client.override(session, "budgets.connections", "9", ttl="1h", reason="a test")
    assert [try_connect(box, PUBLIC[4], receiver.port) for _ in range(2)] == ["open", "open"]
    daemon.client.withdraw(session, "budgets.connections", reason="a test")
    assert daemon.wait_for_trip(session)["action"] == "pause"
    assert (box.frozen, box.empty) == (True, False)
