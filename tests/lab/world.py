"""A network with no way out: this process becomes the node, and one namespace stands for all other hosts."""

import itertools
import os
import resource
import socket
import stat
import subprocess
import time
import timeit
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from quotad import syscalls
from tests.lab.vm import CHECKOUT, inside_vm

# By IP version.
NODE = {4: "198.51.100.1", 6: "2001:db8:100::1"}
PUBLIC = {4: "203.0.113.7", 6: "2001:db8:7::7"}
OTHER_PUBLIC = {4: "203.0.113.8", 6: "2001:db8:7::8"}
PRIVATE = {4: "10.20.0.5", 6: "fd00:20::5"}
# Declared as metadata addresses to the test daemon. No test ever sends to a real one.
METADATA = {4: "169.254.7.7", 6: "fd00:7::7"}
MORE_PRIVATE = ("192.168.9.9", "172.16.9.9", "100.64.9.9", "169.254.7.8", "64:ff9b::a14:5", "2002:a14:5::1")
RESOLVER = "10.20.0.53"
BRIDGE = {4: "10.60.0.1", 6: "fd00:60::1"}

_numbers = itertools.count(1)


def sh(command, **options):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=patient(240), **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def sysctl(name, value):
    Path("/proc/sys", name.replace(".", "/")).write_text(str(value))


@cache
def _processor_slowness():
    """1 for a processor that does this sum in 12 ms, which is the slowest that the tests' waits are written for."""
    return max(1, min(timeit.repeat("sum(range(10**6))", timer=time.thread_time, repeat=3, number=1)) / 0.012)


def patient(seconds):
    """A wait, made as much longer as the machine is slow or busy. The emulated VM has a fixed speed."""
    if inside_vm():
        return seconds * 8
    # The suite itself keeps up to two tasks on each core.
    crowding = max(1, os.getloadavg()[0] / os.process_cpu_count() / 2)
    return seconds * _processor_slowness() * crowding


def eventually(check, seconds=5):
    started = time.monotonic()
    while not (result := check()):
        assert time.monotonic() - started < patient(seconds), "it never happened"
        time.sleep(0.01)
    return result


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def with_port(address, port):
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


class Host:
    """A network namespace, kept alive by a process that ends when this one does. With no process, the node's own."""

    def __init__(self, own_namespace=True):
        self.process = None
        self.namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        if own_namespace:
            with syscalls.inside_network(self.namespace):
                os.unshare(os.CLONE_NEWNET)
                sysctl("net.ipv6.conf.default.accept_dad", 0)
                self.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
            os.close(self.namespace)
            self.namespace = os.open(f"/proc/{self.process.pid}/ns/net", os.O_RDONLY)
            self.pid = self.process.pid

    @contextmanager
    def inside(self):
        with syscalls.inside_network(self.namespace):
            yield

    def ip(self, *commands):
        with self.inside():
            sh("ip -batch -", input="\n".join(commands) + "\n")

    def sh(self, command, **options):
        with self.inside():
            return sh(command, **options)

    def wait_for_ipv6(self, link):
        """The kernel may take a second to notice a new link's carrier, and IPv6 finds no neighbour until then."""
        eventually(lambda: self.sh(f"ip -6 addr show dev {link} scope link -tentative"))

    def socket(self, family, kind=socket.SOCK_STREAM, protocol=0):
        with self.inside():
            return socket.socket(family, kind, protocol)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.stdin.close()
            self.process.wait()
        os.close(self.namespace)


def _open_the_way_to_checkout():
    """Unprivileged workloads run the checkout's Python, so a private folder above it is covered with an open one."""
    private = [folder for folder in CHECKOUT.parents if not folder.stat().st_mode & stat.S_IXOTH]
    if private:
        with syscalls.opened(CHECKOUT) as checkout:
            syscalls.mount("tmpfs", private[-1], "tmpfs", options="mode=755")
            CHECKOUT.mkdir(parents=True)
            syscalls.mount(f"/proc/self/fd/{checkout}", CHECKOUT, flags=syscalls.MS_BIND | syscalls.MS_REC)
        os.chdir(Path.cwd())


def _seal():
    if not inside_vm():
        assert os.geteuid() == 0, "the kernel tests need root"
        os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
        syscalls.mount("none", "/", flags=syscalls.MS_REC | syscalls.MS_SLAVE)
        syscalls.mount("tmpfs", "/run", "tmpfs", options="mode=755")
        syscalls.mount("bpf", "/sys/fs/bpf", "bpf")
        # On systemd-resolved's machines, resolv.conf links to a file that the new /run has just hidden.
        system_file = Path("/etc/resolv.conf").resolve()
        if system_file.is_relative_to("/run"):
            system_file.parent.mkdir(parents=True, exist_ok=True)
            system_file.touch()
    _open_the_way_to_checkout()
    Path("/run/resolv.conf").write_text(f"nameserver {RESOLVER}\n")
    syscalls.mount("/run/resolv.conf", "/etc/resolv.conf", flags=syscalls.MS_BIND)
    assert not sh("ip route show default; ip -6 route show default"), "this network has a way out"


class World:
    def __init__(self):
        _seal()
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        if inside_vm():
            sh("modprobe -a veth tun br_netfilter loop quota_v2")
        sysctl("net.ipv4.ip_forward", 1)
        sysctl("net.ipv6.conf.all.forwarding", 1)
        sysctl("net.ipv6.conf.default.accept_dad", 0)
        self.node, self.internet = Host(own_namespace=False), Host()
        self.node.ip(
            "link set lo up",
            "link add br0 address 02:00:00:00:60:01 up type bridge forward_delay 0",
            f"addr add {BRIDGE[4]}/16 dev br0",
            f"addr add {BRIDGE[6]}/64 dev br0",
            f"link add uplink up type veth peer name eth0 netns {self.internet.pid}",
            f"addr add {NODE[4]}/24 dev uplink",
            f"addr add {NODE[6]}/64 dev uplink",
            "route add default via 198.51.100.2",
            "route add ::/0 via 2001:db8:100::2",
        )
        hosts = [
            *PUBLIC.values(),
            *OTHER_PUBLIC.values(),
            *PRIVATE.values(),
            *METADATA.values(),
            *MORE_PRIVATE,
            RESOLVER,
        ]
        self.internet.ip(
            "link set lo up",
            "link set eth0 up",
            "addr add 198.51.100.2/24 dev eth0",
            "addr add 2001:db8:100::2/64 dev eth0",
            *(f"addr add {address} dev lo" for address in hosts),
            f"route add default via {NODE[4]}",
            f"route add ::/0 via {NODE[6]}",
        )
        self.node.wait_for_ipv6("uplink")
        self.internet.wait_for_ipv6("eth0")

    @staticmethod
    def next_number():
        return next(_numbers)
