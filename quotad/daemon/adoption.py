"""Taking back what the last daemon held, and finishing whatever it was doing."""

import os
import time
from pathlib import Path

from quotad.core import breaker
from quotad.core.breaker import Position
from quotad.core.budgets import Breach
from quotad.daemon import leftovers
from quotad.daemon.custody import Custody
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.daemon.sandbox import Sandbox
from quotad.kernel import pool
from quotad.kernel.links import Link, addresses_of
from quotad.kernel.ruleset import EdgeEndpoint
from quotad.store.sandbox_record import SandboxRecord

_UNRECORDED = "the last daemon stopped this session, and died before it could record why"


async def adopt(enforcer: Enforcer, custody: Custody, edge: list[EdgeEndpoint]) -> None:
    records = enforcer.store.held_sandboxes()
    links = await enforcer.network.worker(lambda: [leftovers.surviving_links(record) for record in records])
    for record, surviving in zip(records, links, strict=True):
        session = enforcer.store.session(record.session)
        assert session
        held = enforcer.held.get(session.id) or Held(session)
        enforcer.keep(held)
        await _adopt_sandbox(enforcer, custody, held, record, surviving)
    last_seen, boots = enforcer.store.last_seen(), {record.session: record.boot_id for record in records}
    for held in list(enforcer.held.values()):
        if (counted_to := held.session.wall_counted_to) is not None:
            # A sandbox that ended meanwhile is known to have run only for as long as the last daemon saw it.
            held.count_time(max(counted_to, last_seen.get(boots[held.session.id], 0)))
        _finish_last_change(enforcer, held)
        enforcer.match_policy(held)
        enforcer.evaluate(held)
        assert held.account
        held.account.follow(held.session.position)
        if not held.sandboxes:
            enforcer.forget_if_idle(held)
            custody.close_if_over(held)
    enforcer.network.meter.activities.sweep({sandbox.record.cgroup_id for sandbox in enforcer.index.all()})
    await enforcer.network.adopt(enforcer.held.values(), edge)
    async with enforcer.changing:
        await enforcer.reconfigure(enforcer.held.values())
    for sandbox in enforcer.index.all():
        custody.on_hold(sandbox)


def hold_the_forgotten(enforcer: Enforcer, custody: Custody, cause: str) -> None:
    """The store is lost, but the kernel knows which cgroups were held. Adoption then closes their links."""
    held = enforcer.network.meter.activities.cgroup_ids()
    for name, _, _ in os.walk(custody.root):
        try:
            if Path(name).stat().st_ino in held:
                Path(name, "cgroup.freeze").write_text("1")
                enforcer.audit.record("forgotten", cgroup=name)
        except FileNotFoundError:
            continue
        except OSError as error:
            cause += f"\n{name} could NOT be frozen: {error.strerror}"
    custody.admission.refusal = cause
    enforcer.audit.record("store_corrupt", cause=cause)


def _finish_last_change(enforcer: Enforcer, held: Held) -> None:
    """The kernel is told of a change before the store is, so it may know of one that the store does not."""
    session, in_kernel = held.session, held.account and held.account.position
    monitors = [sandbox.record.monitor for sandbox in held.sandboxes.values()]
    if session.position is Position.RUNNING and in_kernel and in_kernel is not Position.RUNNING:
        held.measure()
        breach = next(iter(session.breaches()), Breach("unrecorded", cause=_UNRECORDED))
        enforcer.move(held, breaker.input_towards(in_kernel), breach, reason=_UNRECORDED)
    elif session.posture.cut or any(monitor and monitor.asked_to_pause for monitor in monitors):
        enforcer.tripping.reimpose(held)


async def _adopt_sandbox(
    enforcer: Enforcer, custody: Custody, held: Held, record: SandboxRecord, surviving: list[Link]
) -> None:
    network, cgroup = enforcer.network, leftovers.reopen(record)
    if cgroup is None:
        record.released_at = time.time()
        enforcer.store.save_sandbox(held.session, record)
        enforcer.audit.record("exited", held.session, sandbox=record.id, cause="while the daemon was away")
        network.stale_flows.add(addresses_of(record.links))
        await network.janitor(enforcer.space.release, record)
        for link in surviving if record.launched else ():
            await network.janitor(pool.delete_link, link.ifindex)
        return
    record.links = tuple(surviving)
    custody.register(Sandbox(held, record, cgroup, custody.root))
