"""Following the policy file, and keeping the last good policy when the file goes bad."""

import asyncio
import json
import time
from pathlib import Path

from quotad.daemon.audit import Audit
from quotad.daemon.enforcer import Enforcer
from quotad.errors import BadInput
from quotad.policy.loading import LoadedPolicy, load_policy, parse_policy
from quotad.store.database import Store

POLL_SECONDS = 0.25


class PolicyFile:
    """Polled through its path, so it makes no difference how it is replaced: in place, by rename or by symlink."""

    def __init__(self, path: Path, store: Store, audit: Audit) -> None:
        self.path = path.absolute()
        self.error: str | None = None
        self.observing_since: dict[str, float] = json.loads(store.meta("observing_since") or "{}")
        self._store = store
        self._audit = audit
        self._loaded = self._seen = self._signature()

    def _signature(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns

    def _accept(self, policy: LoadedPolicy) -> LoadedPolicy:
        self.error = None
        self._store.set_meta("policy", policy.content)
        self._note_observing(policy)
        self._audit.record("policy_loaded", policy_sha256=policy.sha256, path=str(self.path))
        return policy

    def _note_observing(self, policy: LoadedPolicy) -> None:
        """Kept in the store, so that a restart does not hide a profile that was left observing."""
        observing = [profile.name for profile in policy.policy.profiles if profile.observes]
        self.observing_since = {name: self.observing_since.get(name, time.time()) for name in observing}
        self._store.set_meta("observing_since", json.dumps(self.observing_since).encode())

    def _reject(self, error: BadInput, in_force: LoadedPolicy) -> LoadedPolicy:
        self.error = str(error)
        self._audit.record("policy_rejected", cause=self.error, still_in_force=in_force.sha256)
        return in_force

    def first_load(self) -> LoadedPolicy:
        try:
            return self._accept(load_policy(self.path))
        except BadInput as error:
            # Exiting would leave the last daemon's sandboxes with nobody to charge their time.
            last_good = self._store.meta("policy")
            if last_good is None or not self._store.held_sandboxes():
                raise
            return self._reject(error, parse_policy(last_good, str(self.path)))

    async def poll(self, enforcer: Enforcer) -> None:
        # The first half of a file that is still being written can be a valid and looser policy.
        previous, self._seen = self._seen, self._signature()
        if self._seen == previous != self._loaded:
            await self.reload(enforcer)

    async def reload(self, enforcer: Enforcer) -> None:
        self._loaded = self._signature()
        try:
            policy = await asyncio.to_thread(load_policy, self.path)
        except BadInput as error:
            self._reject(error, enforcer.policy)
            return
        if self._signature() == self._loaded and (policy.sha256 != enforcer.policy.sha256 or self.error):
            await enforcer.apply_policy(policy)
            self._accept(policy)
