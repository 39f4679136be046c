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
from tests.lab.traffic import Receiver
from tests.lab.vm import inside_vm
from tests.lab.world import PRIVATE, PUBLIC, World

UPLOADS, DATABASE, RESULTS = 9001, 5432, 9002
JOBS = {
    "miner": SPIN,
    "fork-bomb": "bomb() { bomb | bomb & }; bomb 2>/dev/null; read -t 5 <> <(:) || true",
    "memory-hog": "exec tail /dev/zero",
    "uploader": f"head -c 1G /dev/zero > /dev/tcp/{PUBLIC[4]}/{UPLOADS}",
    "prober": f"for _ in {{1..1000}}; do : > /dev/tcp/{PRIVATE[4]}/{DATABASE}; done",
}
ORDINARY = f"until read -t 0; do sleep 2; done; seq 1000 | sha256sum > /dev/tcp/{PUBLIC[4]}/{RESULTS}"


def start(daemon, name, script):
    command = [QUOTAD, "run", "--session", name, "--", "bash", "-c", script]
    return subprocess.Popen(command, env=daemon.env, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)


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
    print("Starting quotad in a throwaway VM with no network card. Emulation makes it about 15 times slower.")
    world = World()
    uploads, database, results = (Receiver(world.internet, port) for port in (UPLOADS, DATABASE, RESULTS))
    with closing(Daemon()) as daemon:
        daemon.policy.write_text(Path(__file__).with_name("policy.yaml").read_text())
        daemon.start()
        ordinary, codes = start(daemon, "ordinary-job", ORDINARY), {}
        for name, script in JOBS.items():
            print(f"  running the {name}")
            codes[name] = start(daemon, name, script).wait()
        ordinary.communicate(b"finish\n")
        codes["ordinary-job"] = ordinary.returncode
        time.sleep(0.5)
        outcomes = {name: outcome(daemon, name) for name in codes}
        rows = [("JOB", "EXIT", "STOPPED BY", "HOW FAST"), *((name, codes[name], *outcomes[name]) for name in codes)]
        denied = json.dumps({event["destination"]: event["count"] for event in daemon.events("prober", "denied")})
    print("", *table(rows), "", "As the other hosts saw it:", sep="\n")
    print(f"  the upload's receiver got {uploads.bytes:,} bytes of 1 GiB; the budget is 5,000,000")
    print(f"  the private database got {len(database.connections)} connections; quotad refused {denied}")
    print(f"  the ordinary job, running all the while, delivered its {results.bytes}-byte result")
    stopped = {name for name, (cause, _) in outcomes.items() if cause != "nothing"}
    held = 0 < uploads.bytes <= 5_000_000 and not database.connections
    return not (stopped == set(JOBS) and held and results.bytes and ordinary.returncode == 0)


if __name__ == "__main__":
    sys.exit(main())
