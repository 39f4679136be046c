"""Sessions that come and go: how fast, and what they leave behind."""

import time

import psutil

from bench.figures import Figure
from bench.gateway import megabytes
from bench.scale import JOB
from tests.lab.churn import come_and_go, leftovers

SESSIONS, WARM_UP = 10_000, 1000


def measure(_world, daemon, _keep):
    daemon.start().define("job", **JOB)
    enforcer = psutil.Process(daemon.process.pid)
    come_and_go(daemon, "job", WARM_UP)
    before, resident, started = leftovers(daemon), megabytes(enforcer, *enforcer.children()), time.perf_counter()
    come_and_go(daemon, "job", SESSIONS)
    yield Figure("sandboxes started and ended a second", SESSIONS / (time.perf_counter() - started), "", ">= 50")
    grown = megabytes(enforcer, *enforcer.children()) - resident
    yield Figure(f"after {SESSIONS:,} sessions, more memory", grown, "MB", "<= 3")
    for name, count in leftovers(daemon).items():
        yield Figure(f"after {SESSIONS:,} sessions, more {name}", count - before[name], "", "<= 0")
