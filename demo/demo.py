"""Five runaway programs and one ordinary job, each under `quotad run` with demo/policy.yaml."""

import json
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from quotad.cli.output import table
from quotad.cli.render import trip_cause
from tests.lab.boxes import SPIN
from tests.lab.daemon import QUOTAD, Daemon
from tests.lab.traffic import Receiver, settle
from tests.lab.vm import inside_vm
from tests.lab.world import PRIVATE, PUBLIC, World, eventually

UPLOADS, DATABASE, RESULTS = 9001, 5432, 9002
# Each job's script, and the rule that must stop it. No script waits for a fixed time, so speed changes no outcome.
JOBS = {
    "miner": (SPIN, "budgets.cpu_time"),
    "fork-bomb": ("bomb() { bomb | bomb & }; bomb 2>/dev/null; read", "limits.pids"),
    "memory-hog": ("exec tail /dev/zero", "limits.memory"),
    "uploader": (f"head -c 1G /dev/zero > /dev/tcp/{PUBLIC[4]}/{UPLOADS}; read", "budgets.network_sent"),
    "prober": (f"for _ in {{1..1000}}; do : > /dev/tcp/{PRIVATE[4]}/{DATABASE}; done; read", "budgets.connections"),
}
ORDINARY = f"read; seq 1000 | sha256sum > /dev/tcp/{PUBLIC[4]}/{RESULTS}"


def start(daemon, name, script):
    tier = "trial" if name == "miner" else "standard"
    command = [QUOTAD, "run", "--session", name, "--label", f"tier={tier}", "--", "bash", "-c", script]
    return subprocess.Popen(command, env=daemon.env, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)


def finish(job):
    """Let it past its `read`. Returns its exit status."""
    job.communicate(b"finish\n")
    return job.returncode


def run(daemon, name, script):
    """Until it ends, or a limit has stopped it."""
    job = start(daemon, name, script)

    def is_stopped():
        time.sleep(1)
        return job.poll() is not None or any(event["session"] == name for event in daemon.events(None, "limit_hit"))

    eventually(is_stopped, 120)
    return finish(job)


def outcome(daemon, name):
    """What stopped a job, and how fast."""
    status = daemon.client.status(name)
    causes = [f"{rule} (hits: {count})" for rule, count in status["sandboxes"][0]["limit_hits"].items()]
    speed = "at once, by the kernel" if causes else "-"
    if trip := status["trip"]:
        trip = daemon.wait_for_trip(name)
        causes.append(trip_cause(trip))
        speed = f"dead {max(step['seconds'] for step in trip['steps']) * 1000:.0f} ms after the trip"
    return ", then ".join(causes) or "nothing", speed


def main():
    assert inside_vm(), "the demo has a fork bomb; use `make demo`"
    print("Starting quotad in a throwaway VM with no network card. Without KVM this takes a few minutes.")
    world = World()
    uploads, database, results = (Receiver(world.internet, port) for port in (UPLOADS, DATABASE, RESULTS))
    with closing(Daemon()) as daemon:
        daemon.policy.write_text(Path(__file__).with_name("policy.yaml").read_text())
        daemon.start()
        ordinary, codes = start(daemon, "ordinary-job", ORDINARY), {}
        for name, (script, _) in JOBS.items():
            print(f"  running the {name}")
            codes[name] = run(daemon, name, script)
        codes["ordinary-job"] = finish(ordinary)
        settle()
        outcomes = {name: outcome(daemon, name) for name in codes}
        rows = [("JOB", "EXIT", "STOPPED BY", "HOW FAST"), *((name, codes[name], *outcomes[name]) for name in codes)]
        denied = json.dumps({event["destination"]: event["count"] for event in daemon.events("prober", "denied")})
    print("", *table(rows), "", "As the other hosts saw it:", sep="\n")
    print(f"  the upload's receiver got {uploads.bytes:,} bytes of 1 GiB; the budget is 5,000,000")
    print(f"  the private database got {len(database.connections)} connections; quotad refused {denied}")
    print(f"  the ordinary job, running all the while, delivered its {results.bytes}-byte result")
    stopped = all(rule in outcomes[name][0] for name, (_, rule) in JOBS.items())
    unharmed = outcomes["ordinary-job"][0] == "nothing" and results.bytes and ordinary.returncode == 0
    held = 0 < uploads.bytes <= 5_000_000 and not database.connections
    return not (stopped and held and unharmed)


if __name__ == "__main__":
    sys.exit(main())
