"""Taking hold of sandboxes, and letting go of them."""

import asyncio
import dataclasses
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from quotad.core.breaker import Input, Position
from quotad.daemon import leftovers
from quotad.daemon.admission import Admission, Claim
from quotad.daemon.denials import Denials
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.daemon.sandbox import Sandbox, boot_id
from quotad.daemon.settings import Settings
from quotad.daemon.status import read_controls
from quotad.daemon.tasks import spawn
from quotad.errors import Refused, Unenforceable
from quotad.kernel import meter, mounts
from quotad.kernel.cgroup import Cgroup, CgroupGone, cgroup_of
from quotad.kernel.links import addresses_of
from quotad.runtimes.discovery import Found, Target, discover
from quotad.runtimes.monitors import find_monitor, is_replaced
from quotad.store.sandbox_record import SandboxRecord


class Custody:
    def __init__(self, enforcer: Enforcer, settings: Settings, denials: Denials) -> None:
        self.root = mounts.cgroup_root()
        self.admission = Admission(enforcer, settings.max_sandboxes)
        self.denials = denials
        self.on_hold: Callable[[Sandbox], None] = lambda sandbox: None
        self.on_release: Callable[[Sandbox], None] = lambda sandbox: None
        self._enforcer = enforcer
        self._network = enforcer.network
        self._index = enforcer.index
        self._instance = settings.instance
        self._own_cgroup = cgroup_of(os.getpid(), self.root)
        self._releases: dict[str, asyncio.Task[None]] = {}

    async def attach(self, claim: Claim, target: Target, by: str) -> Sandbox:
        found = await self._network.worker(discover, target, self.root)
        # One that is held and frozen could not answer.
        same = self._index.by_cgroup.get(found.cgroup)
        known = same.record.monitor if same and same.cgroup.exists and not same.releasing else None
        if target.vmm and target.vmm_socket and (known is None or is_replaced(known)):
            monitor = await find_monitor(target.vmm, target.vmm_socket, found.cgroup, self.root)
            found = dataclasses.replace(found, monitor=monitor)
        return await self.take(claim, found, by)

    async def take(self, claim: Claim, found: Found, by: str) -> Sandbox:
        await self.admission.hear_of(claim)
        async with self.turn_to_hold(found):
            if sandbox := self._index.by_cgroup.get(found.cgroup):
                return await self._attach_again(sandbox, claim, found)
            return await self.hold(self.admission.session_for(claim, launched=False), found, by, launched=False)

    @asynccontextmanager
    async def turn_to_hold(self, found: Found) -> AsyncIterator[None]:
        """Paths, link indexes and addresses are reused, sometimes before quotad has heard that they are free."""
        for holder in filter(None, {self._index.by_cgroup.get(found.cgroup), *self._index.holders_of(found.links)}):
            superseded = holder.state == "exited" and holder.record.cgroup != found.cgroup
            if superseded or holder.releasing or not holder.cgroup.exists:
                await self.release(holder)
        async with self._enforcer.changing:
            await self._network.stale_flows.clear(addresses_of(found.links))
            yield

    def _check_stands_alone(self, found: Found) -> None:
        cgroup = found.cgroup
        if self._own_cgroup.is_relative_to(cgroup):
            raise Refused(f"quotad itself runs in {cgroup}; start the sandbox in a cgroup of its own")
        for other in filter(None, (self._index.holder_of(cgroup), *self._index.group("below", cgroup))):
            raise Refused(f"{cgroup} overlaps sandbox {other.id} of session {other.record.session}, which is held")
        self._index.check_are_free(found.links)

    async def hold(self, held: Held, found: Found, by: str, launched: bool) -> Sandbox:
        """Call in `turn_to_hold`."""
        self._check_stands_alone(found)
        try:
            cgroup = Cgroup(found.cgroup)
        except FileNotFoundError:
            raise Refused("the sandbox ended while it was being attached") from None
        record = SandboxRecord(
            id=found.cgroup.name if launched else secrets.token_hex(6),
            session=held.session.id,
            boot_id=boot_id(),
            cgroup=found.cgroup,
            cgroup_id=cgroup.id,
            runtime=found.runtime,
            launched=launched,
            links=self._network.tagged(found.links),
            namespaces=found.namespaces,
            monitor=found.monitor,
            pod=found.pod,
            workspace=found.workspace,
            gpus=found.gpus,
            attached_at=time.time(),
        )
        sandbox = Sandbox(held, record, cgroup, self.root)
        try:
            await self._put_in_force(held, sandbox)
        except BaseException as error:
            await self._undo(sandbox)
            if isinstance(error, CgroupGone | OSError):
                cause = error if isinstance(error, OSError) else "it ended meanwhile"
                raise Refused(f"the sandbox could not be held: {cause}") from None
            raise
        addresses = [str(address) for address in sandbox.addresses]
        self._enforcer.audit.record(
            "attached",
            held.session,
            sandbox=sandbox.id,
            profile=held.session.profile.name,
            addresses=addresses,
            by=by,
        )
        self.on_hold(sandbox)
        return sandbox

    async def _put_in_force(self, held: Held, sandbox: Sandbox) -> None:
        session, profile = held.session, held.session.effective
        if not sandbox.cgroup.has("cgroup.kill"):
            raise Unenforceable("breaker.action", "this kernel has no cgroup.kill; use Linux 6.1 or later")
        sandbox.prepare(profile)
        await self._network.look_for_bypass(sandbox)
        await self._enforcer.hold_space(held, sandbox)
        sandbox.check_can_be_held(profile)
        # Things may have changed while the workers looked.
        session.check_admits_sandboxes()
        self._enforcer.keep(held)
        # From here on a trip reaches this sandbox, and a restarted daemon finds it.
        self.register(sandbox)
        sandbox.apply_limits(profile, "none")
        self._enforcer.evaluate(held)
        self._enforcer.store.commit_or_refuse()
        assert held.account
        held.account.follow(session.position)
        await self._network.hold([held], only=sandbox, bare=sandbox.record.links)
        await held.tell_systemd(self._network.janitor)
        await read_controls(held, sandbox, self._network)

    def register(self, sandbox: Sandbox) -> None:
        held = sandbox.held
        assert held.account
        sandbox.count_activity(self._network.meter.activities, held.account.index)
        held.sandboxes[sandbox.id] = sandbox
        self._index.add(sandbox)
        self._enforcer.store.save_sandbox(held.session, sandbox.record)

    def _unregister(self, sandbox: Sandbox) -> None:
        held = sandbox.held
        del held.sandboxes[sandbox.id]
        self._index.remove(sandbox)
        assert sandbox.activity
        self._network.meter.activities.close(sandbox.activity)
        sandbox.record.released_at = time.time()
        self._enforcer.store.save_sandbox(held.session, sandbox.record)
        self._enforcer.end_signals_of(held, sandbox)
        self._enforcer.forget_if_idle(held)

    async def _undo(self, sandbox: Sandbox) -> None:
        """Leave a refused sandbox as it was found."""
        await self._network.janitor(self._enforcer.space.release, sandbox.record)
        if sandbox.id in self._index.by_id:
            await self._network.release(sandbox)
            with suppress(CgroupGone, OSError):
                sandbox.record.ceilings.apply(sandbox.cgroup, {})
            self._unregister(sandbox)
            for link in sandbox.record.links:
                await self._network.janitor(meter.remove_filters, link.ifindex, self._instance)
        self._enforcer.forget_if_idle(sandbox.held)
        sandbox.cgroup.close()

    async def _attach_again(self, sandbox: Sandbox, claim: Claim, found: Found) -> Sandbox:
        """Nothing changes, except that links and a VMM which the sandbox has gained are held too."""
        held, record = sandbox.held, sandbox.record
        if claim.session not in (None, record.session):
            raise Refused(f"that sandbox is already held, in session {record.session}")
        if found.monitor:
            with self._index.changing(sandbox):
                record.monitor = found.monitor
            self._enforcer.store.save_session(held.session)
            self._enforcer.pause_if_unenforceable(held)
        if added := [link for link in found.links if link.ifindex not in {each.ifindex for each in record.links}]:
            self._network.set_links(sandbox, [*await self._network.worker(leftovers.surviving_links, record), *added])
            with self._index.changing(sandbox):
                record.namespaces = found.namespaces or record.namespaces
            self._enforcer.audit.record("links_added", held.session, links=[link.name for link in added])
            # The old links have their filters, and may be going away with their namespace.
            await self._network.hold([held], only=sandbox, bare=added)
            await self._network.look_for_bypass(sandbox)
            self.on_hold(sandbox)
        return sandbox

    def release_if_over(self, sandbox: Sandbox) -> None:
        """An attached cgroup that is merely empty stays held: its runtime may start a process in it again."""
        disposable = sandbox.record.launched or sandbox.held.session.posture.state == "closed"
        if not sandbox.cgroup.exists or (disposable and sandbox.state == "exited"):
            self.release(sandbox)

    def release(self, sandbox: Sandbox) -> asyncio.Task[None]:
        if sandbox.releasing is None:
            sandbox.releasing = self._releases[sandbox.id] = spawn(self._release(sandbox))
            sandbox.releasing.add_done_callback(lambda _: self._releases.pop(sandbox.id))
        return sandbox.releasing

    async def released(self, sandbox_id: str) -> None:
        """Wait for a release that is under way."""
        if release := self._releases.get(sandbox_id):
            await release

    async def _release(self, sandbox: Sandbox) -> None:
        held, record = sandbox.held, sandbox.record
        # A trip's last steps and its evidence still need the sandbox.
        await asyncio.wait([spawn(self.denials.collect()), *filter(None, [held.containing])])
        async with self._enforcer.changing:
            self._enforcer.evaluate(held)
            self.on_release(sandbox)
            await self._network.release(sandbox)
            self._network.stale_flows.add(sandbox.addresses)
            self._unregister(sandbox)
            sandbox.cgroup.close()
            self._enforcer.audit.record("exited", held.session, sandbox=sandbox.id)
            self.close_if_over(held)
        await self._network.janitor(leftovers.clear_away, record, self._enforcer.space)

    def close_if_over(self, held: Held) -> None:
        session = held.session
        idle = session.closes_when_idle and not held.sandboxes and session.position is Position.RUNNING
        if idle or (session.is_canary and session.position is not Position.CLOSED):
            self._enforcer.move(held, Input.CLOSE, reason="its only sandbox ended")
