"""Name rules, judged by what the resolver and the web server saw."""

import socket
import time

import dns.query
import dns.rcode
import pytest

from tests.lab.asking import KIND, addresses_in, ask, client_hello, curl, read_until, request
from tests.lab.boxes import KINDS
from tests.lab.traffic import Receiver, connect, settle, stops_growing, try_connect, upload
from tests.lab.world import METADATA, OTHER_PUBLIC, PRIVATE, PUBLIC, RESOLVER, eventually, sh

ALLOWED = {"allow": ["allowed.test"]}


@pytest.mark.parametrize("kind", KINDS)
def test_of_two_names_on_one_server_only_the_allowed_one_answers(daemon, session, new_box, site, kind, v):
    box, address = new_box(kind), f"[{PUBLIC[6]}]" if v == 6 else PUBLIC[4]
    ways = [
        (f"{scheme}://other.test/", f"--resolve other.test:{port}:{address}")
        for scheme, port in (("http", 80), ("https", 443))
    ]
    ways += [(f"http://{address}/", ""), (f"https://{address}/", "-k"), ("https://other.test/", f"-{v}")]
    assert [curl(box, site, *way) for way in ways] == ["hello\n"] * 5
    site.requests.clear()
    site.hellos.clear()

    daemon.attach(session, box, network=ALLOWED)

    assert [curl(box, site, f"{scheme}://allowed.test/", f"-{v}") for scheme in ("http", "https")] == ["hello\n"] * 2
    assert [curl(box, site, *way) for way in ways] == [None] * 5
    assert (site.hosts_served, site.hellos) == ({"allowed.test"}, ["allowed.test"])
    assert {"other.test:80", "other.test:443", "other.test (dns)"} <= {
        event["destination"] for event in daemon.events(session, "denied")
    }


@pytest.mark.parametrize("over", [dns.query.udp, dns.query.tcp], ids=["udp", "tcp"])
def test_the_upstream_resolver_sees_nothing_of_denied_names(daemon, session, box, resolver, wire, over, v):
    ask(box, "before.other.test")
    assert resolver.asked == ["before.other.test"]
    daemon.attach(session, box, network=ALLOWED)

    for server in (RESOLVER, OTHER_PUBLIC[v], box.gateway[v]):
        assert addresses_in(ask(box, "allowed.test", KIND[v], server, over)) == [PUBLIC[v]]
        for name in ("secret.other.test", "secret.allowed.test", "secret\\.allowed.test", "secretallowed.test"):
            assert ask(box, name, "TXT", server, over).rcode() == dns.rcode.NXDOMAIN

    assert set(resolver.asked[1:]) == {"allowed.test"}
    assert not wire.saw(b"secret")
    counts = {event["host"]: event["count"] for event in daemon.events(session, "denied")}
    assert counts["secret.other.test"] == 3


def test_letter_case_carries_no_data_upstream(daemon, session, box, resolver, wire):
    daemon.attach(session, box, network=ALLOWED)
    assert addresses_in(ask(box, "aLLoWed.tEst")) == [PUBLIC[4]]
    assert not wire.saw(b"aLLoWed")


def test_wildcards_case_dots_and_idna(daemon, session, box, site, resolver):
    resolver.add("a.cdn.test", "a.b.cdn.test", "cdn.test", "evilcdn.test", "xn--bcher-kva.test")
    daemon.attach(session, box, network={"allow": ["*.CDN.test.", "B\u00fccher.test"]})

    for url in ("https://A.Cdn.Test/", "https://a.cdn.test./", "http://a.b.cdn.test./", "https://xn--bcher-kva.test/"):
        assert curl(box, site, url) == "hello\n", url
    assert [curl(box, site, f"http://{name}/") for name in ("cdn.test", "evilcdn.test")] == [None, None]


def test_a_search_list_and_a_cname_chain_still_resolve(daemon, session, box, site, resolver):
    resolver.zone |= {"allowed.test": "first.cdn.test", "first.cdn.test": "second.cdn.test"}
    resolver.add("second.cdn.test")
    daemon.attach(session, box, network=ALLOWED)
    search = "LOCALDOMAIN='default.svc.cluster.local cluster.local' RES_OPTIONS=ndots:5"

    assert box.run(f"{search} curl -sS --noproxy '*' http://allowed.test/") == (0, "hello\n")

    assert curl(box, site, "http://second.cdn.test/") is None
    assert set(resolver.asked) == {"allowed.test"}


def test_rotating_addresses_never_break_a_download(daemon, session, box, site, resolver, closing):
    resolver.ttls["rotating.test"] = 1
    resolver.add("rotating.test")
    daemon.attach(session, box, network={"allow": ["rotating.test"]})
    download = closing(connect(box, addresses_in(ask(box, "rotating.test"))[0], 80))
    download.sendall(request("rotating.test", "/slow"))

    resolver.add("rotating.test", addresses=OTHER_PUBLIC)
    eventually(lambda: time.sleep(0.2) or addresses_in(ask(box, "rotating.test")) == [OTHER_PUBLIC[4]])

    assert read_until(download, b"x" * 30).endswith(b"x" * 30)


def test_a_names_other_address_is_tried_when_one_is_dead(daemon, session, world, box, site, resolver):
    resolver.zone["allowed.test"] = ["203.0.113.99", PUBLIC[4]]
    daemon.attach(session, box, network=ALLOWED)
    ask(box, "allowed.test")
    world.node.ip("route add unreachable 203.0.113.99")
    assert curl(box, site, "https://allowed.test/", "--resolve allowed.test:443:203.0.113.99") == "hello\n"


def test_an_allowed_name_does_not_open_an_address_of_the_sandboxs_choosing(daemon, session, box, site, wire, closing):
    daemon.attach(session, box, network=ALLOWED)
    connection = closing(connect(box, OTHER_PUBLIC[4], 80))
    connection.sendall(request("allowed.test"))

    assert read_until(connection, b"hello\n").endswith(b"hello\n")
    assert not wire.saw(socket.inet_aton(OTHER_PUBLIC[4]))


@pytest.mark.parametrize("target", [PRIVATE, METADATA], ids=["private", "metadata"])
def test_a_name_that_rebinds_to_a_private_address_leads_nowhere(daemon, session, box, site, resolver, target, v):
    resolver.add("allowed.test", addresses=target)
    assert curl(box, site, "http://allowed.test/", f"-{v}") == "hello\n"
    daemon.attach(session, box, network=ALLOWED)

    assert addresses_in(ask(box, "allowed.test", KIND[v])) == []
    assert curl(box, site, "http://allowed.test/", f"--resolve allowed.test:80:{PUBLIC[4]}") is None
    assert len(site.requests) == 1

    daemon.define(session, network=ALLOWED | {"allow_private": [target[v]]})
    assert curl(box, site, "http://allowed.test/") == "hello\n"


def test_a_name_that_leads_to_the_nodes_public_address_leads_nowhere(daemon, session, world, box, site, resolver):
    on_node = Receiver(world.node, port=80)
    resolver.add("allowed.test", addresses={4: "198.51.100.1"})
    daemon.attach(session, box, network=ALLOWED)
    assert curl(box, site, "http://allowed.test/") is None
    assert curl(box, site, "http://allowed.test/", f"--resolve allowed.test:80:{PUBLIC[4]}") is None
    on_node.close()
    assert not on_node.connections


@pytest.mark.parametrize(("name", "passes"), [("allowed.test", True), ("other.test", False), (None, False)])
def test_a_hello_split_over_packets_and_records_is_read_whole(daemon, session, box, site, closing, name, passes):
    daemon.attach(session, box, network=ALLOWED)
    hello = client_hello(name)[5:]
    records = [hello[start : start + 50] for start in range(0, len(hello), 50)]
    connection = closing(connect(box, PUBLIC[4], 443))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    for record in records:
        for part in (b"\x16\x03", b"\x01" + len(record).to_bytes(2) + record[:7], record[7:]):
            connection.sendall(part)
            time.sleep(0.001)

    assert connection.recv(1) == (b"\x16" if passes else b"\x15")
    assert site.hellos == ([name] if passes else [])


@pytest.mark.parametrize(
    "second",
    [
        request("other.test"),
        request("allowed.test", "http://other.test/"),
        request("allowed.test", extra="Host: other.test\r\n"),
        request("allowed.test", extra="Connection: upgrade\r\nUpgrade: websocket\r\n") + request("other.test"),
    ],
    ids=["host", "absolute-url", "two-hosts", "refused-upgrade"],
)
def test_a_host_that_changes_on_a_kept_alive_connection_ends_it(daemon, session, box, site, closing, second):
    def send_both():
        connection = closing(connect(box, PUBLIC[4], 80))
        for _ in range(2):
            connection.sendall(request("allowed.test"))
            assert read_until(connection, b"hello\n").endswith(b"hello\n")
        connection.sendall(second)
        settle()
        return len(site.requests)

    assert send_both() > 2
    site.requests.clear()
    daemon.attach(session, box, network=ALLOWED)
    assert send_both() == 2


def test_a_websocket_passes_once_the_server_has_agreed(daemon, session, box, site, closing):
    daemon.attach(session, box, network=ALLOWED)
    connection = closing(connect(box, PUBLIC[4], 80))
    connection.sendall(request("allowed.test", "/socket", "Connection: upgrade\r\nUpgrade: websocket\r\n"))
    assert b" 101 " in read_until(connection, b"\r\n\r\n")
    connection.sendall(b"\x81\x02hi")
    assert connection.recv(4) == b"\x81\x02hi"


def test_a_name_with_a_port_opens_only_that_port(daemon, session, box, site):
    daemon.attach(session, box, network={"allow": ["allowed.test:8443", "other.test"]})
    assert curl(box, site, "https://allowed.test:8443/") == "hello\n"
    assert [curl(box, site, url) for url in ("https://allowed.test/", "https://other.test:8443/")] == [None, None]


def test_a_protocol_with_no_name_reaches_only_the_names_address(daemon, session, world, box, resolver, closing):
    ssh = closing(Receiver(world.internet, greeting=b"SSH-2.0-lab\r\n"))
    daemon.attach(session, box, network={"allow": [f"allowed.test:{ssh.port}"]})
    (address,) = addresses_in(ask(box, "allowed.test"))

    assert closing(connect(box, address, ssh.port)).recv(7) == b"SSH-2.0"

    stray = closing(connect(box, OTHER_PUBLIC[4], ssh.port))
    stray.sendall(b"SSH-2.0-sandbox\r\n")
    assert b"SSH" not in read_until(stray, b"never")
    assert len(ssh.connections) == 1


def test_a_name_opens_no_udp_and_no_other_port(daemon, session, box, resolver, receiver, wire):
    daemon.attach(session, box, network=ALLOWED)
    ask(box, "allowed.test")
    assert try_connect(box, PUBLIC[4], receiver.port) == "refused"
    with box.socket(socket.AF_INET, socket.SOCK_DGRAM) as quic:
        quic.sendto(b"secret", (PUBLIC[4], 443))
    settle()
    assert not wire.saw(b"secret")


def test_relayed_bytes_count_and_a_trip_ends_the_relay(daemon, session, box, site):
    (site.folder / "large").write_bytes(bytes(5_000_000))
    daemon.attach(session, box, network=ALLOWED, budgets={"network_received": "1MB"})
    box.spawn(f"curl -s --noproxy '*' -o {site.folder}/copy http://allowed.test/large")

    assert daemon.wait_for_trip(session)["rule"] == "budgets.network_received"
    assert (site.folder / "copy").stat().st_size < 1_000_000
    eventually(lambda: not sh("ss -tnH state established dst :80"))


@pytest.mark.parametrize("how", ["reload", "override"])
def test_a_name_that_is_withdrawn_stops_an_upload_midway(daemon, session, world, box, resolver, closing, how):
    sink = closing(Receiver(world.internet, port=443))
    daemon.attach(session, box, network={"allow": ["other.test", *(["allowed.test"] if how == "reload" else [])]})
    if how == "override":
        daemon.client.override(session, "network.allow", "allowed.test", ttl="1500ms", reason="a test")
    connection = closing(connect(box, PUBLIC[4], 443))
    connection.sendall(client_hello("allowed.test"))
    sender = upload(connection)
    assert not stops_growing(lambda: sink.bytes)

    daemon.define(session, network={"allow": ["other.test"]})

    eventually(lambda: not sender.is_alive())
    assert stops_growing(lambda: sink.bytes)
