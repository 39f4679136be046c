"""What the network path is measured beside: plain NAT, tinyproxy and Squid. Also the server at the far end."""

import multiprocessing
import os
import socket
import subprocess
from contextlib import suppress

from tests.lab.traffic import listen, try_connect
from tests.lab.world import NODE, PUBLIC, Host, eventually

MASQUERADE = (
    "table ip plain { chain out { type nat hook postrouting priority srcnat; ip saddr 10.0.0.0/8 masquerade; }; }"
)


class Program:
    def __init__(self, host, *command):
        with host.inside():
            self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def close(self):
        self._process.kill()
        self._process.wait()


def behind_plain_nat(world, keep):
    """A host behind a second node, which has masquerading and nothing of quotad's."""
    node, host = keep(Host()), keep(Host())
    world.internet.ip(f"link add plain up type veth peer name out netns {node.pid}", "addr add 192.0.2.2/24 dev plain")
    node.ip(
        f"link add in up type veth peer name eth0 netns {host.pid}",
        *("link set out up", "addr add 192.0.2.1/24 dev out", "addr add 10.1.0.1/24 dev in"),
        "route add default via 192.0.2.2",
    )
    node.sh("sysctl -qw net.ipv4.ip_forward=1; nft -f -", input=MASQUERADE)
    host.ip("link set eth0 up", "addr add 10.1.0.2/24 dev eth0", "route add default via 10.1.0.1")
    return host


def start_proxies(world, folder, keep):
    """By name, the port on the node of each."""
    (folder / "tinyproxy.conf").write_text("Port 8888\nTimeout 60\nMaxClients 100\nLogLevel Critical\n")
    (folder / "squid.conf").write_text(
        "http_port 3128\nhttp_access allow all\ncache deny all\naccess_log none\ncache_log /dev/null\n"
        "pid_filename none\npinger_enable off\nvisible_hostname node\nread_ahead_gap 1 MB\n"
    )
    keep(Program(world.node, "tinyproxy", "-d", "-c", folder / "tinyproxy.conf"))
    keep(Program(world.node, "/usr/sbin/squid", "-N", "-n", f"bench{os.getpid()}", "-f", folder / "squid.conf"))
    ports = {"tinyproxy": 8888, "Squid": 3128}
    eventually(lambda: all(try_connect(world.node, NODE[4], port) == "open" for port in ports.values()), 30)
    return ports


class Source:
    """On port 443. It answers a hello with one byte, and one more byte with an endless stream, copying none of it."""

    def __init__(self, host):
        with listen(host, 443, PUBLIC[4]) as listener:
            self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=(listener,))
            self._process.start()

    @staticmethod
    def _serve(listener):
        content = os.memfd_create("content")
        os.write(content, bytes(4 << 20))
        while True:
            with listener.accept()[0] as client, suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                client.recv(4096)
                client.send(b"!")
                wanted = client.recv(1)
                while wanted:
                    os.sendfile(client.fileno(), content, 0, 4 << 20)

    def close(self):
        self._process.kill()
        self._process.join()
