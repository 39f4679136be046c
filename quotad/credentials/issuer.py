"""What every issuer does."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from quotad.core.credentials import Credential
from quotad.outbound.http import Service


@dataclass(frozen=True)
class Kept:
    """What quotad stores of a credential. A token is kept only where its issuer takes nothing else."""

    reference: str = ""
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Outcome:
    state: Literal["revoked", "unconfirmed"]
    detail: str | None = None


class Issuer(Service):
    types: ClassVar[tuple[str, ...]]
    """The kinds of credential that it revokes."""

    def prepare(self) -> None:
        """Called as the daemon starts, so that a revocation has nothing left to import."""

    @abstractmethod
    async def admit(self, kind: str, value: str) -> Kept:
        """Check what a launcher registers, as far as the issuer allows: revoking a mistyped one would look fine."""

    @abstractmethod
    async def revoke(self, credential: Credential, token: str) -> Outcome:
        """Safe to repeat."""
