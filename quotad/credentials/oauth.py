"""OAuth 2.0 token revocation (RFC 7009), confirmed by introspection (RFC 7662) where the server has it."""

import base64
from urllib.parse import quote_plus

from quotad.core.credentials import Credential
from quotad.credentials.issuer import Issuer, Kept, Outcome
from quotad.errors import BadInput
from quotad.outbound.http import Reply, WebAddress
from quotad.outbound.retrying import Rejected, Unavailable
from quotad.outbound.secrets import Secret


class OAuth(Issuer):
    types = ("access_token", "refresh_token")
    url: WebAddress
    introspection_url: WebAddress | None = None
    client_id: str
    client_secret: Secret

    async def _post(self, url: str, kind: str, token: str) -> Reply:
        # RFC 6749 §2.3.1 has both halves form-encoded first.
        client = f"{quote_plus(self.client_id)}:{quote_plus(self.client_secret.reveal())}"
        headers = {"Authorization": f"Basic {base64.b64encode(client.encode()).decode()}"}
        return await self.request("POST", url, data={"token": token, "token_type_hint": kind}, headers=headers)

    async def _is_active(self, kind: str, token: str) -> bool | None:
        if self.introspection_url is None:
            return None
        active = (await self._post(self.introspection_url, kind, token)).field("active")
        if not isinstance(active, bool):
            raise Rejected("the reply from introspection_url has no `active`")
        return active

    async def admit(self, kind: str, value: str) -> Kept:
        if await self._is_active(kind, value) is False:
            raise BadInput("the issuer says that the token is not active")
        return Kept(token=value)

    async def revoke(self, credential: Credential, token: str) -> Outcome:
        await self._post(self.url, credential.type, token)
        active = await self._is_active(credential.type, token)
        if active:
            raise Unavailable("the issuer accepted the revocation, but the token is still active")
        if active is None:
            return Outcome("unconfirmed", "accepted, as an unknown token would be; set introspection_url to confirm")
        return Outcome("revoked")
