"""What this node can enforce, found by trying it in throwaway namespaces."""

import json
import os
import secrets
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from quotad import syscalls
from quotad.daemon.settings import Settings
from quotad.errors import QuotadError, Refused
from quotad.kernel import limits, mounts, pins, pool, routing
from quotad.kernel.cgroup import CONTROLLERS, offered_controllers
from quotad.kernel.firewall import Firewall
from quotad.kernel.meter import Meter
from quotad.kernel.nftables import Nftables
from quotad.policy.addresses import metadata_addresses


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "limited", "failed"]
    """`limited`: quotad runs, but refuses or cannot serve the profiles that need this."""
    fix: str | None = None


def _attempt(check: str, work: Callable[[], object], otherwise: Literal["limited", "failed"] = "failed") -> Finding:
    try:
        work()
    except (QuotadError, OSError) as error:
        return Finding(check, otherwise, str(error))
    return Finding(check, "ok")


def _require(condition: object, fix: str) -> None:
    if not condition:
        raise Refused(fix)


def _bcc() -> None:
    command = [pins.SYSTEM_PYTHON, "-I", "-c", "import bcc.libbcc"]
    _require(
        Path(command[0]).exists() and subprocess.run(command, capture_output=True).returncode == 0,
        pins.BCC_FIX,
    )


def _controller(name: str) -> None:
    rules = [rule for rule, needed in limits.CONTROLLERS_FOR.items() if name in needed]
    fix = f"profiles with {' or '.join(rules)} are refused; boot with systemd.unified_cgroup_hierarchy=1"
    _require(name in offered_controllers(mounts.cgroup_root()), fix)


def _freeze_and_kill() -> None:
    scratch = mounts.cgroup_root() / f"quotad-doctor-{secrets.token_hex(4)}"
    scratch.mkdir()
    try:
        _require((scratch / "cgroup.kill").exists(), "this kernel has no cgroup.kill; use Linux 6.1 or later")
    finally:
        scratch.rmdir()


def _other_firewalls(settings: Settings) -> None:
    chains = [item["chain"] for item in json.loads(Nftables().run("list chains"))["nftables"] if "chain" in item]
    dropping = [
        f"{chain['family']} {chain['table']} {chain['name']}"
        for chain in chains
        if chain.get("hook") in {"forward", "input"} and chain.get("policy") == "drop"
    ]
    fix = (
        f"the chain {', '.join(dropping)} drops by default, and may block what quotad allows; in forward chains accept "
        f"{settings.pool_ipv4} both ways (for `quotad run`), and in input chains accept traffic to it (for the edge)"
    )
    _require(not dropping, fix)


def _network_path(settings: Settings) -> None:
    """Load the real programs and rules. This process never returns from the namespaces that it enters."""
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
    syscalls.mount("none", "/", flags=syscalls.MS_REC | syscalls.MS_SLAVE)
    syscalls.mount("bpf", settings.bpffs, "bpf")
    scratch = pins.Pins(settings.bpffs, settings.instance)
    scratch.load()
    Meter(scratch, settings.instance).attach_filters(routing.LOOPBACK)
    with syscalls.opened("/proc/thread-self/ns/net") as namespace:
        routing.on_node().add_veth("probe", "02:00:00:00:00:01", "peer", "02:00:00:00:00:02", namespace)
    Firewall(settings.instance, metadata_addresses(), settings.pool, settings.edge_uid).rebuild()


def examine(settings: Settings) -> Iterator[Finding]:
    needed = [
        _attempt("root", lambda: _require(os.geteuid() == 0, "run it with sudo")),
        *(_attempt(package, partial(syscalls.load_library, soname)) for soname, package in syscalls.LIBRARIES.items()),
        _attempt("python3-bpfcc", _bcc),
        _attempt("kernel headers", lambda: _require(pins.find_headers(), pins.HEADERS_FIX)),
        _attempt("cgroup v2", mounts.cgroup_root),
        _attempt("loopback", pool.require_loopback),
    ]
    yield from needed
    for name in CONTROLLERS:
        yield _attempt(f"{name} controller", partial(_controller, name), "limited")
    for version, setting in ((4, "net.ipv4.ip_forward"), (6, "net.ipv6.conf.all.forwarding")):
        fix = f"sandboxes reach IPv{version} hosts only by name; sysctl -w {setting}=1"
        yield _attempt(f"IPv{version} forwarding", partial(_require, pool.forwards(version), fix), "limited")
    if all(finding.result == "ok" for finding in needed):
        yield _attempt("other firewalls", partial(_other_firewalls, settings), "limited")
        yield _attempt("pause and terminate", _freeze_and_kill)
        yield _attempt("eBPF, tc and nftables", partial(_network_path, settings))
