"""From a breach to each of its effects, beside the stack that a team would otherwise build.

A breach is one datagram more than the `connections` budget allows. It is timed from just before it is sent.
"""

import itertools
import json
import random
import socket
import statistics
import tempfile
import time
from pathlib import Path

from bench.figures import Figure
from quotad.daemon.paging import STORM_SIZE
from tests.lab.boxes import SPIN, Box
from tests.lab.daemon import HAIR_TRIGGER, Daemon, provoke
from tests.lab.guests import Guest
from tests.lab.services import Alertmanager, Prometheus, StandIn, Vault
from tests.lab.world import PRIVATE, eventually

ROUNDS = 21


def until(breach, done):
    time.sleep(0.1)
    started = time.perf_counter()
    breach()
    while not done():
        assert time.perf_counter() - started < 30, "it never happened"
        time.sleep(0.0002)
    return (time.perf_counter() - started) * 1000


def qemu_times(daemon, guest):
    """The guest sends the datagram, so the clock starts at the kernel's own time stamp on it."""
    daemon.attach("guest", guest, network={"allow": ["public"]}, **HAIR_TRIGGER)
    guest.sh(f"({SPIN}) & echo started")
    qmp = guest.monitor()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, 35, 1)  # SO_TIMESTAMPNS
        tap.bind((guest.link, 0))
        for number in range(ROUNDS):
            guest.sh(f"echo going; (sleep 0.1; nc {PRIVATE[4]} {1000 + number} -e true) 2>/dev/null &")
            paused_at = qmp.time_of("STOP")
            while (frame := tap.recvmsg(2048, 64))[0][36:38] != (1000 + number).to_bytes(2):
                pass
            seconds, nanoseconds = memoryview(frame[1][0][2]).cast("q")
            yield (paused_at - seconds - nanoseconds / 1e9) * 1000
            # Its SYN is sent again after the resume, and takes the connection that is added here.
            daemon.client.override("guest", "budgets.connections", str(number + 1), ttl="1h", reason="the next round")
            daemon.client.command("guest", "resume", "the next round")
            eventually(lambda number=number: daemon.client.status("guest")["used"]["connections"] > number)


def effect_times(world, daemon, keep, prepare):
    for _ in range(ROUNDS):
        box = keep(Box(world))
        daemon.client.attach(box.link, profile="job", **box.target)
        yield until(lambda box=box: provoke(box), prepare(box))
        daemon.client.command(box.link, "close", "the next round")


def usual_stack_times(world, keep, folder):
    """Prometheus scrapes and evaluates each second; Alertmanager waits for nothing; a webhook freezes."""
    boxes, sent = {}, {}

    def expose(_request):
        lines = "".join(f'flows_total{{box="{name}"}} {count}\n' for name, count in list(sent.items()))
        return 200, lines.encode(), {"Content-Type": "text/plain; version=0.0.4"}

    def freeze(request):
        for alert in request.json["alerts"]:
            (boxes[alert["labels"]["box"]].cgroup / "cgroup.freeze").write_text("1")
        return (200,)

    rules = {"groups": [{"name": "budget", "rules": [{"alert": "OverBudget", "expr": "flows_total > 0"}]}]}
    (folder / "rules.yaml").write_text(json.dumps(rules))
    alertmanager = keep(Alertmanager(folder, keep(StandIn(freeze)).url))
    prometheus = keep(Prometheus(folder, keep(StandIn(expose)).port, folder / "rules.yaml", alertmanager))
    eventually(lambda: time.sleep(0.2) or prometheus.query("up"), 30)
    for delay in random.Random(1).sample(range(ROUNDS), ROUNDS):
        box = keep(Box(world))
        boxes[box.link] = box
        time.sleep(delay / ROUNDS)
        yield until(lambda box=box: sent.update({box.link: 1}), lambda box=box: box.frozen)


def measure(world, idle_daemon, keep):
    folders = (Path(tempfile.mkdtemp(dir=idle_daemon.folder)) for _ in itertools.count())
    vault, alertmanager = keep(Vault()), keep(Alertmanager(next(folders)))
    daemon = keep(Daemon(issuers={"vault": vault.settings}, receivers={"am": alertmanager.settings}))
    daemon.start().define("job", **HAIR_TRIGGER)

    def token_refused(box):
        token = vault.new_token()
        daemon.client.add_credential(box.link, "vault", token["accessor"], type="accessor")
        return lambda: not vault.accepts(token)

    def alert_accepted(box):
        return lambda: alertmanager.alerts(session=box.link)

    # No more than a receiver hears of one by one, before the rest are summarised as a storm.
    accepted = itertools.islice(effect_times(world, daemon, keep, alert_accepted), STORM_SIZE - 1)
    yield Figure("breach to alert accepted by Alertmanager, median", statistics.median(accepted), "ms", "<= 50")
    refused = statistics.median(effect_times(world, daemon, keep, token_refused))
    yield Figure("breach to Vault token refused, median", refused, "ms", "<= 50")
    ours = statistics.median(effect_times(world, daemon, keep, lambda box: lambda: box.frozen))
    theirs = statistics.median(usual_stack_times(world, keep, next(folders)))
    beside = f"{ours:.1f} ms against {theirs:.0f} ms"
    yield Figure(
        "breach to frozen, Prometheus and Alertmanager's over quotad's", theirs / ours, "times", ">= 100", beside
    )
    paused = statistics.median(qemu_times(daemon, keep(Guest(world, next(folders)))))
    yield Figure("breach to QEMU paused, median", paused, "ms", "<= 10")
