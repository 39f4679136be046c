"""GitHub App installation tokens. Only the token itself can ask for its revocation."""

from quotad.core.credentials import Credential
from quotad.credentials.issuer import Issuer, Kept, Outcome
from quotad.errors import BadInput
from quotad.outbound.http import Reply, WebAddress
from quotad.outbound.retrying import Unavailable


def _is_unauthorised(reply: Reply) -> bool:
    return reply.status == 401


class GitHub(Issuer):
    types = ("token",)
    url: WebAddress = "https://api.github.com"

    async def _status(self, method: str, path: str, token: str) -> int:
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/vnd.github+json"}
        url = f"{self.url.rstrip('/')}/installation/{path}"
        reply = await self.request(method, url, headers=headers, expect=_is_unauthorised, throttled_for=60)
        return reply.status

    async def _works(self, token: str) -> bool:
        return await self._status("GET", "repositories?per_page=1", token) != 401

    async def admit(self, kind: str, value: str) -> Kept:
        if not await self._works(value):
            raise BadInput("GitHub does not accept that token; give a live installation token")
        return Kept(token=value)

    async def revoke(self, credential: Credential, token: str) -> Outcome:
        await self._status("DELETE", "token", token)
        if await self._works(token):
            raise Unavailable("the issuer accepted the revocation, but the token still works")
        return Outcome("revoked")
