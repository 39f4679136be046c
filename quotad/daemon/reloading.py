"""Following the policy file, and keeping the last good policy when the file goes bad."""

import asyncio
import json
import time
from pathlib import Path

from quotad.daemon.audit import Audit
from quotad.daemon.enforcer import Enforcer
from quotad.errors import BadInput
from quotad.kernel.leases import BeingWritten, without_writers
from quotad.policy.document import read_bounded
from quotad.policy.loading import LoadedPolicy, parse_policy
from quotad.store.database import Store

POLL_SECONDS = 0.25
_WRITER_WAITED_FOR = 10


class PolicyFile:
    """Polled through its path, so it makes no difference how it is replaced: in place, by rename or by symlink."""

    def __init__(self, path: Path, store: Store, audit: Audit) -> None:
        self.path = path.absolute()
        self.error: str | None = None
        self.observing_since: dict[str, float] = json.loads(store.meta("observing_since") or "{}")
        self._store = store
        self._audit = audit
        self._loaded: tuple[int, ...] | None = self._signature()
        self._seen = self._loaded
        self._open_since: float | None = None
        """Since when a writer has been seen to have the file open."""

    def _signature(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns

    def _load(self) -> LoadedPolicy:
        """The first half of a file that is still being written can be a valid and looser policy."""
        try:
            with without_writers(self.path):
                content = read_bounded(self.path)
        except BeingWritten:
            # Closing a file changes nothing that a poll would see.
            self._loaded, self._open_since = None, self._open_since or time.monotonic()
            raise BadInput(f"{self.path}: a program still has it open for writing; close it there") from None
        self._open_since = None
        return parse_policy(content, str(self.path))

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
            return self._accept(self._load())
        except BadInput as error:
            # Exiting would leave the last daemon's sandboxes with nobody to charge their time.
            last_good = self._store.meta("policy")
            if last_good is None or not self._store.held_sandboxes():
                raise
            return self._reject(error, parse_policy(last_good, str(self.path)))

    async def poll(self, enforcer: Enforcer) -> None:
        # A script may write it in several goes.
        previous, self._seen = self._seen, self._signature()
        if self._seen == previous != self._loaded:
            await self.reload(enforcer)

    def _has_waited_too_long(self, error: BadInput) -> bool:
        """For a writer to finish, and has not said so yet."""
        return time.monotonic() - (self._open_since or 0) > _WRITER_WAITED_FOR and str(error) != self.error

    async def reload(self, enforcer: Enforcer) -> None:
        self._loaded = self._signature()
        try:
            policy = await asyncio.to_thread(self._load)
        except BadInput as error:
            if self._loaded is not None or self._has_waited_too_long(error):
                self._reject(error, enforcer.policy)
            return
        if self._signature() == self._loaded and (policy.sha256 != enforcer.policy.sha256 or self.error):
            await enforcer.apply_policy(policy)
            self._accept(policy)
