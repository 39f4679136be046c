"""Budgets, judged by the receiver and by the kernel's own counters."""

import socket
import time

import pytest

from quotad.errors import Refused
from tests.lab.boxes import SPIN
from tests.lab.traffic import (
    Receiver,
    Sniffer,
    connect,
    in_background,
    send_datagram,
    settle,
    stops_growing,
    try_connect,
    upload,
)
from tests.lab.world import PRIVATE, PUBLIC, eventually, family_of

ANYWHERE = {"allow": ["public"]}


def test_cpu_time_freezes_two_miners_at_the_budget(daemon, session, new_box):
    box, unheld = new_box(), new_box()
    daemon.attach(session, box, budgets={"cpu_time": "500ms"})
    for miner in (box, box, unheld):
        miner.spawn(SPIN)

    eventually(lambda: box.frozen)
    eventually(lambda: unheld.cpu_seconds() > 1)
    assert 0.5 <= box.cpu_seconds() < 0.6
    trip = daemon.wait_for_trip(session)
    assert (trip["rule"], trip["limit"], trip["action"]) == ("budgets.cpu_time", 0.5, "pause")
    assert [(step["step"], step["result"]) for step in trip["steps"]] == [("cut", "done"), ("pause", "done")]


def test_sandboxes_share_a_budget_together_and_in_turn(daemon, session, new_box):
    first, second, third = new_box(), new_box(), new_box()
    daemon.attach(session, first, budgets={"cpu_time": "1s"})
    miner = first.spawn(SPIN)
    eventually(lambda: first.cpu_seconds() > 0.4)
    miner.kill()
    spent = daemon.client.status(session)["used"]["cpu_time"]
    first.close()

    for box in (second, third):
        daemon.attach(session, box)
    for box in (second, third):
        box.spawn(SPIN)
    eventually(lambda: second.frozen and third.frozen)

    assert 0.99 <= spent + second.cpu_seconds() + third.cpu_seconds() < 1.1
    with pytest.raises(Refused, match=r"tripped by budgets\.cpu_time"):
        daemon.attach(session, new_box())


def test_wall_time_leaves_out_paused_time(daemon, session, box):
    daemon.attach(session, box, budgets={"wall_time": "1s"})
    daemon.client.command(session, "pause", "a test")
    time.sleep(1.2)
    left = 1 - daemon.client.status(session)["used"]["wall_time"]
    assert left > 0.5

    resumed = time.monotonic()
    daemon.client.command(session, "resume", "a test")
    assert not box.frozen
    eventually(lambda: box.frozen)
    assert time.monotonic() - resumed >= left - 0.01
    assert daemon.wait_for_trip(session)["rule"] == "budgets.wall_time"


def test_not_one_byte_is_sent_past_the_budget(daemon, session, box, receiver, wire, closing, v):
    upload(closing(connect(box, PUBLIC[v], receiver.port)), 1 << 20, seconds=0.1).join()
    assert receiver.bytes > 2_000_000
    capped = closing(Receiver(wire.host))

    daemon.attach(session, box, network=ANYWHERE, budgets={"network_sent": "2MB"})
    for connection in [closing(connect(box, PUBLIC[v], capped.port)) for _ in range(4)]:
        upload(connection, 1 << 20, pause=0)

    eventually(lambda: box.frozen)
    assert stops_growing(lambda: capped.bytes)
    assert 1_700_000 < capped.bytes < wire.ip_bytes(capped.port) <= 2_000_000
    assert daemon.wait_for_trip(session)["rule"] == "budgets.network_sent"


def test_offloaded_segments_are_each_charged_their_headers(daemon, session, box, receiver):
    daemon.attach(session, box, network=ANYWHERE)
    with box.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.setsockopt(socket.IPPROTO_UDP, 103, 10)  # UDP_SEGMENT
        sender.sendto(bytes(500), (PUBLIC[4], receiver.port))

    eventually(lambda: len(receiver.datagrams) == 50)
    assert daemon.client.status(session)["used"]["network_sent"] == 50 * (20 + 8 + 10)


def test_not_one_byte_is_received_past_the_budget(daemon, session, world, box, closing, v):
    download = closing(Receiver(world.internet, greeting=bytes(8_000_000)))

    def fetch(count):
        with connect(box, PUBLIC[v], download.port) as connection:
            while count[0] < 8_000_000:
                count[0] += len(connection.recv(1 << 20))

    fetch(unheld := [0])
    assert unheld == [8_000_000]
    daemon.attach(session, box, network=ANYWHERE, budgets={"network_received": "2MB"})
    arriving = closing(Sniffer(box))
    in_background(fetch, held := [0])

    eventually(lambda: box.frozen)
    assert stops_growing(lambda: held[0])
    assert 1_700_000 < held[0] < arriving.ip_bytes(download.port) <= 2_000_000


def test_bytes_that_nobody_asked_for_are_not_charged(daemon, session, world, box, closing, v):
    served = closing(Receiver(box))
    network = {"inbound": [{"from": "public", "ports": [served.port], "protocol": "udp"}]}
    daemon.attach(session, box, network=network, budgets={"network_received": "10kB", "connections": 0})

    for port in (served.port, 9):
        for _ in range(100):
            send_datagram(world.internet, box.address[v], port, bytes(1000))
    eventually(lambda: len(served.datagrams) == 100)
    served.send_datagram(b"a reply is no connection", served.callers[0])

    status = daemon.client.status(session)
    assert (status["state"], status["used"]["network_received"]) == ("open", 0)


def test_not_one_connection_is_opened_past_the_budget(daemon, session, box, receiver, v):
    daemon.attach(session, box, network=ANYWHERE, budgets={"connections": 20})

    results = [try_connect(box, PUBLIC[v], receiver.port, seconds=0.2) for _ in range(23)]

    assert results == ["open"] * 20 + ["silent"] * 3
    assert len(receiver.connections) == 20
    assert box.frozen


def test_each_flow_counts_once_and_denied_ones_count(daemon, session, box, receiver, v):
    daemon.attach(session, box, network=ANYWHERE)
    with connect(box, PUBLIC[v], receiver.port) as stream:
        stream.sendall(bytes(100_000))
    with box.socket(family_of(PUBLIC[v]), socket.SOCK_DGRAM) as datagrams:
        for _ in range(5):
            datagrams.sendto(bytes(3000), (PUBLIC[v], receiver.port))
    box.sh(f"busybox ping -c3 -i0.01 {PUBLIC[v]}")
    assert try_connect(box, PRIVATE[v], receiver.port) == "refused"

    assert daemon.client.status(session)["used"]["connections"] == 4


def test_a_network_budget_resumes_only_once_it_is_raised(daemon, session, box, receiver, closing):
    daemon.attach(session, box, network=ANYWHERE, budgets={"network_sent": "1MB"})
    upload(closing(connect(box, PUBLIC[4], receiver.port)))
    daemon.wait_for_trip(session)

    with pytest.raises(Refused, match=r"budgets\.network_sent is exhausted.*quotad override"):
        daemon.client.command(session, "resume", "too soon")
    daemon.client.override(session, "budgets.network_sent", "3MB", ttl="1h", reason="a test")
    assert stops_growing(lambda: receiver.bytes)
    daemon.client.command(session, "resume", "raised")

    eventually(lambda: receiver.bytes > 2_500_000, 15)
    eventually(lambda: box.frozen)
    assert receiver.bytes < 3_000_000
    assert len(receiver.connections) == 1


def test_a_warning_comes_once_before_the_trip(daemon, session, box, receiver):
    daemon.attach(
        session, box, network=ANYWHERE, budgets={"connections": 10, "cpu_time": "400ms"}, breaker={"warn_at": "50%"}
    )
    for _ in range(7):
        try_connect(box, PUBLIC[4], receiver.port)
    box.spawn(SPIN)
    daemon.wait_for_trip(session)

    connections, cpu = daemon.events(session, "warning")
    assert (connections["rule"], cpu["rule"]) == ("budgets.connections", "budgets.cpu_time")
    assert 5 <= connections["used"] <= 7
    assert 0.2 <= cpu["used"] < 0.3


def test_observe_records_a_breach_and_stops_nothing(daemon, session, box, receiver):
    daemon.attach(
        session, box, mode="observe", budgets={"cpu_time": "100ms", "connections": 2}, limits={"memory": "64Mi"}
    )
    box.spawn(SPIN)
    assert [try_connect(box, PUBLIC[4], receiver.port) for _ in range(5)] == ["open"] * 5
    eventually(lambda: box.cpu_seconds() > 0.4)

    assert sorted(event["rule"] for event in daemon.events(session, "would_trip")) == [
        "budgets.connections",
        "budgets.cpu_time",
    ]
    status = daemon.client.status(session)
    assert status["state"] == "open"
    assert status["sandboxes"][0]["controls"]["budgets.cpu_time"]["state"] == "observed"


@pytest.mark.parametrize("direction", ["up", "down"])
def test_bandwidth_is_held_in_each_direction(daemon, session, world, box, closing, direction, v):
    server, client, address = (
        (world.internet, box, PUBLIC[v]) if direction == "up" else (box, world.internet, box.address[v])
    )
    sink = closing(Receiver(server))

    def bytes_per_second(seconds):
        with connect(client, address, sink.port) as connection:
            upload(connection, pause=0, seconds=seconds + 1)
            time.sleep(seconds / 4)
            before, started = sink.bytes, time.monotonic()
            time.sleep(seconds)
            rate = (sink.bytes - before) / (time.monotonic() - started)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes((1, 0, 0, 0, 0, 0, 0, 0)))
            connection.shutdown(socket.SHUT_RDWR)
        settle()
        return rate

    assert bytes_per_second(0.2) > 2 * 5_000_000
    daemon.attach(session, box, limits={"bandwidth": "40Mbit/s"}, network=ANYWHERE | {"inbound": [{"from": "public"}]})
    assert 0.7 * 5_000_000 < bytes_per_second(3) < 1.1 * 5_000_000
