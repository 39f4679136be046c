"""The edge process: its privileges, its caps, and life without it or without the enforcer."""

import random
import socket
import subprocess
import sys
import time

import dns.message
import psutil
import pytest

from quotad.edge.tenants import MAX_CONNECTIONS, QUERIES_PER_SECOND, QUERY_BURST
from quotad.errors import Refused
from tests.lab.asking import addresses_in, ask, client_hello, curl, read_until, request
from tests.lab.daemon import QUOTAD
from tests.lab.traffic import connect, send_datagram
from tests.lab.world import PRIVATE, PUBLIC, RESOLVER, eventually, sh

ALLOWED = {"allow": ["allowed.test"]}


def http_body(connection, length):
    with connection.makefile("rb") as reply:
        while reply.readline().strip():
            pass
        return reply.read(length)


def edge_of(daemon):
    return next(iter(psutil.Process(daemon.process.pid).children()), None)


def test_the_edge_has_no_privileges_and_cannot_reach_private_addresses(daemon, receiver):
    edge = edge_of(daemon)
    assert set(edge.uids()) == {daemon.edge_uid}
    assert sh(f"grep -c '^Cap.*0000000000000000' /proc/{edge.pid}/status") == "5\n"

    def reaches(uid, address):
        command = ["setpriv", f"--reuid={uid}", "bash", "-c", f"echo > /dev/tcp/{address}/{receiver.port}"]
        return subprocess.run(command, capture_output=True).returncode == 0

    uid = daemon.edge_uid
    assert [reaches(60902, PRIVATE[4]), reaches(uid, PUBLIC[4]), reaches(uid, PRIVATE[4])] == [True, True, False]


def test_only_held_sandboxes_can_talk_to_the_edge(daemon, new_box):
    listening = [each.laddr for each in edge_of(daemon).net_connections("tcp4") if each.status == "LISTEN"]
    for address, port in listening:
        with pytest.raises(TimeoutError):
            connect(new_box(), address, port, seconds=0.2)
    assert len(listening) == 3


def test_one_sandbox_cannot_take_all_the_connections(daemon, session, new_box, site, closing):
    greedy, neighbour = new_box(), new_box()
    daemon.attach(session, greedy, network=ALLOWED)
    daemon.attach(session, neighbour)
    for _ in range(MAX_CONNECTIONS):
        closing(connect(greedy, PUBLIC[4], 80))

    assert curl(greedy, site, "http://allowed.test/") is None
    assert curl(neighbour, site, "http://allowed.test/") == "hello\n"
    assert "network.edge_limit" in {event["rule"] for event in daemon.events(session, "denied")}


def test_one_sandbox_cannot_take_all_the_queries(daemon, session, new_box, resolver):
    greedy, neighbour = new_box(), new_box()
    daemon.attach(session, greedy, network={"allow": ["*.allowed.test", "allowed.test"]})
    daemon.attach(session, neighbour)
    question, started = dns.message.make_query("x0000.allowed.test", "A").to_wire(), time.monotonic()
    with greedy.socket(socket.AF_INET, socket.SOCK_DGRAM) as flood:
        for number in range(9000):
            flood.sendto(question.replace(b"0000", b"%04d" % number), (RESOLVER, 53))

    assert addresses_in(ask(neighbour, "allowed.test")) == [PUBLIC[4]]
    time.sleep(1)
    assert 100 < len(set(resolver.asked)) < QUERY_BURST + QUERIES_PER_SECOND * (time.monotonic() - started)


def test_stalled_downloads_arrive_whole_and_hold_few_pipes(daemon, session, box, site, closing):
    (site.folder / "large").write_bytes(content := random.Random(1).randbytes(12_000_000))
    daemon.attach(session, box, network=ALLOWED)
    downloads = [closing(connect(box, PUBLIC[4], 80)) for _ in range(20)]
    for download in downloads:
        download.sendall(request("allowed.test", "/large"))
    time.sleep(1)

    assert sh(f"ls -l /proc/{edge_of(daemon).pid}/fd").count("pipe:") < 2 * len(downloads)
    for download in downloads:
        assert http_body(download, len(content)) == content


def test_damaged_messages_reach_nobody_and_harm_nothing(daemon, session, box, site, resolver):
    daemon.attach(session, box, network=ALLOWED)
    edge, rng = edge_of(daemon), random.Random(3)
    samples = {53: dns.message.make_query("other.test", "A").to_wire(), 80: request("other.test")}
    samples[443] = client_hello("other.test")

    for port, sample in list(samples.items()) * 100:
        damaged = bytearray(sample[: rng.choice([len(sample), rng.randrange(1, len(sample))])])
        for _ in range(rng.randrange(1, 4)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        send_datagram(box, RESOLVER, 53, damaged)
        with connect(box, PUBLIC[4], port) as connection:
            connection.sendall(len(damaged).to_bytes(2) * (port == 53) + damaged)

    assert (site.requests, site.hellos, resolver.asked) == ([], [], [])
    assert curl(box, site, "https://allowed.test/") == "hello\n"
    assert edge_of(daemon) == edge


def test_a_dead_edge_opens_nothing_and_is_restarted(daemon, session, box, site, resolver):
    daemon.attach(session, box, network=ALLOWED)
    starts = daemon.count("edge_connected")
    edge_of(daemon).kill()
    assert curl(box, site, "http://other.test/", f"--resolve other.test:80:{PUBLIC[4]}") is None
    eventually(lambda: daemon.count("edge_connected") > starts and not daemon.client.sessions()["daemon"]["faults"])
    assert curl(box, site, "http://allowed.test/") == "hello\n"
    assert site.hosts_served == {"allowed.test"}


def test_an_edge_of_its_own_outlives_the_enforcer(own_daemon, box, site, closing):
    daemon = own_daemon(start_edge="false").start()
    with pytest.raises(Refused, match="quotad edge"):
        daemon.attach("job", box, network=ALLOWED)
    with subprocess.Popen([QUOTAD, "edge"], env=daemon.env) as edge:
        try:
            eventually(lambda: not daemon.client.sessions()["daemon"]["faults"])
            daemon.attach("job", box)
            download = closing(connect(box, PUBLIC[4], 80))
            download.sendall(request("allowed.test", "/slow"))

            daemon.kill()
            assert curl(box, site, "https://allowed.test/") == "hello\n"
            daemon.start()

            assert read_until(download, b"x" * 30).endswith(b"x" * 30)
            assert curl(box, site, "https://allowed.test/") == "hello\n"
        finally:
            edge.kill()


OTHER_VERSION = "from quotad.edge import protocol; protocol.VERSION += 1; from quotad.__main__ import main; main()"


def test_an_edge_of_another_protocol_version_exits_and_is_not_trusted(own_daemon, box):
    daemon = own_daemon(start_edge=False).start()
    edge = subprocess.run(
        [sys.executable, "-c", OTHER_VERSION, "edge"], env=daemon.env, capture_output=True, text=True, timeout=60
    )
    assert (edge.returncode, "restart whichever is older" in edge.stderr) == (1, True)
    with pytest.raises(Refused, match="the edge is not running"):
        daemon.attach("job", box, network=ALLOWED)
