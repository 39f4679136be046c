"""Three daemons and one real PostgreSQL, judged by what the provider received."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from quotad.errors import Refused
from tests.lab.daemon import HAIR_TRIGGER, Daemon
from tests.lab.postgres import PASSWORD, Postgres
from tests.lab.providers import Caller, Provider
from tests.lab.receivers import Owner
from tests.lab.traffic import send_datagram, settle
from tests.lab.world import PUBLIC, eventually

PROFILES = {
    "agent": {"gateway": {"upstreams": ["openai"]}},
    "job": {"gateway": {"upstreams": ["openai"]}, "budgets": {"api_usd": "0.3"}},
    "chatty": {"network": {"allow": ["public"]}, "budgets": {"connections": 10}},
    "hair": HAIR_TRIGGER,
}
TENANTS = {"race": "$1", "outage": "$17", "death": "$17", "steady": "$1000"}


class Fleet:
    def __init__(self, world):
        self.postgres, self.provider, self.owner = Postgres(), Provider(world.internet), Owner()
        shared = {"database_url": self.postgres.url, "upstreams": self.provider.settings}
        self.nodes = [
            Daemon(node_name=f"node-{number}", receivers={"owner": self.owner.settings}, **shared)
            for number in range(3)
        ]
        for node in self.nodes:
            node.profiles = PROFILES
            node.label_budgets = [
                {"label": "tenant", "value": name, "per": "month", "api_usd": usd} for name, usd in TENANTS.items()
            ]
            node.write_policy()
        with ThreadPoolExecutor() as pool:
            list(pool.map(Daemon.start, self.nodes))

    def wait_until_well(self):
        eventually(lambda: not any(node.client.sessions()["daemon"]["faults"] for node in self.nodes), 20)


@pytest.fixture(scope="module")
def shared_fleet(world):
    fleet = Fleet(world)
    yield fleet
    for node in fleet.nodes:
        assert PASSWORD.encode() not in node.everything_kept()
    for each in (*fleet.nodes, fleet.postgres, fleet.provider, fleet.owner):
        each.close()


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.provider.requests.clear()
    yield shared_fleet
    assert not [line for node in shared_fleet.nodes for line in node.failures()]


@pytest.fixture
def attach(new_box):
    def hold(node, session, profile="agent", **labels):
        node.client.attach(session, labels={"profile": profile, **labels}, **(box := new_box()).target)
        return box

    return hold


def spend_until_refused(caller, **more):
    """Bounded, and it goes on while only other calls in flight are in the way."""
    deadline = time.monotonic() + 25
    while time.monotonic() < deadline:
        if (code := caller.dime(**more).code) not in {"ok", "budget_in_use"}:
            return code
    return "never"


def callers_of(fleet, attach, tenant, each=1):
    nodes = fleet.nodes * each
    return [Caller(attach(node, f"{tenant}-{number}", tenant=tenant)) for number, node in enumerate(nodes)]


def test_nodes_that_race_for_a_tenants_last_dollar_spend_exactly_that(fleet, attach):
    callers = callers_of(fleet, attach, "race", each=2)
    with ThreadPoolExecutor(len(callers)) as pool:
        assert set(pool.map(lambda caller: spend_until_refused(caller, max_tokens=100), callers)) == {
            "budget_exhausted"
        }
    assert len(fleet.provider.requests) == 100
    for node in fleet.nodes:
        (row,) = [row for row in node.client.spend() if row["value"] == "race"]
        assert (row["api_usd"]["used"], row["api_calls"]["used"] <= 100) == (1, True)


def test_postgres_is_not_on_each_calls_path(fleet, attach):
    caller = Caller(attach(fleet.nodes[0], "steady", tenant="steady"))
    assert caller.dime().code == "ok"
    with fleet.postgres.frozen():
        assert {caller.dime().code for _ in range(50)} == {"ok"}
    fleet.wait_until_well()


def test_with_the_database_down_a_node_spends_its_share_then_refuses_and_still_trips(fleet, attach):
    callers, miner = callers_of(fleet, attach, "outage"), attach(fleet.nodes[0], "offline", "hair")
    assert [caller.dime().code for caller in callers] == ["ok"] * 3
    fleet.postgres.stop()
    try:
        assert [spend_until_refused(caller) for caller in callers] == ["unavailable"] * 3
        assert 20 < len(fleet.provider.requests) < 40
        assert fleet.nodes[0].client.status("outage-0")["state"] == "open"
        fleet.nodes[0].trip("offline", miner)
        assert miner.frozen
        with pytest.raises(Refused, match="may have tripped on another node"):
            attach(fleet.nodes[1], "offline", "hair")
    finally:
        fleet.postgres.start()
    fleet.wait_until_well()
    with ThreadPoolExecutor(len(callers)) as pool:
        assert set(pool.map(spend_until_refused, callers)) == {"budget_exhausted"}
    assert len(fleet.provider.requests) == 170
    with pytest.raises(Refused, match="is tripped"):
        attach(fleet.nodes[1], "offline", "hair")


def test_the_share_of_a_node_that_dies_is_not_spent_twice(fleet, attach):
    (dying, survivor, _), node = callers_of(fleet, attach, "death"), fleet.nodes[0]
    assert dying.dime().code == "ok"
    with fleet.postgres.frozen():
        assert {dying.dime().code for _ in range(5)} == {"ok"}
        node.kill()
    try:
        while survivor.dime().code == "ok":
            assert len(fleet.provider.requests) <= 170
        assert 160 < len(fleet.provider.requests) < 170
    finally:
        node.start()
    assert spend_until_refused(survivor) == "budget_exhausted"
    assert len(fleet.provider.requests) == 170


def test_a_job_that_is_redelivered_continues_its_totals(fleet, attach, receiver):
    first, second, third = fleet.nodes
    box = attach(first, "redelivered", "job")
    assert [Caller(box).dime().code for _ in range(2)] == ["ok", "ok"]
    box.close()
    caller = Caller(attach(second, "redelivered", "job"))
    assert [caller.dime().code for _ in range(2)] == ["ok", "budget_exhausted"]
    eventually(lambda: third.client.status("redelivered")["used"]["api_usd"] == 0.3)

    for node in (first, second):
        box = attach(node, "chatty", "chatty")
        for _ in range(7):
            send_datagram(box, PUBLIC[4], receiver.port, b"a flow")
        settle()
        if node is first:
            box.close()
            eventually(lambda: first.client.status("chatty")["sandboxes"][0]["state"] == "exited")
    assert (len(receiver.datagrams), second.wait_for_trip("chatty")["used"]) == (10, 10)


def test_a_trip_reaches_every_node_pages_once_and_is_settled_from_any(fleet, attach):
    first, second, third = fleet.nodes
    here, there = attach(first, "spread", "hair"), attach(second, "spread", "hair")
    first.trip("spread", here)
    eventually(lambda: there.frozen)
    with pytest.raises(Refused, match=r"tripped by budgets\.connections"):
        attach(third, "spread", "hair")
    assert third.client.status("spread")["trip"]["origin"] == "node-0"

    def pages(kind):
        return [each["node"] for each in fleet.owner.data(kind) if each["session"] == "spread"]

    assert eventually(lambda: pages("trip.firing")) == ["node-0"]
    with pytest.raises(Refused, match="exhausted"):
        third.client.command("spread", "resume", "a test")
    third.settle("spread")
    eventually(lambda: not here.frozen and not there.frozen)
    assert eventually(lambda: pages("trip.resolved")) == ["node-0"]
    third.client.command("spread", "close", "a test")
    eventually(lambda: here.empty and there.empty)


def test_an_override_that_lapses_on_one_node_leaves_a_newer_one_on_another(fleet, attach):
    first, second, _ = fleet.nodes
    gone = attach(first, "lapsed")
    first.client.override("lapsed", "budgets.wall_time", "1h", ttl="3s", reason="a test")
    gone.close()
    eventually(lambda: first.client.status("lapsed")["sandboxes"][0]["state"] == "exited", 10)
    attach(second, "lapsed")
    second.client.override("lapsed", "budgets.cpu_time", "9h", ttl="1h", reason="a test")
    time.sleep(3)

    for node in (first, second, first, second):
        time.sleep(0.6)
        assert [each["rule"] for each in node.client.status("lapsed")["overrides"]] == ["budgets.cpu_time"]
