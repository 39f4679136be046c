"""The outbox of revocations. A credential's own state says what is left to do, so a restart just goes on."""

import asyncio
import secrets
import time
from collections import defaultdict
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, SecretStr, StringConstraints

from quotad.core.credentials import Credential
from quotad.core.session import Session
from quotad.credentials.issuer import Issuer, Outcome
from quotad.daemon.audit import Audit
from quotad.daemon.settings import Settings
from quotad.daemon.tasks import Worker, spawn
from quotad.errors import BadInput, NotFound, Refused
from quotad.outbound.retrying import RETRY_REJECTED_AFTER, Lane, Rejected, Unavailable, Undelivered
from quotad.policy.base import AnyCase, Identifier
from quotad.store.database import Store
from quotad.store.tokens import Tokens

MOST_PER_SESSION = 100
_LONGEST_VALUE = 16 << 10


class Registration(BaseModel, extra="forbid", hide_input_in_errors=True):
    issuer: Annotated[str, AnyCase, StringConstraints(max_length=253)]
    type: Annotated[str, AnyCase] | None = None
    name: Identifier | None = None
    value: SecretStr


class Revoker:
    def __init__(self, settings: Settings, store: Store, audit: Audit) -> None:
        for issuer in settings.issuers.values():
            issuer.prepare()
        self.lanes = {name: Lane() for name in settings.issuers}
        self._settings = settings
        self._store = store
        self._audit = audit
        self._reporter = audit.reporter
        self._tokens = Tokens(settings.state_dir, settings.token_key.reveal if settings.token_key else None)
        self._disk = Worker("tokens")
        self._unfinished: defaultdict[str, dict[str, Credential]] = defaultdict(dict)
        self._revoking: dict[str, asyncio.Task[None]] = {}
        unfinished = store.unfinished_credentials()
        self._disk(self._tokens.erase_all_but, {credential.id for credential in unfinished})
        for credential in unfinished:
            self._unfinished[credential.session][credential.id] = credential
            if credential.outstanding and (session := store.session(credential.session)):
                self._start(session, credential)

    def _of(self, session_id: str) -> list[Credential]:
        return list(self._unfinished.get(session_id, {}).values())

    def outstanding(self) -> list[Credential]:
        return [each for held in self._unfinished.values() for each in held.values() if each.outstanding]

    def _issuer_for(self, asked: Registration) -> tuple[Issuer, str]:
        if (issuer := self._settings.issuers.get(asked.issuer)) is None:
            known = ", ".join(self._settings.issuers) or "none"
            raise BadInput(f"the node settings declare no issuer {asked.issuer!r}; they have {known}")
        kind = asked.type or (issuer.types[0] if len(issuer.types) == 1 else None)
        if kind is None or kind not in issuer.types:
            raise BadInput(f"give the credential's --type, one of {', '.join(issuer.types)}")
        return issuer, kind

    async def admit(self, session_id: str, asked: Registration) -> Credential:
        """Check a credential with its issuer. Then `register` it, or `discard` it."""
        (issuer, kind), value = self._issuer_for(asked), asked.value.get_secret_value().strip().removeprefix("\ufeff")
        if not (value.isascii() and value.isprintable() and 0 < len(value) <= _LONGEST_VALUE):
            raise BadInput(f"a credential is one line of plain text, of at most {_LONGEST_VALUE} characters")
        if len(self._of(session_id)) >= MOST_PER_SESSION:
            raise Refused(f"session {session_id} has {MOST_PER_SESSION} live credentials; forget those that expired")
        credential_id = secrets.token_hex(6)
        try:
            kept = await issuer.admit(kind, value)
            if kept.token:
                await self._disk(self._tokens.keep, credential_id, kept.token)
        except (Undelivered, OSError) as error:
            raise Refused(
                f"a credential of {asked.issuer} could not be revoked later, so it is refused: {error}"
            ) from None
        return Credential(
            id=credential_id,
            session=session_id,
            issuer=asked.issuer,
            type=kind,
            name=asked.name or kind,
            reference=kept.reference,
            has_token=bool(kept.token),
            registered_at=time.time(),
        )

    def discard(self, credential: Credential) -> None:
        self._disk(self._tokens.erase, credential.id)

    def register(self, session: Session, credential: Credential, by: str) -> Credential:
        same = (credential.issuer, credential.reference, "active")
        for known in self._of(session.id) if credential.reference else ():
            if (known.issuer, known.reference, known.state) == same:
                return known
        self._unfinished[session.id][credential.id] = credential
        self._record(session, credential, by=by)
        self.follow(session)
        self._store.commit_or_refuse()
        if credential.state != "active":
            raise Refused(f"session {session.id} is {session.posture.state}, so the credential is being revoked")
        return credential

    def follow(self, session: Session) -> None:
        """Start revoking the session's credentials, if its breaker says so."""
        for credential in self._of(session.id) if session.posture.revokes else ():
            if credential.state == "active":
                credential.state, credential.due_at = "pending", time.time()
                self._store.save_credential(credential)
                self._start(session, credential)

    def _start(self, session: Session, credential: Credential) -> None:
        task = self._revoking[credential.id] = spawn(self._revoke(session, credential))
        due_in = (credential.due_at or 0) + self._settings.revocation_deadline - time.time()
        alarm = asyncio.get_running_loop().call_later(max(due_in, 0), self._page, session, credential)
        task.add_done_callback(lambda _: alarm.cancel() if credential.finished else None)
        task.add_done_callback(lambda _: self._revoking.pop(credential.id))

    def _page(self, session: Session, credential: Credential) -> None:
        self._reporter.follow_credential(session, credential, overdue=True)

    async def _attempt(self, credential: Credential) -> Outcome:
        try:
            token = await self._disk(self._tokens.read, credential.id) if credential.has_token else ""
        except OSError as error:
            raise Unavailable(f"its token cannot be read: {error.strerror}") from None
        if token is None:
            raise Rejected("its token cannot be decrypted; restore token_key")
        try:
            return await self._settings.issuers[credential.issuer].revoke(credential, token)
        except Unavailable as error:
            if credential.detail != str(error):
                credential.detail = str(error)
                self._store.save_credential(credential)
            raise

    async def _revoke(self, session: Session, credential: Credential) -> None:
        while not credential.finished:
            try:
                if credential.issuer not in self.lanes:
                    raise Rejected("the node settings no longer declare its issuer")
                outcome = await self.lanes[credential.issuer].until_taken(lambda: self._attempt(credential))
            except Rejected as error:
                if (credential.state, credential.detail) != ("failed", str(error)):
                    credential.state, credential.detail = "failed", str(error)
                    self._record(session, credential)
                await asyncio.sleep(RETRY_REJECTED_AFTER)
            else:
                credential.state, credential.detail = outcome.state, outcome.detail
                self._record(session, credential)

    def _record(self, session: Session, credential: Credential, **details: str) -> None:
        self._store.save_credential(credential)
        shown = credential.model_dump(include={"issuer", "name", "state", "detail"})
        self._audit.record("credential", session, credential=credential.id, **shown, **details)
        self._reporter.follow_credential(session, credential, overdue=credential.state == "failed")
        if credential.finished:
            del self._unfinished[session.id][credential.id]
            if not self._unfinished[session.id]:
                del self._unfinished[session.id]
            # If the outcome cannot be stored, the next daemon needs the token to try again, and erases it then.
            if credential.has_token and self._store.commit():
                self._disk(self._tokens.erase, credential.id)

    def forget(self, session: Session, credential_id: str, by: str, reason: str) -> None:
        """For one that expired, or that a person revoked by hand."""
        if (credential := self._unfinished.get(session.id, {}).get(credential_id)) is None:
            raise NotFound(f"session {session.id} has no live credential {credential_id!r}; see `quotad status`")
        if task := self._revoking.get(credential.id):
            task.cancel()
        credential.state, credential.detail = "forgotten", None
        self._record(session, credential, by=by, reason=reason)

    async def wait_for(self, session_id: str, seconds: float) -> list[Credential]:
        """Those that are still pending after that long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while any(credential.state == "pending" for credential in self._of(session_id)):
                    await asyncio.sleep(0.01)
        return [credential for credential in self._of(session_id) if credential.state == "pending"]
