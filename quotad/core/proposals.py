"""A proposal, and the signed grant without which it is not carried out."""

import hashlib
import json
from typing import Any, Literal

import rfc8785
from pydantic import BaseModel

from quotad.core import ciphers
from quotad.errors import Refused
from quotad.policy.rules import Verdict

GRANT_LASTS = 300
State = Literal["pending", "granted", "executing", "done", "failed", "unknown", "denied", "blocked", "expired"]
OPEN: tuple[State, ...] = ("pending", "granted", "executing", "unknown")
_ID_LENGTH = 20


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def canonical_intent(session: str, action: str, parameters: dict[str, Any], nonce: str) -> str:
    """Made once. What is shown, signed and carried out is all read from these bytes."""
    return rfc8785.dumps({"session": session, "action": action, "parameters": parameters, "nonce": nonce}).decode()


def id_of(intent: str) -> str:
    """Whoever approves an id approves exactly one intent."""
    return _sha256(intent)[:_ID_LENGTH]


class Grant(BaseModel):
    policy_sha256: str
    expires_at: float
    key: str
    signature: str = ""


class Proposal(BaseModel):
    id: str
    session: str
    intent: str
    reason: str
    source: str
    """The text that led to it. Like the reason, it is the sandbox's word."""
    verdict: Verdict
    ruling: str
    state: State
    node: str
    """Whose it is to see through: where it was made, and then where it was granted."""
    created_at: float
    expires_at: float
    subject: str = ""
    """For a tool call: what a retry of it is known by."""
    grant: Grant | None = None
    decided_by: str | None = None
    outcome: str | None = None

    @property
    def action(self) -> str:
        return str(json.loads(self.intent)["action"])

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(json.loads(self.intent)["parameters"])

    def check_is_whole(self) -> None:
        if id_of(self.intent) != self.id or json.loads(self.intent)["session"] != self.session:
            raise Refused(f"proposal {self.id} was changed after it was made")

    def _signed_part(self, grant: Grant) -> bytes:
        terms = grant.model_dump(exclude={"signature"})
        return rfc8785.dumps(terms | {"intent_sha256": _sha256(self.intent), "session": self.session})

    def sign(self, secret: bytes, policy_sha256: str, now: float) -> Grant:
        self.check_is_whole()
        grant = Grant(policy_sha256=policy_sha256, expires_at=now + GRANT_LASTS, key=ciphers.public_key(secret).hex())
        grant.signature = ciphers.sign(secret, self._signed_part(grant)).hex()
        return grant

    def check_grant(self, secret: bytes | None, policy_sha256: str, now: float) -> None:
        """With no secret, by the key that the grant names."""
        try:
            if self.grant is None:
                raise ValueError
            key = ciphers.public_key(secret) if secret else bytes.fromhex(self.grant.key)
            ciphers.verify(key, bytes.fromhex(self.grant.signature), self._signed_part(self.grant))
        except ValueError:
            raise Refused("its grant's signature does not match it") from None
        self.check_is_whole()
        if self.grant.expires_at <= now:
            raise Refused("its grant has expired")
        if self.grant.policy_sha256 != policy_sha256:
            raise Refused("the policy has changed since it was granted")
