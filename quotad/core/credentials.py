"""A credential that a session holds, and how far its revocation has come."""

from typing import Any, Literal

from pydantic import BaseModel


class Credential(BaseModel):
    id: str
    session: str
    issuer: str
    type: str
    name: str
    """What people see. The reference is not shown: a Vault accessor is enough to revoke a token."""
    reference: str
    has_token: bool = False
    state: Literal["active", "pending", "revoked", "unconfirmed", "failed", "forgotten"] = "active"
    detail: str | None = None
    registered_at: float
    due_at: float | None = None
    """When its revocation was asked for."""

    @property
    def outstanding(self) -> bool:
        """Whether it should be dead, and may not be."""
        return self.state in {"pending", "failed"}

    @property
    def finished(self) -> bool:
        return self.state in {"revoked", "unconfirmed", "forgotten"}

    def shown(self) -> dict[str, Any]:
        return self.model_dump(exclude={"session", "reference", "has_token"})
