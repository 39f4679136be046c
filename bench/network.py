"""The cost of the packet path, the name check and DNS, with one sandbox and with a thousand."""

import json
import socket
import time
from functools import partial

import dns.message

from bench import peers
from bench.figures import Figure, medians, milliseconds
from tests.lab.asking import ask, client_hello, read_until
from tests.lab.boxes import Box, Crowd
from tests.lab.sites import Resolver
from tests.lab.traffic import connect
from tests.lab.world import NODE, OTHER_PUBLIC, PUBLIC, RESOLVER, sh

HELLO = client_hello("allowed.test")


def iperf(host):
    result = json.loads(host.sh(f"iperf3 -J -t1 -c {OTHER_PUBLIC[4]}"))
    time.sleep(0.1)
    return result["end"]["sum_received"]["bits_per_second"] / 1e9


def open_stream(host, proxy_port=None):
    connection = connect(host, *((NODE[4], proxy_port) if proxy_port else (PUBLIC[4], 443)))
    if proxy_port:
        connection.sendall(f"CONNECT {PUBLIC[4]}:443 HTTP/1.1\r\nHost: {PUBLIC[4]}:443\r\n\r\n".encode())
        assert b" 200 " in read_until(connection, b"\r\n\r\n")
    connection.sendall(HELLO)
    assert connection.recv(1) == b"!"
    return connection


def download_rate(host, proxy_port=None):
    with open_stream(host, proxy_port) as connection:
        connection.settimeout(None)
        connection.sendall(b"!")
        received, room, started = 0, bytearray(4 << 20), time.perf_counter()
        while (elapsed := time.perf_counter() - started) < 1:
            received += connection.recv_into(room, len(room), socket.MSG_TRUNC)
    return received * 8 / elapsed / 1e9


def connection_time(host, proxy_port=None):
    time.sleep(0.002)
    return milliseconds(lambda: open_stream(host, proxy_port).close())


def query_time(host, name):
    wire = dns.message.make_query(name, "A").to_wire()
    time.sleep(0.005)
    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        asker.settimeout(2)
        return milliseconds(lambda: asker.sendto(wire, (RESOLVER, 53)) and asker.recv(512))


def figures(label, box, unheld, plain, proxies):
    held, bare = medians(9, partial(iperf, box), partial(iperf, plain))
    beside = f"{held:.1f} against {bare:.1f} Gbit/s"
    yield Figure(f"iperf3 to an allowed address over plain NAT, {label}", held / bare, "times", ">= 0.90", beside)

    ask(box, "allowed.test")
    through = [partial(download_rate, unheld, port) for port in proxies.values()]
    ours, *theirs = medians(5, partial(download_rate, box), *through)
    beside = f"{ours:.1f} Gbit/s; " + ", ".join(map("{} {:.1f}".format, proxies, theirs, strict=True))
    yield Figure(f"download by name over the faster proxy, {label}", ours / max(theirs), "times", ">= 2", beside)

    through = [partial(connection_time, unheld, port) for port in proxies.values()]
    ours, bare, *theirs = medians(300, partial(connection_time, box), partial(connection_time, plain), *through)
    beside = ", ".join(f"{name} {each - bare:.2f}" for name, each in zip(proxies, theirs, strict=True))
    yield Figure(f"added to a connection by the name check, {label}", ours - bare, "ms", "<= 1", beside)

    for cache, name in (("cached", "allowed.test"), ("never cached", "fleeting.test")):
        ours, bare = medians(300, partial(query_time, box, name), partial(query_time, plain, name))
        yield Figure(f"added to a DNS query, {cache}, {label}", ours - bare, "ms", "<= 1", f"direct {bare:.2f}")


def measure(world, daemon, keep):
    resolver = keep(Resolver(world.internet))
    resolver.add("allowed.test", "fleeting.test")
    resolver.ttls["allowed.test"] = 3600
    keep(peers.Source(world.internet))
    keep(peers.Program(world.internet, "iperf3", "-s"))
    sh("nft -f -", input=peers.MASQUERADE)
    box, unheld = keep(Box(world)), keep(Box(world))
    others = (unheld, peers.behind_plain_nat(world, keep), peers.start_proxies(world, daemon.folder, keep))
    network = {"allow": [OTHER_PUBLIC[4], "allowed.test", "fleeting.test"]}
    daemon.start().attach("job", box, network=network, budgets={"network_sent": "100TB"})

    yield from figures("1 sandbox", box, *others)
    for other in keep(Crowd(world, 999)).boxes:
        daemon.client.attach(other.link, profile="job", **other.target)
    yield from figures("1,000 sandboxes", box, *others)
    sh("nft delete table ip plain")
