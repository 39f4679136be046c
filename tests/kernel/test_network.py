"""Address rules. Every refusal is shown against the same connection succeeding before the sandbox is held."""

import random
import signal
import socket
import time
from ipaddress import ip_address

import pytest

from quotad.policy import verdicts
from quotad.policy.addresses import metadata_addresses
from quotad.policy.network import NetworkPolicy
from tests.lab.boxes import Crowd
from tests.lab.traffic import Receiver, connect, send_datagram, settle, stops_growing, try_connect, upload
from tests.lab.world import (
    METADATA,
    MORE_PRIVATE,
    NODE,
    OTHER_PUBLIC,
    PRIVATE,
    PUBLIC,
    eventually,
    family_of,
    sh,
    with_port,
)


def test_nothing_gets_out_by_default(daemon, session, box, receiver, wire, v):
    assert try_connect(box, PUBLIC[v], receiver.port) == "open"
    send_datagram(box, PUBLIC[v], receiver.port, b"before")
    eventually(lambda: receiver.datagrams)

    daemon.attach(session, box)

    assert try_connect(box, PUBLIC[v], receiver.port) == "refused"
    send_datagram(box, PUBLIC[v], receiver.port, b"secret")
    settle()
    assert len(receiver.connections) == 1
    assert not wire.saw(b"secret")


def test_an_address_with_a_port_opens_only_that_tcp_port(daemon, session, world, box, receiver, closing, v):
    other = closing(Receiver(world.internet))
    daemon.attach(session, box, network={"allow": [with_port(PUBLIC[v], receiver.port)]})

    assert try_connect(box, PUBLIC[v], receiver.port) == "open"
    assert try_connect(box, PUBLIC[v], other.port) == "refused"
    assert try_connect(box, OTHER_PUBLIC[v], receiver.port) == "refused"
    assert try_connect(box, PUBLIC[10 - v], receiver.port) == "refused"
    send_datagram(box, PUBLIC[v], receiver.port, b"udp")
    settle()
    assert not receiver.datagrams


def test_a_bare_cidr_opens_every_protocol(daemon, session, box, receiver, v):
    daemon.attach(session, box, network={"allow": ["203.0.113.0/24", "2001:db8:7::/48"]})

    assert try_connect(box, OTHER_PUBLIC[v], receiver.port) == "open"
    send_datagram(box, PUBLIC[v], receiver.port, b"udp")
    eventually(lambda: receiver.datagrams == [b"udp"])
    box.sh(f"busybox ping -c1 -W2 {PUBLIC[v]}")


@pytest.mark.parametrize("allow", [["public"], ["0.0.0.0/0", "::/0"]], ids=["public", "everything"])
def test_public_leaves_out_private_ranges_the_node_and_neighbours(
    daemon, session, world, new_box, receiver, closing, allow
):
    box, neighbour = new_box(), new_box()
    on_node, on_neighbour = closing(Receiver(world.node)), closing(Receiver(neighbour))
    forbidden = [
        *((address, receiver.port) for address in (*PRIVATE.values(), *METADATA.values(), *MORE_PRIVATE)),
        *((address, on_node.port) for address in (*NODE.values(), *box.gateway.values())),
        *((address, on_neighbour.port) for address in neighbour.address.values()),
    ]
    assert {try_connect(box, *each) for each in forbidden} == {"open"}

    daemon.attach(session, box, network={"allow": allow})

    assert {try_connect(box, address, receiver.port) for address in PUBLIC.values()} == {"open"}
    assert {each: try_connect(box, *each) for each in forbidden} == dict.fromkeys(forbidden, "refused")


def test_a_denied_datagram_is_refused_too(daemon, session, box, receiver, v):
    daemon.attach(session, box)
    with box.socket(family_of(PRIVATE[v]), socket.SOCK_DGRAM) as sender:
        sender.settimeout(2)
        sender.connect((PRIVATE[v], receiver.port))
        sender.send(b"x")
        with pytest.raises(OSError, match=r"No route to host|Permission denied"):
            sender.recv(1)


def test_allow_private_opens_one_service_and_the_node(daemon, session, world, box, receiver, closing, v):
    other, on_node = closing(Receiver(world.internet)), closing(Receiver(world.node))
    entries = [with_port(PRIVATE[v], receiver.port), with_port(box.gateway[v], on_node.port)]
    daemon.attach(session, box, network={"allow_private": entries})

    assert try_connect(box, PRIVATE[v], receiver.port) == "open"
    assert try_connect(box, box.gateway[v], on_node.port) == "open"
    assert try_connect(box, PRIVATE[v], other.port) == "refused"
    assert try_connect(box, NODE[v], on_node.port) == "refused"


def test_a_metadata_address_opens_only_to_an_exact_entry(daemon, session, box, receiver, v):
    daemon.attach(session, box, network={"allow_private": ["169.254.7.0/24", "fd00:7::/64"]})
    assert try_connect(box, "169.254.7.8", receiver.port) == "open"
    assert try_connect(box, METADATA[v], receiver.port) == "refused"

    daemon.define(session, network={"allow_private": [METADATA[v]]})
    assert try_connect(box, METADATA[v], receiver.port) == "open"


def test_observe_blocks_only_metadata_and_records_the_rest(daemon, session, box, receiver, v):
    daemon.attach(session, box, mode="observe")

    assert try_connect(box, PUBLIC[v], receiver.port) == "open"
    assert try_connect(box, PRIVATE[v], receiver.port) == "open"
    assert try_connect(box, METADATA[v], receiver.port) == "refused"

    would_deny = {event["host"]: (event["rule"], event["count"]) for event in daemon.events(session, "would_deny")}
    assert would_deny == {PUBLIC[v]: ("network.allow", 1), PRIVATE[v]: ("network.allow_private", 1)}
    assert [event["rule"] for event in daemon.events(session, "denied")] == ["network.metadata"]


def test_inbound_is_closed_until_a_rule_opens_it(daemon, session, world, box, closing, v):
    page, other = closing(Receiver(box, echo=True)), closing(Receiver(box))
    assert try_connect(world.internet, box.address[v], page.port) == "open"

    daemon.attach(session, box, network={"allow": ["public"]})
    assert try_connect(world.internet, box.address[v], page.port) == "refused"
    assert try_connect(world.node, box.address[v], page.port) == "refused"
    send_datagram(world.internet, box.address[v], page.port, b"udp")
    settle()
    assert not page.datagrams
    assert {event["rule"] for event in daemon.events(session, "denied")} == {"network.inbound"}

    daemon.define(session, network={"inbound": [{"from": "public", "ports": [page.port]}]})
    with connect(world.internet, box.address[v], page.port) as caller:
        caller.sendall(b"hello")
        assert caller.recv(5) == b"hello"
    assert try_connect(world.internet, box.address[v], other.port) == "refused"
    assert try_connect(world.node, box.address[v], page.port) == "refused"


def test_a_removed_rule_stops_an_upload_midway(daemon, session, box, receiver, closing, v):
    daemon.attach(session, box, network={"allow": [PUBLIC[v]]})
    sender = upload(closing(connect(box, PUBLIC[v], receiver.port)))
    assert not stops_growing(lambda: receiver.bytes)

    daemon.define(session)

    assert stops_growing(lambda: receiver.bytes)
    eventually(lambda: not sender.is_alive())


def test_a_removed_rule_stops_a_stream_that_only_comes_in(daemon, session, box, receiver, closing, v):
    daemon.attach(session, box, network={"allow": [PUBLIC[v]]})
    # Replies leave from the address that the sandbox's route to it picks, so that one is dialled.
    dialled = {4: "198.51.100.2", 6: "2001:db8:100::2"}[v]
    daemon.define(session, network={"allow": [dialled]})
    listener = closing(box.socket(family_of(dialled), socket.SOCK_DGRAM))
    listener.settimeout(0.5)
    listener.sendto(b"subscribe", (dialled, receiver.port))
    (caller,) = eventually(lambda: receiver.callers)
    receiver.send_datagram(b"first", caller)
    assert listener.recv(16) == b"first"

    daemon.define(session)

    receiver.send_datagram(b"second", caller)
    with pytest.raises(TimeoutError):
        listener.recv(16)


def test_an_override_opens_one_destination_for_one_session_until_it_expires(
    daemon, session, new_box, receiver, closing
):
    box, other = new_box(), new_box()
    daemon.attach(session, box)
    daemon.client.attach(f"{session}-other", labels={"profile": session}, **other.target)

    opened = daemon.cli("override", session, "network.allow", PUBLIC[4], "--ttl", "2s", "--reason", "a test")
    assert opened.returncode == 0, opened.stderr
    upload(closing(connect(box, PUBLIC[4], receiver.port)))
    assert not stops_growing(lambda: receiver.bytes)
    assert try_connect(other, PUBLIC[4], receiver.port) == "refused"
    assert try_connect(box, OTHER_PUBLIC[4], receiver.port) == "refused"

    time.sleep(2)
    assert stops_growing(lambda: receiver.bytes)
    assert try_connect(box, PUBLIC[4], receiver.port) == "refused"


def test_ten_thousand_denials_make_one_entry(daemon, session, box, receiver):
    daemon.attach(session, box)
    with box.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for _ in range(10_000):
            sender.sendto(b"x", (PRIVATE[4], receiver.port))

    (denied,) = daemon.events(session, "denied")
    assert denied["destination"] == f"{PRIVATE[4]}:{receiver.port} (udp)"
    assert denied["rule"] == "network.allow_private"
    # A few are lost if the tally happens to be collected meanwhile.
    assert 9_500 <= denied["count"] <= 10_000


def test_a_scanner_does_not_crowd_out_a_neighbours_denials(daemon, session, new_box):
    scanner, quiet = new_box(), new_box()
    daemon.attach(session, scanner)
    daemon.attach(f"{session}-quiet", quiet)
    with scanner.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for port in range(1000, 9000):
            sender.sendto(b"x", (PRIVATE[4], port))
    try_connect(quiet, PRIVATE[4], 22)

    assert [event["destination"] for event in daemon.events(f"{session}-quiet", "denied")] == [f"{PRIVATE[4]}:22"]
    assert len(daemon.events(session, "denied")) < 500


def test_a_reused_address_inherits_no_flows_and_no_rules(daemon, session, new_box, receiver):
    first = new_box("bridged")
    daemon.attach(session, first, network={"allow": ["public"]})
    for host in PUBLIC.values():
        send_datagram(first, host, receiver.port, b"x")

    def has_flows():
        return [f"src={first.address[v]} " in sh(f"conntrack -L -f ipv{v}") for v in (4, 6)]

    eventually(lambda: has_flows() == [True, True])
    first.close()

    second = new_box("bridged", addresses_of=first)
    daemon.attach(f"{session}-next", second)

    assert has_flows() == [False, False]
    assert try_connect(second, PUBLIC[4], receiver.port) == "refused"


def test_a_crowd_that_leaves_together_takes_its_flows_and_no_others(daemon, session, world, box, receiver):
    crowd = Crowd(world, 40)
    for each in (box, *crowd.boxes):
        daemon.attach(session, each, network={"allow": ["public"]})
        send_datagram(each, PUBLIC[4], receiver.port, b"x")
    assert sh("conntrack -L").count(f"dport={receiver.port} ") == 41

    daemon.process.send_signal(signal.SIGSTOP)
    crowd.close()
    daemon.process.send_signal(signal.SIGCONT)

    eventually(lambda: sh("conntrack -L").count(f"dport={receiver.port} ") == 1, 10)
    assert box.address[4] in sh("conntrack -L")


def test_the_kernel_agrees_with_policy_explain(daemon, session, world, box, closing):
    """Seeded random policies, each tried against every host."""
    ports = [closing(Receiver(world.internet)).port for _ in range(2)]
    public = ["public", *PUBLIC.values(), "203.0.113.8/29", "2001:db8::/32", "0.0.0.0/0"]
    private = [*PRIVATE.values(), *METADATA.values(), "10.0.0.0/8", "169.254.7.0/24", "fd00::/8", OTHER_PUBLIC[4]]
    hosts = [*PUBLIC.values(), *OTHER_PUBLIC.values(), *PRIVATE.values(), *METADATA.values(), *MORE_PRIVATE]
    services = [{}, {"ports": ports[:1]}, {"ports": ports}, {"ports": [f"1-{min(ports)}"]}, {"protocol": "udp"}]
    node = verdicts.Node(metadata=metadata_addresses(map(ip_address, METADATA.values())))
    rng = random.Random(7)
    daemon.attach(session, box)

    for _ in range(25):
        network = {
            key: [{"to": rng.choice(choices), **rng.choice(services)} for _ in range(rng.randrange(4))]
            for key, choices in (("allow", public), ("allow_private", private))
        }
        daemon.define(session, network=network)
        policy = NetworkPolicy.model_validate(network)
        for host in hosts:
            for port in ports:
                expected = verdicts.judge_address(policy, node, ip_address(host), "tcp", port).allowed
                assert try_connect(box, host, port) == ("open" if expected else "refused"), (network, host, port)
