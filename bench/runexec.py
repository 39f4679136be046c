"""CPU used past a budget, beside BenchExec's runexec. It needs every cgroup v2 controller, so it runs in the VM."""

import re
import sys
from pathlib import Path

from bench.budgets import cpu_overshoot
from bench.figures import Figure, medians
from tests.lab.boxes import SPIN
from tests.lab.world import sh

SECONDS = 3


def runexec_overshoot():
    runexec = Path(sys.executable).with_name("runexec")
    options = f"--no-container --timelimit {SECONDS} --output /dev/null"
    printed = sh(f"systemd-run -q --scope -p Delegate=yes {runexec} {options} -- sh -c '({SPIN}) & {SPIN}'")
    return (float(re.search(r"^cputime=([\d.]+)", printed, re.MULTILINE)[1]) - SECONDS) * 1000


def measure(world, daemon, _keep):
    daemon.start()
    ours, theirs = medians(9, lambda: cpu_overshoot(world, daemon, SECONDS), runexec_overshoot)
    beside = f"{ours:.1f} ms against {theirs:.0f} ms"
    yield Figure("CPU past the budget in the VM, runexec's over quotad's", theirs / ours, "times", ">= 100", beside)
