"""Nodes that share a budget, with answers that are late or lost; and the search for loops."""

import asyncio
import time
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quotad.core import purses
from quotad.core.loops import Fingerprint, Loops
from quotad.core.purses import Holding, Key, Purse
from quotad.daemon import treasury
from quotad.daemon.tasks import Worker
from quotad.outbound.retrying import Unavailable
from quotad.store.database import Store
from quotad.store.ledger import Ledger
from quotad.store.shared import SharedDatabase

LIMIT = Decimal(100)
STEPS = ["call", "call", "settle", "ask", "commit", "hear", "lose", "idle", "restart"]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2), st.integers(1, 40)), min_size=60, max_size=300))
def test_total_spend_never_passes_the_budget_in_any_order_of_events(steps):
    nodes = [Purse(Key("tenant", "a", "2027-01", "api_usd"), limit=LIMIT) for _ in range(3)]
    rows, in_flight, exchanges, now = [Holding()] * 3, [[], [], []], [None] * 3, 0
    for step, node, amount in steps:
        purse, exchange = nodes[node], exchanges[node]
        if step == "call" and purse.has_room_for(amount):
            purse.reserved, purse.used_at, purse.needs = purse.reserved + amount, now, []
            in_flight[node].append(amount)
        elif step == "call":
            purse.needs = [Decimal(amount)]
        elif step == "settle" and in_flight[node]:
            reserved = in_flight[node].pop()
            purse.reserved, purse.spent = purse.reserved - reserved, purse.spent + min(amount, reserved)
        elif step == "ask" and not exchange:
            exchanges[node] = (purse.request(now), None)
        elif step in {"commit", "ask"} and exchange and not exchange[1]:
            exchanges[node] = (exchange[0], purses.grant(exchange[0], rows[node], rows[:node] + rows[node + 1 :]))
            rows[node] = exchanges[node][1].holding
        elif step in {"hear", "commit", "ask"} and exchange and exchange[1]:
            purse.take(*exchange)
            exchanges[node] = None
        elif step == "lose":
            exchanges[node] = None
        elif step == "idle":
            now, rows = now + 2 * amount, [replace(row, age=row.age + 2 * amount) for row in rows]
        elif step == "restart":
            nodes[node], exchanges[node] = Purse(purse.key, purse.spent, purse.reserved, limit=LIMIT), None
        assert sum(each.spent + each.reserved for each in nodes) <= LIMIT
        assert all(
            max(each.ceiling, each.spent + each.reserved) <= row.ceiling for each, row in zip(nodes, rows, strict=True)
        )


@given(st.integers(1, 100), st.integers(1, 6))
def test_a_cycle_of_any_length_is_caught_until_it_leaves_the_window(length, most):
    loops, made = Loops(), 0
    while loops.repeats(call := Fingerprint(str(made % length)), 0, 600) <= most:
        loops.add(call, 0)
        made += 1
    assert made == length * most
    assert loops.repeats(call, 600, 600) == 1


@given(st.lists(st.integers(0, 2), max_size=50))
def test_steps_that_recur_between_new_ones_are_no_loop(familiar):
    loops = Loops()
    for number, step in enumerate(familiar):
        for call in (Fingerprint(f"a{number}", f"edit {number}"), Fingerprint(f"b{number}", f"status {step}")):
            assert loops.repeats(call, 0, 600) == 1
            loops.add(call, 0)


def test_a_share_that_was_held_at_a_power_cut_counts_as_spent():
    before = Holding(spent=Decimal(1), ceiling=Decimal(7), age=500)
    purse = Purse(Key("tenant", "a", "2027-01", "api_usd"), spent=Decimal(1), limit=LIMIT)
    assert [purses.grant(purse.request(0, uptime), before, []).holding.spent for uptime in (20, 900)] == [7, 1]


@pytest.mark.parametrize(("outage", "doubts"), [(5, False), (50, True)])
def test_after_a_long_outage_the_other_nodes_are_not_at_once_taken_for_dead(tmp_path, monkeypatch, outage, doubts):
    clock = SimpleNamespace(**vars(time) | {"monotonic": lambda: now})
    monkeypatch.setattr(treasury, "time", clock)
    own = treasury.Treasury(Store(tmp_path), Ledger(SharedDatabase(tmp_path / "away/db"), "a"), Worker("ledger"))
    own.purse(Key("tenant", "a", "2027-01", "api_usd"))
    now = 1000
    with pytest.raises(Unavailable):
        asyncio.run(own.exchange())

    (tmp_path / "away").mkdir()
    now += outage
    asyncio.run(own.exchange())

    assert own.is_in_doubt == doubts
    now += 20
    assert not own.is_in_doubt
