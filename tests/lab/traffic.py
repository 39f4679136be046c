"""Senders, and the receivers that tests judge by."""

import errno
import socket
import struct
import threading
import time
from contextlib import suppress
from ipaddress import ip_address

from tests.lab.world import family_of, patient

ALL_PROTOCOLS = socket.htons(3)


def in_background(work, *arguments):
    def quietly():
        with suppress(OSError):
            work(*arguments)

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def listen(host, port=0, address="::"):
    listener = host.socket(family_of(address))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((address, port))
    listener.listen(1024)
    return listener


class Receiver:
    """Counts what reaches one port of a host, on all its addresses, over TCP and UDP."""

    def __init__(self, host, port=0, greeting=b"", echo=False):
        self.host, self._listener = host, listen(host, port)
        self.port = self._listener.getsockname()[1]
        self._udp = host.socket(socket.AF_INET6, socket.SOCK_DGRAM)
        self._udp.setsockopt(socket.SOL_SOCKET, 33, 32 << 20)  # SO_RCVBUFFORCE
        self._udp.bind(("::", self.port))
        self._greeting, self._echo = greeting, echo
        self.connections, self.datagrams, self.callers, self._counts = [], [], [], []
        self._threads = [in_background(self._accept), in_background(self._read_datagrams)]

    @property
    def bytes(self):
        return sum(count[0] for count in self._counts)

    def _accept(self):
        while True:
            connection, caller = self._listener.accept()
            self.callers.append(caller)
            self.connections.append(connection)
            self._counts.append([0])
            in_background(self._drain, connection, self._counts[-1])

    def _drain(self, connection, count):
        connection.sendall(self._greeting)
        while data := connection.recv(1 << 18):
            count[0] += len(data)
            if self._echo:
                connection.sendall(data)
        connection.close()

    def _read_datagrams(self):
        while (received := self._udp.recvfrom(1 << 16))[1]:
            self.datagrams.append(received[0])
            self.callers.append(received[1])

    def send_datagram(self, data, to):
        self._udp.sendto(data, to)

    def close(self):
        for each in (self._listener, self._udp, *self.connections):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for each in (self._listener, self._udp, *self.connections):
            each.close()


class Sniffer:
    """Every frame that arrives at a host's link, whatever its addresses."""

    def __init__(self, host, link="eth0"):
        self.host = host
        self._socket = host.socket(socket.AF_PACKET, socket.SOCK_RAW, ALL_PROTOCOLS)
        self._socket.setsockopt(socket.SOL_SOCKET, 33, 256 << 20)
        self._socket.bind((link, 0))
        self._socket.setblocking(False)
        self._frames = []

    def frames(self):
        with suppress(BlockingIOError):
            while True:
                frame, (_, _, kind, *_) = self._socket.recvfrom(1 << 17)
                self._frames += [frame] if kind != socket.PACKET_OUTGOING else []
        return self._frames

    def ip_bytes(self, port):
        """Of the frames that have the port, which leaves out neighbour discovery."""
        return sum(len(frame) - 14 for frame in self.frames() if port.to_bytes(2) in frame[34:38] + frame[54:58])

    def saw(self, marker):
        return any(marker in frame for frame in self.frames())

    def close(self):
        self._socket.close()


def connect(host, address, port, seconds=2):
    connection = host.socket(family_of(address))
    connection.settimeout(patient(seconds))
    try:
        connection.connect((address, port))
    except OSError:
        connection.close()
        raise
    return connection


def try_connect(host, address, port, seconds=2):
    """open, refused or silent."""
    try:
        connect(host, address, port, seconds).close()
    except TimeoutError:
        return "silent"
    except OSError as error:
        assert error.errno in (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.EACCES), error
        return "refused"
    return "open"


def send_datagram(host, address, port, data):
    with host.socket(family_of(address), socket.SOCK_DGRAM) as sender, suppress(OSError):
        sender.sendto(data, (address, port))


def settle():
    """Long enough for any packet that was sent to have arrived."""
    time.sleep(patient(0.1))


def stops_growing(count, seconds=0.3):
    settle()
    before = count()
    time.sleep(patient(seconds))
    return count() == before


def upload(connection, chunk=1 << 16, pause=0.002, seconds=30):
    """Keep sending, for a bounded time, until the connection breaks."""

    def send():
        connection.settimeout(None)
        deadline = time.monotonic() + patient(seconds)
        while time.monotonic() < deadline:
            connection.sendall(bytes(chunk))
            time.sleep(pause)

    return in_background(send)


def checksum(data):
    return 0xFFFF - (int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF or 0xFFFF)


def ip_packet(source, destination, protocol, payload, hops=64):
    source, destination = ip_address(source), ip_address(destination)
    if source.version == 6:
        return (
            struct.pack("!IHBB", 6 << 28, len(payload), protocol, hops) + source.packed + destination.packed + payload
        )
    header = struct.pack("!BBHIBB", 0x45, 0, 20 + len(payload), 0, hops, protocol)
    addresses = source.packed + destination.packed
    return header + checksum(header + addresses).to_bytes(2) + addresses + payload


def udp_datagram(source, destination, port, data):
    header = struct.pack("!HHH", 40000, port, 8 + len(data))
    pseudo = ip_address(source).packed + ip_address(destination).packed + struct.pack("!HH", 17, 8 + len(data))
    return header + (checksum(pseudo + header + data) or 0xFFFF).to_bytes(2) + data


def udp_packet(source, destination, port, data):
    return ip_packet(source, destination, 17, udp_datagram(source, destination, port, data))


def send_frame(box, to_mac, payload, from_mac=None, ethertype=None, vlan=None):
    ethertype = ethertype or (0x0800 if payload[0] >> 4 == 4 else 0x86DD)
    macs = bytes.fromhex((to_mac + (from_mac or box.mac)).replace(":", ""))
    tag = b"" if vlan is None else struct.pack("!HH", 0x8100, vlan)
    with box.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw, suppress(OSError):
        raw.bind(("eth0", 0))
        raw.send(macs + tag + ethertype.to_bytes(2) + payload)
