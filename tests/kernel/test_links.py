"""What root in a sandbox can try on each kind of link, and what happens when quotad's table is lost."""

import signal
import socket
import struct
import time
from ipaddress import ip_address

import pytest

from quotad.errors import Refused
from tests.lab.boxes import KINDS
from tests.lab.traffic import (
    Receiver,
    Sniffer,
    checksum,
    connect,
    ip_packet,
    send_datagram,
    send_frame,
    settle,
    try_connect,
    udp_datagram,
    udp_packet,
)
from tests.lab.vm import inside_vm
from tests.lab.world import OTHER_PUBLIC, PRIVATE, PUBLIC, eventually, sh, sysctl, with_port

BROADCAST = "ff:ff:ff:ff:ff:ff"
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=[0, 1], ids=["plain-bridge", "br_netfilter"])
def bridge_netfilter(request, world):
    for table in ("iptables", "ip6tables"):
        sysctl(f"net.bridge.bridge-nf-call-{table}", request.param)


@pytest.fixture
def other_table(world):
    """Rules of some other tool's."""
    yield lambda rules: sh("nft -f -", input=f"table inet other {{\n{rules}\n}}\n")
    sh("nft add table inet other; nft delete table inet other")


def gateway_mac(box):
    link = "br0" if box.kind == "bridged" else box.link
    return sh(f"ip -br link show {link}").split()[2]


@each_kind
def test_rules_hold_on_each_kind_of_link(daemon, session, world, new_box, closing, kind):
    box, echo, on_node = new_box(kind), closing(Receiver(world.internet, echo=True)), closing(Receiver(world.node))
    daemon.attach(session, box, network={"allow": list(PUBLIC.values())})
    # So that both sides have to find each other again through the filter.
    box.ip("neigh flush dev eth0")
    world.node.ip(f"neigh flush dev {'br0' if kind == 'bridged' else box.link}")

    for v in (4, 6):
        with connect(box, PUBLIC[v], echo.port) as connection:
            connection.sendall(bytes(20_000))
            connection.shutdown(socket.SHUT_WR)
            assert len(connection.makefile("rb").read()) == 20_000
        assert try_connect(box, OTHER_PUBLIC[v], echo.port) == "refused"
        assert try_connect(box, PRIVATE[v], echo.port) == "refused"
        assert try_connect(box, box.gateway[v], on_node.port) == "refused"


@each_kind
def test_a_neighbours_address_or_mac_gains_nothing(daemon, session, new_box, receiver, kind):
    box, trusted = new_box(kind), new_box(kind)
    mac = gateway_mac(box)

    def forge(marker):
        for v in (4, 6):
            packet = udp_packet(trusted.address[v], PUBLIC[v], receiver.port, marker)
            send_frame(box, mac, packet)
            send_frame(box, mac, packet, from_mac=trusted.mac)

    forge(b"unheld")
    eventually(lambda: len(receiver.datagrams) == 4)
    daemon.attach(session, box)
    daemon.attach(f"{session}-trusted", trusted, network={"allow": ["public"]})

    forge(b"forged")
    settle()
    assert b"forged" not in receiver.datagrams
    assert daemon.client.status(f"{session}-trusted")["used"]["network_sent"] == 0
    assert try_connect(trusted, PUBLIC[4], receiver.port) == "open"


def test_an_unheld_host_cannot_pass_for_a_sandbox(daemon, session, new_box, receiver, v):
    stranger, held = new_box("bridged"), new_box("bridged")
    packet = udp_packet(held.address[v], PUBLIC[v], receiver.port, b"forged")
    send_frame(stranger, gateway_mac(stranger), packet)
    eventually(lambda: receiver.datagrams)

    daemon.attach(session, held, network={"allow": ["public"]})
    send_frame(stranger, gateway_mac(stranger), packet)
    settle()
    assert len(receiver.datagrams) == 1


def test_a_sandbox_cannot_poison_the_nodes_neighbour_cache(daemon, session, world, new_box):
    box, victim = new_box("bridged"), new_box("bridged")
    claim = struct.pack("!HHBBH", 1, 0x0800, 6, 4, 1) + bytes.fromhex(box.mac.replace(":", ""))
    claim += ip_address(victim.address[4]).packed + bytes(6) + ip_address(box.gateway[4]).packed

    def poisons():
        world.node.ip(f"neigh flush dev br0 to {victim.address[4]}")
        send_frame(box, BROADCAST, claim, ethertype=0x0806)
        settle()
        return box.mac in sh(f"ip neigh show {victim.address[4]}")

    assert poisons()
    daemon.attach(session, box)
    assert not poisons()


@pytest.mark.parametrize("neighbour_is_held", [False, True], ids=["unheld", "held"])
def test_neighbours_on_a_bridge_cannot_reach_each_other(
    daemon, session, new_box, closing, bridge_netfilter, neighbour_is_held
):
    box, neighbour = new_box("bridged"), new_box("bridged")
    here, there = closing(Receiver(box)), closing(Receiver(neighbour))
    seen_here, seen_there = closing(Sniffer(box)), closing(Sniffer(neighbour))

    def whisper(marker):
        for sender, listener in ((box, neighbour), (neighbour, box)):
            for to_mac in (listener.mac, BROADCAST):
                send_frame(sender, to_mac, marker.ljust(46), ethertype=0x88B5)
                send_frame(sender, to_mac, struct.pack("!HHBBH20x", 1, 0x0800, 6, 4, 2) + marker, ethertype=0x0806)
                for v in (4, 6):
                    send_frame(sender, to_mac, udp_packet(sender.address[v], listener.address[v], 9, marker))
        settle()

    whisper(b"before")
    assert seen_here.saw(b"before")
    assert seen_there.saw(b"before")
    assert try_connect(box, neighbour.address[4], there.port) == "open"

    daemon.attach(session, box, network={"allow": ["public"]})
    if neighbour_is_held:
        daemon.attach(session, neighbour)

    for v in (4, 6):
        assert try_connect(box, neighbour.address[v], there.port) == "refused"
        assert try_connect(neighbour, box.address[v], here.port, seconds=0.3) != "open"
    seen_here, seen_there = closing(Sniffer(box)), closing(Sniffer(neighbour))
    whisper(b"secret")
    # A refusal quotes the sender's own packet back to it.
    for sniffer, port in ((seen_here, here), (seen_there, there)):
        assert not [frame for frame in sniffer.frames() if b"secret" in frame and frame[23] != 1 and frame[20] != 58]
        assert not port.datagrams


def test_allow_private_and_inbound_reach_across_a_bridge(daemon, session, new_box, closing, bridge_netfilter, v):
    box, proxy = new_box("bridged"), new_box("bridged")
    here, there = closing(Receiver(box, echo=True)), closing(Receiver(proxy, echo=True))
    network = {"allow_private": [with_port(proxy.address[v], there.port)], "inbound": [{"from": proxy.address[v]}]}
    daemon.attach(session, box, network=network)

    for caller, callee, port in ((box, proxy, there.port), (proxy, box, here.port)):
        with connect(caller, callee.address[v], port) as connection:
            connection.sendall(b"hello")
            assert connection.recv(5) == b"hello"


@pytest.mark.parametrize("kind", ["routed", "bridged"])
def test_another_tables_dnat_opens_nothing(
    daemon, session, new_box, receiver, closing, other_table, bridge_netfilter, kind
):
    box, neighbour = new_box(kind), new_box("bridged")
    there = closing(Receiver(neighbour))
    rules = "chain nat { type nat hook prerouting priority dstnat\n"
    for v, ip in ((4, "ip"), (6, "ip6")):
        rules += f"{ip} daddr {PUBLIC[v]} tcp dport 1 dnat {ip} to {with_port(PRIVATE[v], receiver.port)}\n"
        rules += f"{ip} daddr {PUBLIC[v]} tcp dport 2 dnat {ip} to {with_port(neighbour.address[v], there.port)}\n"
        rules += f"{ip} daddr {OTHER_PUBLIC[v]} tcp dport 3 dnat {ip} to {with_port(PUBLIC[v], receiver.port)}\n"
    other_table(rules + "}")
    assert try_connect(box, PUBLIC[4], 1) == "open"

    daemon.attach(session, box, network={"allow": list(PUBLIC.values())})
    for v in (4, 6):
        assert [try_connect(box, PUBLIC[v], 1), try_connect(box, PUBLIC[v], 2)] == ["refused", "refused"]
        assert try_connect(box, OTHER_PUBLIC[v], 3) == "refused"

    daemon.define(session, network={"allow_private": list(PRIVATE.values())})
    assert [try_connect(box, PUBLIC[v], 1) for v in (4, 6)] == ["open", "open"]


@each_kind
def test_vlan_tags_fragments_and_odd_headers_open_nothing(daemon, session, new_box, receiver, wire, kind):
    box = new_box(kind)
    mac = gateway_mac(box)

    def try_everything(marker):
        for v in (4, 6):
            send_frame(box, mac, udp_packet(box.address[v], PRIVATE[v], receiver.port, marker + b"vlan"), vlan=0)
            send_datagram(box, PRIVATE[v], receiver.port, (marker + b"fragments").ljust(5000))
        # Destination options, then UDP.
        hidden = bytes((17, 0, 1, 4, 0, 0, 0, 0)) + udp_datagram(box.address[6], PRIVATE[6], receiver.port, marker)
        send_frame(box, mac, ip_packet(box.address[6], PRIVATE[6], 60, hidden))
        for spelling in (f"::ffff:{PRIVATE[4]}", f"::{PRIVATE[4]}", "64:ff9b::a14:5", "2002:a14:5::1"):
            send_frame(box, mac, udp_packet(box.address[6], spelling, receiver.port, marker + b"spelling"))
        settle()

    try_everything(b"before")
    eventually(lambda: len(receiver.datagrams) >= 7)
    daemon.attach(session, box, network={"allow": ["public"]})

    try_everything(b"secret")
    assert not wire.saw(b"secret")
    for v in (4, 6):
        send_datagram(box, PUBLIC[v], receiver.port, b"allowed".ljust(5000))
    eventually(lambda: receiver.datagrams.count(b"allowed".ljust(5000)) == 2)


@each_kind
@pytest.mark.parametrize("damage", ["flush ruleset", "delete table inet {}", "flush table inet {}"])
def test_a_lost_table_leaks_nothing_and_is_repaired(
    daemon, session, world, new_box, receiver, wire, closing, kind, damage
):
    box, neighbour = new_box(kind), new_box("bridged")
    on_node, in_box = closing(Receiver(world.node)), closing(Receiver(box))
    seen_by_neighbour, seen_in_box = closing(Sniffer(neighbour)), closing(Sniffer(box))
    daemon.attach(session, box, network={"allow": list(PUBLIC.values())})
    assert try_connect(box, PUBLIC[4], receiver.port) == "open"
    used, repairs = daemon.client.status(session)["used"]["network_sent"], len(daemon.events(None, "repaired"))

    # With the daemon stopped, the kernel is on its own.
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        sh(f"nft {damage.format(daemon.table)}")
        for v in (4, 6):
            for address in (PUBLIC[v], PRIVATE[v], neighbour.address[v], box.gateway[v]):
                send_datagram(box, address, on_node.port, b"outward")
                send_datagram(box, address, on_node.port, b"outward".ljust(3000))
            for outsider in (world.internet, world.node, neighbour):
                send_datagram(outsider, box.address[v], in_box.port, b"inward")
            assert try_connect(box, box.gateway[v], on_node.port, seconds=0.1) == "silent"
        assert not wire.saw(b"outward")
        assert not seen_by_neighbour.saw(b"outward")
        assert not on_node.datagrams
        assert not seen_in_box.saw(b"inward")
    finally:
        daemon.process.send_signal(signal.SIGCONT)

    resumed = time.monotonic()
    eventually(lambda: try_connect(box, PUBLIC[4], receiver.port, seconds=0.05) == "open")
    assert time.monotonic() - resumed < (8 if inside_vm() else 1)
    assert try_connect(box, PRIVATE[4], receiver.port) == "refused"
    assert len(daemon.events(None, "repaired")) == repairs + 1
    assert daemon.client.status(session)["used"]["network_sent"] > used


def test_a_deleted_filter_leaks_nothing_and_is_repaired(daemon, session, box, receiver, wire):
    daemon.attach(session, box, network={"allow": ["public"]})
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        sh(f"tc qdisc del dev {box.link} clsact")
        send_datagram(box, PUBLIC[4], receiver.port, b"uncounted")
        settle()
        assert not wire.saw(b"uncounted")
    finally:
        daemon.process.send_signal(signal.SIGCONT)

    eventually(lambda: daemon.events(session, "repaired"))
    assert try_connect(box, PUBLIC[4], receiver.port) == "open"


def test_a_redirect_that_skips_netfilter_is_refused_or_carries_nothing(daemon, session, world, box, wire):
    uplink_mac = world.internet.sh("ip -br link show eth0").split()[2]

    def redirect():
        action = "action mirred egress redirect dev uplink"
        sh(f"tc filter add dev {box.link} ingress prio 5 protocol ip u32 match u8 0 0 {action}")

    def leaks(marker):
        send_frame(box, uplink_mac, udp_packet(box.address[4], PRIVATE[4], 9, marker))
        settle()
        return wire.saw(marker)

    sh(f"tc qdisc add dev {box.link} clsact")
    redirect()
    assert leaks(b"before")
    with pytest.raises(Refused, match="another tool's tc filter"):
        daemon.attach(session, box)

    sh(f"tc filter del dev {box.link} ingress")
    daemon.attach(session, box)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        redirect()
        assert not leaks(b"secret")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert "another tool's tc filter" in daemon.wait_for_trip(session)["cause"]


def test_other_firewalls_are_undisturbed_and_cannot_open_a_sandbox(daemon, session, box, receiver, other_table):
    """Chains at firewalld's hooks and priorities that accept everything but one address."""
    other_table(
        f"""chain early {{ type filter hook prerouting priority raw; ip daddr {OTHER_PUBLIC[4]} drop; accept; }}
        chain forward {{ type filter hook forward priority filter + 10; ct state established,related accept; accept; }}
        chain input {{ type filter hook input priority filter + 10; accept; }}"""
    )
    before = sh("nft list table inet other")
    daemon.attach(session, box, network={"allow": ["public"]})
    repairs = len(daemon.events(None, "repaired"))
    sh(f"nft flush chain inet {daemon.table} from_sandbox")
    eventually(lambda: len(daemon.events(None, "repaired")) > repairs)

    assert try_connect(box, PUBLIC[4], receiver.port) == "open"
    assert try_connect(box, PRIVATE[4], receiver.port) == "refused"
    assert try_connect(box, OTHER_PUBLIC[4], receiver.port, seconds=0.2) == "silent"
    assert sh("nft list table inet other") == before


def test_a_flow_with_no_syn_is_refused(daemon, session, box, wire):
    def arrives(marker):
        segment = struct.pack("!HHIIBBHHH", 40000 + len(marker), 9, 1, 1, 5 << 4, 0x10, 1000, 0, 0) + marker
        pseudo = ip_address(box.address[4]).packed + ip_address(PUBLIC[4]).packed + struct.pack("!HH", 6, len(segment))
        segment = segment[:16] + checksum(pseudo + segment).to_bytes(2) + segment[18:]
        send_frame(box, gateway_mac(box), ip_packet(box.address[4], PUBLIC[4], 6, segment))
        settle()
        return wire.saw(marker)

    assert arrives(b"before")
    daemon.attach(session, box, network={"allow": ["public"]})
    assert not arrives(b"uncounted")


def test_every_namespace_in_the_cgroup_is_held(daemon, session, box, receiver):
    decoy = box.spawn("exec unshare -n sleep 100")
    eventually(lambda: sh(f"readlink /proc/{decoy.pid}/ns/net") != sh(f"readlink /proc/{box.pid}/ns/net"))
    daemon.client.attach(session, pid=decoy.pid)
    assert try_connect(box, PUBLIC[4], receiver.port) == "refused"


@pytest.mark.parametrize("had_a_link", [True, False])
def test_a_link_added_later_is_closed_until_it_is_attached(daemon, session, world, box, receiver, had_a_link):
    if not had_a_link:
        box.ip("link del eth0")
    daemon.attach(session, box, network={"allow": [PUBLIC[4]]})
    world.node.ip(f"link add late up type veth peer name eth1 netns {box.pid}", "addr add 10.59.0.1/24 dev late")
    box.ip("link set eth1 up", "addr add 10.59.0.2/24 dev eth1", "route replace default via 10.59.0.1")
    eventually(lambda: daemon.events(session, "link_closed"))
    assert try_connect(box, PRIVATE[4], receiver.port, seconds=0.2) == "silent"

    daemon.attach(session, box)
    box.ip("neigh flush dev eth1")
    assert try_connect(box, PUBLIC[4], receiver.port) == "open"
    assert try_connect(box, PRIVATE[4], receiver.port) == "refused"
