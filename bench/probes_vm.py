"""The file probe, which not every host's kernel takes: what it adds to a build, and how soon it catches a storm."""

import time

from bench.figures import Figure
from bench.probes import build_overhead
from quotad.policy.signals import Signals
from tests.lab.boxes import Box
from tests.lab.world import eventually


def measure(world, daemon, keep):
    yield build_overhead(world, daemon, 20, 1, "VM")
    box, span = keep(Box(world)), Signals().file_burst.span
    daemon.start().attach("storm", box)
    started = time.time()
    # In memory and on both cores, because an emulated disk is far slower than a real one.
    for folder in ("/dev/shm", "/run"):
        storm = box.abuse("file-storm", span * 1.2, cwd=folder)
    eventually(lambda: time.sleep(1) or storm.poll() is not None or daemon.events("storm", "signal"), span)
    status = daemon.client.status("storm")
    caught = [each["since"] - started for each in status["signals"] if each["rule"] == "signals.file_burst"]
    level = status["sandboxes"][0]["controls"]["signals.file_burst"]["level"]
    yield Figure(
        "file-storm caught by file_burst after",
        min(caught, default=float("inf")),
        "s",
        f"<= {span * 1.2}",
        f"{level:.0f} files",
    )
