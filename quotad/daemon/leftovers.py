"""Finding what a daemon left in the kernel, and removing it."""

import asyncio
import fcntl
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from socket import if_nameindex

from quotad.daemon.sandbox import boot_id
from quotad.daemon.settings import Settings
from quotad.daemon.space import Space
from quotad.errors import Refused
from quotad.kernel import conntrack, links, meter, mounts, pool, systemd
from quotad.kernel.cgroup import Cgroup, CgroupGone, kill_and_remove
from quotad.kernel.firewall import table_name
from quotad.kernel.links import Link, addresses_of
from quotad.kernel.nftables import Nftables
from quotad.kernel.pins import Pins
from quotad.kubernetes import cni_config
from quotad.policy.addresses import Address
from quotad.runtimes import monitors
from quotad.runtimes.vmm import VmmFailure
from quotad.store import reserve
from quotad.store.database import Store
from quotad.store.sandbox_record import SandboxRecord

_VMM_SECONDS = 5


def lock_state(state_dir: Path) -> int:
    """Become the only user of a state folder, until the descriptor is closed."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(state_dir, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise Refused(f"a quotad daemon is using {state_dir}; stop it first") from None
    return descriptor


def launch_parent(root: Path, instance: str) -> Path:
    return root / f"quotad-{instance}"


def saved_edge_addresses(store: Store) -> list[Address]:
    return [ip_address(text) for text in json.loads(store.meta("edge_addresses") or "[]")]


def reopen(record: SandboxRecord) -> Cgroup | None:
    """The sandbox's cgroup, unless it is gone or another has taken its path."""
    if record.boot_id != boot_id() or not record.cgroup.exists():
        return None
    cgroup = Cgroup(record.cgroup)
    if cgroup.id != record.cgroup_id:
        cgroup.close()
        return None
    return cgroup


def surviving_links(record: SandboxRecord) -> list[Link]:
    sides = [links.host_side(index=link.ifindex) for link in record.links] if record.boot_id == boot_id() else []
    return [
        replace(link, **side)
        for link, side in zip(record.links, sides, strict=False)
        if side and (side["name"] == link.name or side["host_mac"] == link.host_mac)
    ]


def destroy(path: Path, own_links: Iterable[Link]) -> None:
    """Kill and remove a cgroup that quotad made, with its links."""
    kill_and_remove(path)
    for link in own_links:
        pool.delete_link(link.ifindex)


def clear_away(record: SandboxRecord, space: Space) -> None:
    """What is left of a sandbox that has been released."""
    space.release(record)
    if record.launched:
        destroy(record.cgroup, record.links)


def _let_go(record: SandboxRecord, root: Path) -> None:
    """Give an attached sandbox its runtime's limits back, and let it run."""
    if cgroup := reopen(record):
        knobs = list(record.ceilings.ours)
        with suppress(CgroupGone):
            record.ceilings.apply(cgroup, {})
            cgroup.write("cgroup.freeze", 0)
            if knobs and (unit := systemd.owning_unit(root, record.cgroup)):
                systemd.set_properties(unit, systemd.properties(record.ceilings, knobs))
        cgroup.close()
        if record.monitor and record.monitor.asked_to_pause:
            with suppress(VmmFailure):
                asyncio.run(monitors.ask(record.monitor, lambda vmm: vmm.set_running(True), _VMM_SECONDS))


def uninstall(settings: Settings, store: Store) -> None:
    """Release everything. The database stays, as it has the audit trail. Hold the state folder's lock."""
    root = mounts.cgroup_root()
    if settings.kubernetes:
        cni_config.remove(settings.kubernetes)
    destroy(launch_parent(root, settings.instance), ())
    for record in store.held_sandboxes():
        if record.launched:
            destroy(record.cgroup, surviving_links(record))
            conntrack.forget_flows(addresses_of(record.links))
        else:
            _let_go(record, root)
        Space().release(record)
        record.released_at = time.time()
        session = store.session(record.session)
        assert session
        session.wall_counted_to = None
        store.save_sandbox(session, record)
        store.add_event({"at": time.time(), "kind": "uninstalled", "session": session.id, "sandbox": record.id})
    for ifindex, _ in if_nameindex():
        meter.remove_filters(ifindex, settings.instance)
    Nftables().delete_table(table_name(settings.instance))
    pool.release_edge_addresses(saved_edge_addresses(store))
    Pins(settings.bpffs, settings.instance).remove()
    (settings.state_dir / reserve.FILE_NAME).unlink(missing_ok=True)
    store.set_meta("edge_addresses", b"[]")
    store.commit()
