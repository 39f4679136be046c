"""What the probes add to a parallel C build.

Builds vary by more than the probes cost, so beside the two wall times is the kernel's own count of the time
that it spent in them.
"""

import os
import signal
import time
from contextlib import closing
from pathlib import Path

from bench import workloads
from bench.figures import Figure, medians, milliseconds
from quotad.kernel import libbpf
from quotad.syscalls import load_library
from tests.lab.boxes import Box


def probe_seconds(daemon):
    total = 0
    for pin in Path(f"/sys/fs/bpf/quotad-{daemon.instance}").glob("v*/*/*_burst"):
        program_id = int(libbpf.describe(libbpf.open_pin(pin))["prog_id"])
        total += int(libbpf.describe(load_library("libbpf.so.1").bpf_prog_get_fd_by_id(program_id))["run_time_ns"])
    return total / 1e9


def build_overhead(world, daemon, units, rounds, where):
    (project := daemon.folder / "project").mkdir()
    workloads.write_c_project(project, units)

    def build(held):
        with closing(Box(world)) as box:
            if held:
                daemon.start().attach(box.link, box)
            time.sleep(0.2)
            taken = milliseconds(lambda: box.spawn(workloads.BUILD, cwd=project).wait())
            if held:
                shares.append(probe_seconds(daemon) / box.cpu_seconds())
                daemon.kill(signal.SIGTERM)
                daemon.cli("uninstall", "--yes", check=True)
            return taken

    shares = []
    # Timing stays on for as long as this descriptor is open.
    statistics_on = load_library("libbpf.so.1").bpf_enable_stats(0)
    with_probes, without = medians(rounds, lambda: build(True), lambda: build(False))
    os.close(statistics_on)
    beside = f"wall time {with_probes / 1000:.2f} s against {without / 1000:.2f} s with no quotad"
    return Figure(f"share of a C build's CPU spent in the probes, {where}", max(shares) * 100, "%", "<= 2", beside)


def measure(world, daemon, _keep):
    yield build_overhead(world, daemon, 200, 7, "host")
