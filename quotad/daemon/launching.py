"""The sandboxes whose cgroups are quotad's own: those of `quotad run`, and the drill's canaries."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

from quotad.core.session import Session
from quotad.daemon import leftovers
from quotad.daemon.admission import Claim
from quotad.daemon.custody import Custody
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.settings import Settings
from quotad.daemon.tasks import Worker
from quotad.errors import Refused
from quotad.kernel import links, workspaces
from quotad.kernel.cgroup import CONTROLLERS, enable_controllers
from quotad.policy.schema import Profile
from quotad.runtimes import gpus
from quotad.runtimes.discovery import Found, Target, discover


class Launcher:
    def __init__(self, enforcer: Enforcer, custody: Custody, settings: Settings) -> None:
        self.parent = leftovers.launch_parent(custody.root, settings.instance)
        self._enforcer = enforcer
        self._custody = custody
        self._network = enforcer.network
        self._pool = settings.pool
        self._builder = Worker("builder")
        """Making a link waits for the kernel's lock, and the firewall need not wait with it."""

    async def launch(self, claim: Claim, pid: int, workspace: str | None, by: str) -> Sandbox:
        """Give a waiting process a cgroup and a link, and hold it."""
        admission = self._custody.admission
        await admission.hear_of(claim)
        admission.session_for(claim, launched=True)
        found = await self._builder(self._build, pid, workspace)
        try:
            async with self._custody.turn_to_hold(found):
                return await self._custody.hold(admission.session_for(claim, launched=True), found, by, launched=True)
        except BaseException:
            await self._network.janitor(leftovers.destroy, found.cgroup, found.links)
            raise

    def _build(self, pid: int, folder: str | None) -> Found:
        workspace = workspaces.named_workspace(Path(folder), None) if folder else None
        cgroup = self.parent / secrets.token_hex(6)
        try:
            if links.shares_node_network(pid) or not links.is_empty(links.network_of(pid)):
                raise Refused(f"process {pid} must wait in an empty network namespace of its own")
            cgroup.mkdir(parents=True)
            enable_controllers(self._custody.root, cgroup, CONTROLLERS)
            (cgroup / "cgroup.procs").write_text(str(pid))
            return Found(cgroup, (self._pool.connect(pid),), "process", workspace, gpus.count_under(Path("/")))
        except BaseException as error:
            leftovers.destroy(cgroup, ())
            if isinstance(error, FileNotFoundError | ProcessLookupError):
                raise Refused(f"process {pid} has exited, or the daemon cannot see it") from None
            if isinstance(error, OSError):
                raise Refused(f"the sandbox could not be made: {error.strerror}; see `quotad doctor`") from None
            raise

    async def attach_canary(self, profile: Profile, target: Target) -> Sandbox:
        """Hold a drill's sandbox under a profile of its own. It is removed when it ends."""
        found = await self._network.worker(discover, target, self._custody.root)
        if found.cgroup.parent != self.parent:
            raise Refused(f"a canary must be in a cgroup under {self.parent}")
        session = Session(
            id=found.cgroup.name, profile=profile, policy_sha256="", opened_at=time.time(), is_canary=True
        )
        async with self._custody.turn_to_hold(found):
            return await self._custody.hold(Held(session), found, "the drill", launched=True)

    async def remove_orphans(self, pattern: str) -> None:
        """Cgroups that were made for a launch or a drill that never got as far as being held."""
        for orphan in self.parent.glob(pattern):
            if orphan not in self._enforcer.index.by_cgroup:
                with suppress(OSError):
                    await self._network.janitor(leftovers.destroy, orphan, ())
