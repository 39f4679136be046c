"""How much gets past a budget, and how soon a trip has frozen the sandbox."""

import socket
import statistics
import time
from contextlib import closing

from bench.figures import Figure, p99
from tests.lab.boxes import SPIN, Box
from tests.lab.traffic import Receiver, Sniffer, connect, settle, try_connect, upload
from tests.lab.world import PUBLIC, eventually

ANYWHERE = {"allow": ["public"]}


def cpu_overshoot(world, daemon, seconds):
    """Milliseconds of CPU that two busy processes used past the budget, by the cgroup's own counter."""
    with closing(Box(world)) as box:
        time.sleep(0.05)
        before = box.cpu_seconds()
        daemon.attach(box.link, box, budgets={"cpu_time": f"{seconds:.3f}s"})
        box.spawn(f"({SPIN}) & {SPIN}")
        time.sleep(seconds / 2 + 0.1)
        eventually(lambda: box.frozen)
        return (box.cpu_seconds() - before - round(seconds, 3)) * 1000


def bytes_past(world, daemon, budget):
    with closing(Box(world)) as box, closing(Receiver(world.internet)) as sink, closing(Sniffer(sink.host)) as wire:
        daemon.attach(box.link, box, network=ANYWHERE, budgets={"network_sent": f"{budget}B"})
        connections = [connect(box, PUBLIC[4], sink.port) for _ in range(4)]
        for connection in connections:
            upload(connection, 1 << 20, pause=0)
        eventually(lambda: box.frozen)
        settle()
        for connection in connections:
            connection.shutdown(socket.SHUT_RDWR)
        return max(wire.ip_bytes(sink.port) - budget, 0)


def connections_past(world, daemon, budget):
    with closing(Box(world)) as box, closing(Receiver(world.internet)) as sink:
        daemon.attach(box.link, box, network=ANYWHERE, budgets={"connections": budget})
        for _ in range(budget + 3):
            try_connect(box, PUBLIC[4], sink.port, seconds=0.1)
        return max(len(sink.connections) - budget, 0)


def trip_times(box, daemon, rounds, session="trips", is_done=lambda box: box.frozen):
    """From just before the packet that does not fit until the kernel says that the cgroup is frozen."""
    daemon.attach(session, box, network=ANYWHERE, budgets={"connections": 0})
    box.spawn(SPIN)
    for budget in range(rounds):
        with box.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            if budget:
                sender.sendto(b"fits", (PUBLIC[4], 1000 + budget))
            time.sleep(0.01)
            started = time.perf_counter()
            sender.sendto(b"does not", (PUBLIC[4], 2000 + budget))
            while not is_done(box):
                assert time.perf_counter() - started < 5, "it was never frozen"
                time.sleep(0.00005)
            yield (time.perf_counter() - started) * 1000
        daemon.client.override(session, "budgets.connections", str(budget + 1), ttl="1h", reason="the next round")
        daemon.client.command(session, "resume", "the next round")


def measure(world, daemon, keep):
    daemon.start()
    overshoots = [cpu_overshoot(world, daemon, 0.3 + step * 0.037) for step in range(21)]
    worst = f"worst {max(overshoots):.1f}"
    yield Figure("CPU used past cpu_time, two busy cores, median", statistics.median(overshoots), "ms", "<= 10", worst)
    past = max(bytes_past(world, daemon, budget) for budget in (9_999, 1_234_567, 30_000_001))
    yield Figure("bytes past network_sent, four streams, worst", past, "B", "<= 0")
    yield Figure("connections past the budget", connections_past(world, daemon, 137), "", "<= 0")
    times = list(trip_times(keep(Box(world)), daemon, 300))
    yield Figure("kernel trip to frozen, p99", p99(times), "ms", "<= 5", f"median {statistics.median(times):.2f}")
