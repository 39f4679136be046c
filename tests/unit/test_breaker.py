from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quotad.core import breaker, budgets
from quotad.core.breaker import POSTURE, Input, Position
from quotad.core.overrides import Override
from quotad.core.session import Session
from quotad.errors import Refused
from quotad.policy.schema import Profile

STRENGTH = ["none", "isolate", "pause", "terminate"]
inputs = st.lists(st.sampled_from(Input), max_size=12)


def new_session(**profile):
    return Session(id="s", profile=Profile.model_validate({"name": "p", **profile}), policy_sha256="", opened_at=0)


def override(rule, value, expires_at=10):
    return Override(rule=rule, value=value, reason="a test", by="root", expires_at=expires_at)


@given(inputs)
def test_only_resume_loosens_and_nothing_leaves_closed(sequence):
    position = Position.RUNNING
    for given_input in sequence:
        before = position
        with suppress(Refused):
            position = breaker.move(position, given_input)
        if given_input is not Input.RESUME:
            assert STRENGTH.index(POSTURE[position].hold) >= STRENGTH.index(POSTURE[before].hold)
        assert before is not Position.CLOSED or position is Position.CLOSED
        assert POSTURE[position].cut == (position is not Position.RUNNING)


@given(st.lists(st.sampled_from([each for each in Input if each not in breaker.BY_HAND])))
def test_after_an_edit_only_a_person_can_destroy(sequence):
    position = breaker.move(Position.RUNNING, Input.EDIT)
    for given_input in sequence:
        position = breaker.move(position, given_input)
    assert POSTURE[position].hold == "pause"


@given(inputs)
def test_a_session_keeps_its_first_trip_and_survives_being_stored(sequence):
    session = new_session(budgets={"cpu_time": "1m"}, network={"allow": ["*.a.test:1-9"]})
    for now, given_input in enumerate(sequence):
        before = session.trip
        with suppress(Refused):
            session.move(given_input, now, budgets.Breach(f"rule{now}"))
        assert before is None or session.trip is before or given_input is Input.RESUME
        assert session.posture.state != "tripped" or session.trip.action == session.posture.hold
    assert Session.model_validate_json(session.model_dump_json()).model_dump() == session.model_dump()


@given(st.floats(0.01, 1e5), st.integers(1, 256), st.randoms(use_true_random=False))
def test_sleeping_until_the_deadline_never_overshoots_by_more_than_the_shortest_sleep(limit, cores, rng):
    used, wakeups = 0, 0
    while (wait := budgets.safe_sleep({"cpu_time": limit}, {"cpu_time": used}, {"cpu_time": cores})) is not None:
        used += wait * cores * (0.5 + rng.random() / 2)
        wakeups += 1
    assert limit <= used <= limit + cores * budgets.SHORTEST_SLEEP * 1.001
    assert wakeups < 40


@given(st.lists(st.tuples(st.floats(0, 100), st.booleans())))
def test_wall_time_is_the_sum_of_the_running_stretches(stretches):
    session, now = new_session(), 0
    for length, running in stretches:
        session.count_wall_time(now, running)
        now += length
    session.count_wall_time(now, False)
    assert session.used["wall_time"] == pytest.approx(sum(length for length, ran in stretches if ran), abs=1e-6)


def test_resume_waits_for_the_budget_and_an_override_runs_out():
    session = new_session(budgets={"cpu_time": "1m"})
    session.charge("cpu_time", 60)
    session.move(Input.BREACH_PAUSE, 0, session.breaches()[0])
    with pytest.raises(Refused, match="exhausted"):
        session.move(Input.RESUME, 1)
    assert session.trip

    session.add_override(override("budgets.cpu_time", "2m"))
    assert session.move(Input.RESUME, 2)
    assert (session.next_appointment(), session.expire_overrides(9), session.breaches()) == (10, [], [])
    assert session.expire_overrides(10)
    assert session.breaches()


def test_a_kernel_budget_is_spent_when_a_packet_did_not_fit():
    limits = {"network_sent": 1000}
    assert not budgets.breaches(limits, {"network_sent": 1000}, {})
    assert budgets.breaches(limits, {"network_sent": 900}, {"network_sent": 1000})
    assert not budgets.breaches({"network_sent": 1001}, {"network_sent": 900}, {"network_sent": 1000})


def test_a_warning_comes_once_for_each_limit():
    session = new_session(budgets={"cpu_time": "100s"})
    session.charge("cpu_time", 80)
    assert [len(session.take_warnings()) for _ in range(2)] == [1, 0]
    session.add_override(override("budgets.cpu_time", "90s"))
    assert [len(session.take_warnings()) for _ in range(2)] == [1, 0]


@given(st.sampled_from(Position), st.sampled_from(Position))
def test_the_stricter_of_two_positions_loosens_neither(one, other):
    both = breaker.stricter(one, other)
    assert both is breaker.stricter(other, one)
    assert POSTURE[both].hold == max(POSTURE[one].hold, POSTURE[other].hold, key=STRENGTH.index)
    assert POSTURE[both].revokes == (POSTURE[one].revokes or POSTURE[other].revokes)
    assert breaker.stricter(both, one) is both


def test_only_a_new_rule_takes_an_isolated_session_further():
    session, first, second, third = new_session(), *(budgets.Breach(rule) for rule in "abc")
    session.move(Input.BREACH_ISOLATE, 0, first)
    session.move(Input.BREACH_ISOLATE, 1, second)
    # As after an edit of the policy's action, which must destroy nothing.
    assert not any(session.move(Input.BREACH_TERMINATE, 2, each) for each in (first, second))
    assert session.move(Input.BREACH_TERMINATE, 3, third)
    assert (session.position, session.trip.rule, session.trip.later_rules) == (Position.TERMINATED, "a", ["b", "c"])
