"""What a launcher and a person wait for."""

import statistics
import subprocess
import sys
from functools import partial

from bench.figures import Figure, medians, milliseconds, p99
from tests.lab.boxes import Box


def measure(world, daemon, keep):
    daemon.start().define("job", budgets={"cpu_time": "1h"}, network={"allow": ["pypi.org", "203.0.113.7:443"]})
    boxes = [keep(Box(world)) for _ in range(100)]
    times = [milliseconds(partial(daemon.client.attach, box.link, profile="job", **box.target)) for box in boxes]
    yield Figure("attach through the API, median", statistics.median(times), "ms", "<= 15", f"p99 {p99(times):.1f}")

    large = daemon.folder / "large.yaml"
    names = "".join(f"        - host{number}.example.com\n" for number in range(5000))
    large.write_text(f"version: 1\nprofiles:\n  - name: large\n    network:\n      allow:\n{names}")
    small = daemon.folder / "small.yaml"
    small.write_text("version: 1\nprofiles: [{name: small, budgets: {cpu_time: 1m}}]")
    commands = {
        "quotad status, 100 sessions": (("status",), "<= 150"),
        "quotad status ID": (("status", boxes[0].link), "<= 150"),
        "quotad policy check": (("policy", "check", "policies/coding-agent.yaml"), "<= 400"),
        "quotad policy check, 5,000 names": (("policy", "check", large), ""),
        "quotad run -- true": (("run", "true"), ""),
        "quotad run --policy FILE -- true": (("run", "--policy", small, "true"), ""),
    }
    for name, (arguments, target) in commands.items():
        ours, bare = medians(
            11,
            partial(milliseconds, partial(daemon.cli, *arguments, check=True)),
            partial(milliseconds, partial(subprocess.run, [sys.executable, "-c", ""])),
        )
        yield Figure(name, ours, "ms", target, f"{ours / bare:.1f} times a bare Python's start")
