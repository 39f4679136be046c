"""LiteLLM's virtual keys, by their SHA-256."""

import hashlib
import re
from typing import Any

from quotad.core.credentials import Credential
from quotad.credentials.issuer import Issuer, Kept, Outcome
from quotad.errors import BadInput
from quotad.outbound.http import Reply, WebAddress
from quotad.outbound.secrets import Secret


def _says_unknown(reply: Reply) -> bool:
    return reply.status == 404 and b"Key not found" in reply.content


class LiteLlm(Issuer):
    types = ("key",)
    url: WebAddress
    token: Secret

    async def _finds_key(self, method: str, path: str, **options: Any) -> bool:
        url, headers = f"{self.url.rstrip('/')}/key/{path}", {"Authorization": f"Bearer {self.token.reveal()}"}
        return (await self.request(method, url, headers=headers, expect=_says_unknown, **options)).status != 404

    async def admit(self, kind: str, value: str) -> Kept:
        digest = hashlib.sha256(value.encode()).hexdigest() if value.startswith("sk-") else value.lower()
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise BadInput("give the key (sk-...) or its SHA-256 in hex")
        if not await self._finds_key("GET", "info", params={"key": digest}):
            raise BadInput("LiteLLM knows no such key")
        return Kept(digest)

    async def revoke(self, credential: Credential, token: str) -> Outcome:
        fate = "blocked" if await self._finds_key("POST", "block", json={"key": credential.reference}) else "deleted"
        return Outcome("unconfirmed", f"{fate}, but LiteLLM's other workers may accept it until their caches expire")
