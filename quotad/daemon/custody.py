"""Taking hold of sandboxes, and letting go of them."""

import asyncio
import dataclasses
import os
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from quotad.core.breaker import Input, Position
from quotad.core.credentials import Credential
from quotad.core.session import Session
from quotad.daemon import leftovers
from quotad.daemon.denials import Denials
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.daemon.sandbox import Sandbox, boot_id
from quotad.daemon.settings import Settings
from quotad.daemon.status import read_controls
from quotad.daemon.tasks import Shared, spawn
from quotad.errors import Refused, Unenforceable
from quotad.kernel import conntrack, links, meter, mounts, workspaces
from quotad.kernel.cgroup import CONTROLLERS, Cgroup, CgroupGone, cgroup_of, enable_controllers
from quotad.kernel.links import addresses_of
from quotad.policy.addresses import Address
from quotad.policy.base import Identifier
from quotad.policy.schema import Labels, Profile
from quotad.runtimes import gpus
from quotad.runtimes.discovery import Found, Target, discover
from quotad.runtimes.monitors import find_monitor, is_replaced
from quotad.store.sandbox_record import SandboxRecord


class Claim(BaseModel, extra="forbid"):
    """Which session a sandbox belongs to. With no id it gets its own, which closes when the sandbox ends."""

    session: Identifier | None = None
    labels: Labels = {}
    profile: Identifier | None = None


class Custody:
    def __init__(self, enforcer: Enforcer, settings: Settings, denials: Denials) -> None:
        self.root = mounts.cgroup_root()
        self.sandboxes: dict[str, Sandbox] = {}
        self.by_cgroup: dict[Path, Sandbox] = {}
        self.with_monitors: dict[str, Sandbox] = {}
        self.denials = denials
        self.on_hold: Callable[[Sandbox], None] = lambda sandbox: None
        self.on_release: Callable[[Sandbox], None] = lambda sandbox: None
        self.before_sandbox: Callable[[str], Awaitable[None]] | None = None
        """Hears what other nodes know of a session."""
        self.refusal: str | None = None
        """Why no sandbox is taken."""
        self._below: Counter[Path] = Counter()
        """How many held cgroups each cgroup has under it."""
        self._enforcer = enforcer
        self._network = enforcer.network
        self._settings = settings
        self._boot_id = boot_id()
        self._own_cgroup = cgroup_of(os.getpid(), self.root)
        self.launch_parent = leftovers.launch_parent(self.root, settings.instance)
        self._releases: dict[str, asyncio.Task[None]] = {}
        self._flushing: dict[Address, Awaitable[None]] = {}
        self._to_flush: list[Address] = []
        self._flush_together = Shared(self._flush)

    async def hear_of(self, claim: Claim) -> None:
        if claim.session and self.before_sandbox:
            await self.before_sandbox(claim.session)

    def holder_of(self, cgroup: Path) -> Sandbox | None:
        return next(filter(None, map(self.by_cgroup.get, (cgroup, *cgroup.parents))), None)

    def session_of(self, sandbox: Sandbox) -> Held:
        return self._enforcer.held[sandbox.record.session]

    async def attach(self, claim: Claim, target: Target, by: str) -> Sandbox:
        found = await self._network.worker(discover, target, self.root)
        # One that is held and frozen could not answer.
        same = self.by_cgroup.get(found.cgroup)
        known = same.record.monitor if same and same.cgroup.exists and not same.releasing else None
        if target.vmm and target.vmm_socket and (known is None or is_replaced(known)):
            monitor = await find_monitor(target.vmm, target.vmm_socket, found.cgroup, self.root)
            found = dataclasses.replace(found, monitor=monitor)
        return await self.take(claim, found, by)

    async def take(self, claim: Claim, found: Found, by: str) -> Sandbox:
        await self.hear_of(claim)
        await self._wait_for_previous_holders(found)
        async with self._enforcer.changing:
            if sandbox := self.by_cgroup.get(found.cgroup):
                return await self._attach_again(sandbox, claim, found)
            self._check_stands_alone(found.cgroup)
            return await self._hold(self._session_for(claim, launched=False), found, by, launched=False)

    async def attach_canary(self, profile: Profile, target: Target) -> Sandbox:
        """Hold a drill's sandbox under a profile of its own. It is removed when it ends."""
        found = await self._network.worker(discover, target, self.root)
        if found.cgroup.parent != self.launch_parent:
            raise Refused(f"a canary must be in a cgroup under {self.launch_parent}")
        await self._wait_for_previous_holders(found)
        async with self._enforcer.changing:
            self._check_stands_alone(found.cgroup)
            session = Session(id=found.cgroup.name, profile=profile, policy_sha256="", opened_at=time.time())
            session.is_canary = True
            return await self._hold(Held(session), found, "the drill", launched=True)

    async def launch(self, claim: Claim, pid: int, workspace: str | None, by: str) -> Sandbox:
        """Give a waiting process a cgroup and a link, and hold it."""
        await self.hear_of(claim)
        self._session_for(claim, launched=True)
        found = await self._network.worker(self._build, pid, workspace)
        try:
            await self._wait_for_previous_holders(found)
            async with self._enforcer.changing:
                return await self._hold(self._session_for(claim, launched=True), found, by, launched=True)
        except BaseException:
            await self._network.janitor(leftovers.destroy, found.cgroup, found.links)
            raise

    def _build(self, pid: int, folder: str | None) -> Found:
        workspace = workspaces.named_workspace(Path(folder), None) if folder else None
        try:
            if links.shares_node_network(pid) or links.links_of(links.network_of(pid)):
                raise Refused(f"process {pid} must wait in an empty network namespace of its own")
        except FileNotFoundError:
            raise Refused(f"process {pid} has exited, or the daemon cannot see it") from None
        cgroup = self.launch_parent / secrets.token_hex(6)
        cgroup.mkdir(parents=True)
        try:
            enable_controllers(self.root, cgroup, CONTROLLERS)
            (cgroup / "cgroup.procs").write_text(str(pid))
            return Found(cgroup, (self._settings.pool.connect(pid),), "process", workspace, gpus.count_under(Path("/")))
        except BaseException:
            leftovers.destroy(cgroup, ())
            raise

    async def _wait_for_previous_holders(self, found: Found) -> None:
        """Paths, link indexes and addresses are reused, sometimes before quotad has heard that they are free."""
        addresses = addresses_of(found.links)
        holders = [self.by_cgroup.get(found.cgroup), *map(self._network.by_address.get, addresses)]
        holders += [self._network.by_ifindex.get(link.ifindex) for link in found.links]
        for holder in set(filter(None, holders)):
            superseded = holder.state == "exited" and holder.record.cgroup != found.cgroup
            if superseded or holder.releasing or not holder.cgroup.exists:
                await self.release(holder)
        for flush in filter(None, map(self._flushing.get, addresses)):
            await flush

    def _check_stands_alone(self, cgroup: Path) -> None:
        if self._own_cgroup.is_relative_to(cgroup):
            raise Refused(f"quotad itself runs in {cgroup}; start the sandbox in a cgroup of its own")
        inner = (sandbox for path, sandbox in self.by_cgroup.items() if path.is_relative_to(cgroup))
        if other := next(inner) if cgroup in self._below else self.holder_of(cgroup):
            raise Refused(f"{cgroup} overlaps sandbox {other.id} of session {other.record.session}, which is held")

    def find_or_open(self, claim: Claim) -> Held:
        """A new session is stored only once something is recorded about it."""
        loaded = self._enforcer.policy
        held = self._enforcer.find(claim.session) if claim.session else None
        if held is None:
            session = Session(
                id=claim.session or f"run-{secrets.token_hex(5)}",
                labels=claim.labels,
                chosen_profile=claim.profile,
                profile=loaded.policy.select(claim.labels, claim.profile),
                policy_sha256=loaded.sha256,
                opened_at=time.time(),
                closes_when_idle=claim.session is None,
            )
            held = Held(session)
        return held

    def _session_for(self, claim: Claim, launched: bool) -> Held:
        if self.refusal:
            raise Refused(self.refusal)
        if len(self.sandboxes) >= self._settings.max_sandboxes:
            raise Refused(f"this node holds {len(self.sandboxes)} sandboxes already; raise QUOTAD_MAX_SANDBOXES")
        held, loaded = self.find_or_open(claim), self._enforcer.policy
        session = held.session
        if session.trip and session.posture.state == "tripped":
            session.trip.repeats += 1
            self._enforcer.store.save_session(session)
            self._enforcer.audit.reporter.follow(session)
        session.check_admits_sandboxes()
        profile = loaded.policy.select(session.labels | claim.labels, claim.profile or session.chosen_profile)
        if profile.name != session.profile.name:
            raise Refused(
                f"session {session.id} has the profile {session.profile.name}, and this sandbox asks for "
                f"{profile.name}; use the same labels, or another session"
            )
        self._network.check_can_serve(session.effective, launched)
        return held

    async def _hold(self, held: Held, found: Found, by: str, launched: bool) -> Sandbox:
        try:
            cgroup = Cgroup(found.cgroup)
        except FileNotFoundError:
            raise Refused("the sandbox ended while it was being attached") from None
        record = SandboxRecord(
            id=found.cgroup.name if launched else secrets.token_hex(6),
            session=held.session.id,
            boot_id=self._boot_id,
            cgroup=found.cgroup,
            cgroup_id=cgroup.id,
            runtime=found.runtime,
            launched=launched,
            links=(),
            namespaces=found.namespaces,
            monitor=found.monitor,
            pod=found.pod,
            workspace=found.workspace,
            gpus=found.gpus,
            attached_at=time.time(),
        )
        sandbox = Sandbox(record, cgroup, self.root)
        try:
            await self._put_in_force(held, sandbox, found)
        except BaseException as error:
            await self._undo(held, sandbox)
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

    async def _put_in_force(self, held: Held, sandbox: Sandbox, found: Found) -> None:
        session, profile = held.session, held.session.effective
        if not sandbox.cgroup.has("cgroup.kill"):
            raise Unenforceable("breaker.action", "this kernel has no cgroup.kill; use Linux 6.1 or later")
        sandbox.prepare(profile)
        self._network.set_links(sandbox, found.links)
        await self._network.look_for_bypass(sandbox)
        await self._enforcer.hold_space(held, sandbox)
        sandbox.check_can_be_held(profile)
        # Things may have changed while the workers looked.
        session.check_admits_sandboxes()
        self._enforcer.keep(held)
        # From here on a trip reaches this sandbox, and a restarted daemon finds it.
        self.register(held, sandbox)
        sandbox.apply_limits(profile, "none")
        self._enforcer.evaluate(held)
        self._enforcer.store.commit_or_refuse()
        assert held.account
        held.account.follow(session.position)
        await self._network.hold([held], only=sandbox)
        await held.tell_systemd(self._network.janitor)
        await read_controls(held, sandbox, self._network)

    def register(self, held: Held, sandbox: Sandbox) -> None:
        assert held.account
        sandbox.count_activity(self._network.meter.activities, held.account.index)
        self._network.sandboxes[sandbox.id] = held
        self.with_monitors |= {sandbox.id: sandbox} if sandbox.record.monitor else {}
        self._below.update(sandbox.record.cgroup.parents)
        held.sandboxes[sandbox.id] = self.sandboxes[sandbox.id] = self.by_cgroup[sandbox.record.cgroup] = sandbox
        self._enforcer.store.save_sandbox(held.session, sandbox.record)

    def _unregister(self, held: Held, sandbox: Sandbox) -> None:
        del held.sandboxes[sandbox.id], self.sandboxes[sandbox.id], self.by_cgroup[sandbox.record.cgroup]
        del self._network.sandboxes[sandbox.id]
        self.with_monitors.pop(sandbox.id, None)
        self._below -= Counter(sandbox.record.cgroup.parents)
        assert sandbox.activity
        self._network.meter.activities.close(sandbox.activity)
        sandbox.record.released_at = time.time()
        self._enforcer.store.save_sandbox(held.session, sandbox.record)
        self._enforcer.end_signals_of(held, sandbox)
        self._enforcer.forget_if_idle(held)

    async def _undo(self, held: Held, sandbox: Sandbox) -> None:
        """Leave a refused sandbox as it was found."""
        found_links = sandbox.record.links
        await self._network.release(sandbox)
        await self._network.janitor(self._enforcer.space.release, sandbox.record)
        if sandbox.id in self.sandboxes:
            with suppress(CgroupGone, OSError):
                sandbox.record.ceilings.apply(sandbox.cgroup, {})
            self._unregister(held, sandbox)
            for link in found_links:
                await self._network.janitor(meter.remove_filters, link.ifindex, self._settings.instance)
        sandbox.cgroup.close()

    async def _attach_again(self, sandbox: Sandbox, claim: Claim, found: Found) -> Sandbox:
        """Nothing changes, except that links and a VMM which the sandbox has gained are held too."""
        if claim.session not in (None, sandbox.record.session):
            raise Refused(f"that sandbox is already held, in session {sandbox.record.session}")
        if found.monitor:
            sandbox.record.monitor, self.with_monitors[sandbox.id] = found.monitor, sandbox
            self._enforcer.store.save_session(self.session_of(sandbox).session)
            self._enforcer.pause_if_unenforceable(self.session_of(sandbox))
        known = sandbox.record.links
        if added := [link for link in found.links if link.ifindex not in {each.ifindex for each in known}]:
            held = self.session_of(sandbox)
            sandbox.record.namespaces = found.namespaces or sandbox.record.namespaces
            self._network.set_links(
                sandbox, [*await self._network.worker(leftovers.surviving_links, sandbox.record), *added]
            )
            self._enforcer.audit.record("links_added", held.session, links=[link.name for link in added])
            await self._network.hold([held], only=sandbox)
            await self._network.look_for_bypass(sandbox)
            self.on_hold(sandbox)
        return sandbox

    async def transfer(self, sandbox: Sandbox, claim: Claim, by: str) -> None:
        """Move a pod from its warm pool's session to its claimant's. It is held throughout."""
        enforcer = self._enforcer
        await self.hear_of(claim)
        async with enforcer.changing:
            if sandbox.releasing or not sandbox.cgroup.exists:
                return
            old, new = self.session_of(sandbox), self._session_for(claim, launched=False)
            enforcer.evaluate(old)
            old.session.check_admits_sandboxes()
            sandbox.prepare(new.session.effective)
            sandbox.check_can_be_held(new.session.effective)
            enforcer.keep(new)
            enforcer.end_signals_of(old, sandbox)
            del old.sandboxes[sandbox.id]
            old.measure()
            assert sandbox.record.pod and new.account
            sandbox.record.pod.is_warm = False
            sandbox.windows.clear()
            self.register(new, sandbox)
            enforcer.evaluate(new)
            new.account.follow(new.session.position)
            for session in (old.session, new.session):
                enforcer.audit.record("claimed", session, sandbox=sandbox.id, pool=old.session.id, by=by)
            await enforcer.reconfigure([new])
            enforcer.forget_if_idle(old)

    async def register_credential(self, claim: Claim, credential: Credential, by: str) -> Credential:
        revoker = self._enforcer.tripping.revoker
        try:
            await self.hear_of(claim)
            # Under the lock, or an attach that is opening the same session would make a twin of it.
            async with self._enforcer.changing:
                session = self.find_or_open(claim).session
                self._enforcer.store.save_session(session)
        except Refused:
            revoker.discard(credential)
            raise
        credential = revoker.register(session, credential, by)
        # A credential outlives a power cut, so its record must.
        await asyncio.to_thread(self._enforcer.store.checkpoint)
        return credential

    def release_if_over(self, sandbox: Sandbox) -> None:
        """An attached cgroup that is merely empty stays held: its runtime may start a process in it again."""
        disposable = sandbox.record.launched or self.session_of(sandbox).session.posture.state == "closed"
        if not sandbox.cgroup.exists or (disposable and sandbox.state == "exited"):
            self.release(sandbox)

    def release(self, sandbox: Sandbox) -> "asyncio.Task[None]":
        if sandbox.releasing is None:
            sandbox.releasing = self._releases[sandbox.id] = spawn(self._release(sandbox))
            sandbox.releasing.add_done_callback(lambda _: self._releases.pop(sandbox.id))
        return sandbox.releasing

    async def released(self, sandbox_id: str) -> None:
        """Wait for a release that is under way."""
        if release := self._releases.get(sandbox_id):
            await release

    async def _release(self, sandbox: Sandbox) -> None:
        held, record = self.session_of(sandbox), sandbox.record
        session, last_links, addresses = held.session, record.links, sandbox.addresses
        # A trip's last steps and its evidence still need the sandbox.
        await asyncio.wait([spawn(self.denials.collect()), *filter(None, [held.containing])])
        async with self._enforcer.changing:
            self._enforcer.evaluate(held)
            self.on_release(sandbox)
            flush = self.flush_flows(addresses)
            await self._network.release(sandbox)
            record.links = last_links
            self._unregister(held, sandbox)
            sandbox.cgroup.close()
            self._enforcer.audit.record("exited", session, sandbox=sandbox.id)
            self.close_if_over(held)
        await self._network.janitor(self._enforcer.space.release, record)
        if record.launched:
            await self._network.janitor(leftovers.destroy, record.cgroup, last_links)
        await flush

    def close_if_over(self, held: Held) -> None:
        session = held.session
        idle = session.closes_when_idle and not held.sandboxes and session.position is Position.RUNNING
        if idle or (session.is_canary and session.position is not Position.CLOSED):
            self._enforcer.move(held, Input.CLOSE, reason="its only sandbox ended")

    async def _flush(self) -> None:
        addresses, self._to_flush = self._to_flush, []
        await self._network.janitor(conntrack.forget_flows, addresses)

    def flush_flows(self, addresses: list[Address]) -> Awaitable[None]:
        self._to_flush += addresses
        flush = spawn(self._flush_together())
        self._flushing |= dict.fromkeys(addresses, flush)
        flush.add_done_callback(lambda _: [self._flushing.pop(each, None) for each in addresses])
        return flush
