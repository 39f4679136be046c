"""Ordinary work and imitations of abuse under the shipped coding-agent policy, with the default thresholds."""

import math
import os
import time
from contextlib import closing
from pathlib import Path

from bench import workloads
from bench.figures import Figure
from quotad.core.signals import Window
from quotad.kernel.cgroup import offered_controllers
from quotad.kernel.mounts import cgroup_root
from quotad.policy.loading import load_policy
from tests.lab import registries
from tests.lab.boxes import Box
from tests.lab.sites import Resolver, Site
from tests.lab.world import PUBLIC

(SHIPPED,) = load_policy(Path("policies/coding-agent.yaml")).policy.profiles
# By abuse: the signal that is meant for it.
MEANT = {
    "fast-scan": "port_scan",
    "slow-scan": "port_scan",
    "request-flood": "request_burst",
    "fork-storm": "process_burst",
    "file-storm": "file_burst",
    "miner": "sustained_cpu",
    "resting-miner": "sustained_cpu",
}
SLOW = ("slow-scan", "miner", "resting-miner")


def profile_for_this_host(**changes):
    """Less whatever needs a controller that the host lacks."""
    profile = SHIPPED.as_written() | changes
    if "memory" not in offered_controllers(cgroup_root()):
        profile["limits"] = {"bandwidth": profile["limits"]["bandwidth"]}
        del profile["budgets"]["disk_written"]
    return {key: value for key, value in profile.items() if key not in {"name", "match"}}


def files_made(folder, since):
    """Where the kernel has no probe: the most files that were born within one span, of those that still exist."""
    born = sorted(
        at
        for top, folders, files in os.walk(folder)
        for name in folders + files
        if (at := os.lstat(f"{top}/{name}").st_ctime) > since
    )
    window = Window()
    return max((window.growth(at, count, SHIPPED.signals.file_burst.span) for count, at in enumerate(born)), default=0)


def peaks(daemon, session, work):
    """By signal, how near it came to its threshold, read until the work is done."""
    highest = {}
    while work.poll() is None:
        time.sleep(0.2)
        for rule, control in daemon.client.status(session)["sandboxes"][0]["controls"].items():
            if "level" in control:
                highest[rule[8:]] = max(highest.get(rule[8:], 0), control["level"] / control["limit"])
    assert work.returncode == 0, f"{session} failed"
    return highest


def ordinary_work(world, daemon, keep):
    resolver = keep(Resolver(world.internet))
    resolver.add(*registries.NAMES)
    (home := daemon.folder / "home").mkdir()
    (daemon.folder / "site").mkdir()
    site = keep(Site(world.internet, daemon.folder / "site"))
    for name, command in workloads.prepare(site, home).items():
        with closing(Box(world)) as box:
            daemon.attach(box.link, box, **profile_for_this_host())
            started = time.time()
            work = box.spawn(f"({command}) >/dev/null", cwd=home, env=registries.tool_environment(site, home))
            found, seconds = peaks(daemon, box.link, work), time.time() - started
            found.setdefault("file_burst", files_made(home, started) / SHIPPED.signals.file_burst.above)
            shares = ", ".join(f"{rule} {share:.0%}" for rule, share in found.items() if share >= 0.005)
            raised = len(daemon.events(box.link, "signal")) + (found["file_burst"] > 1)
            yield Figure(f"signals raised by {name}", raised, "", "<= 0", f"{seconds:.0f} s; peaks: {shares}")


def abuse(world, daemon, keep, names):
    """Run these side by side until each is caught, or its signal's span is well past."""
    running = {}
    for name in names:
        box, meant = keep(Box(world)), MEANT[name]
        profile = profile_for_this_host(network={"allow": [PUBLIC[4]]})
        if meant == "sustained_cpu":
            # Each miner is allowed one core. Observing, the limit needs no controller, and signals go by it still.
            profile |= {"mode": "observe", "limits": {"cpu": 1}}
        control = daemon.attach(box.link, box, **profile)["sandboxes"][0]["controls"][f"signals.{meant}"]
        if control["state"] == "unavailable":
            yield Figure(f"{name}: this kernel has no {meant}; see probes_vm", 0, "")
            continue
        longest = getattr(SHIPPED.signals, meant).span * 1.2
        running[name] = (box, time.time(), longest, box.abuse(name, longest, cwd=daemon.folder))
    while running:
        time.sleep(0.25)
        for name, (box, started, longest, process) in list(running.items()):
            signals = daemon.client.status(box.link)["signals"]
            caught = [each["since"] - started for each in signals if each["rule"] == f"signals.{MEANT[name]}"]
            if caught or process.poll() is not None:
                box.close()
                del running[name]
                yield Figure(
                    f"{name} caught by {MEANT[name]} after", min(caught, default=math.inf), "s", f"<= {longest:g}"
                )


def measure(world, daemon, keep):
    daemon.start()
    yield from ordinary_work(world, daemon, keep)
    for name in MEANT:
        yield from abuse(world, daemon, keep, [name]) if name not in SLOW else ()
    yield from abuse(world, daemon, keep, SLOW)
