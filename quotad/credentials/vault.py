"""HashiCorp Vault and OpenBao: tokens, by their accessors, and leases."""

from quotad.core.credentials import Credential
from quotad.credentials.issuer import Issuer, Kept, Outcome
from quotad.errors import BadInput
from quotad.outbound.http import Reply, WebAddress
from quotad.outbound.retrying import Unavailable
from quotad.outbound.secrets import Secret

# By type: the request's field, the look-up path and the revocation path.
_PATHS = {
    "accessor": ("accessor", "auth/token/lookup-accessor", "auth/token/revoke-accessor"),
    "lease": ("lease_id", "sys/leases/lookup", "sys/leases/revoke"),
}


def _says_gone(reply: Reply) -> bool:
    """With 400 or 403, depending on its version. A plain 403 is about quotad's own token."""
    phrases = (b"invalid accessor", b"invalid lease", b"token not found")
    return reply.status in (400, 403) and any(phrase in reply.content for phrase in phrases)


class Vault(Issuer):
    types = ("accessor", "lease")
    url: WebAddress
    token: Secret
    namespace: str | None = None

    async def _post(self, path: str, body: dict[str, object]) -> Reply:
        headers = {"X-Vault-Token": self.token.reveal()}
        headers |= {"X-Vault-Namespace": self.namespace} if self.namespace else {}
        url = f"{self.url.rstrip('/')}/v1/{path}"
        return await self.request("POST", url, json=body, headers=headers, expect=_says_gone)

    async def _is_live(self, kind: str, reference: str) -> bool:
        key, look_up, _ = _PATHS[kind]
        return (await self._post(look_up, {key: reference})).status == 200

    async def admit(self, kind: str, value: str) -> Kept:
        if not await self._is_live(kind, value):
            advice = "give the token's accessor, not the token; batch tokens have none and cannot be revoked"
            raise BadInput(f"the issuer knows no such {kind}" + (f"; {advice}" if kind == "accessor" else ""))
        return Kept(value)

    async def revoke(self, credential: Credential, token: str) -> Outcome:
        key, _, revoke = _PATHS[credential.type]
        # The documentation and the code disagree on whether `sync` is the default.
        await self._post(revoke, {key: credential.reference} | ({"sync": True} if key == "lease_id" else {}))
        if await self._is_live(credential.type, credential.reference):
            raise Unavailable("the issuer accepted the revocation, but still lists it")
        return Outcome("revoked")
