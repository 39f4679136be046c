"""LiteLLM's virtual keys, by their SHA-256."""

import hashlib
import re

from quotad.core.credentials import Credential
from quotad.credentials.issuer import Issuer, Kept, Outcome
from quotad.errors import BadInput
from quotad.outbound.http import WebAddress
from quotad.outbound.secrets import Secret


class LiteLlm(Issuer):
    types = ("key",)
    url: WebAddress
    token: Secret

    async def admit(self, kind: str, value: str) -> Kept:
        if value.startswith("sk-"):
            return Kept(hashlib.sha256(value.encode()).hexdigest())
        if not re.fullmatch("[0-9a-f]{64}", value.lower()):
            raise BadInput("give the key (sk-...) or its SHA-256 in hex")
        return Kept(value.lower())

    async def revoke(self, credential: Credential, token: str) -> Outcome:
        headers = {"Authorization": f"Bearer {self.token.reveal()}"}
        url = f"{self.url.rstrip('/')}/key/block"
        await self.request("POST", url, json={"key": credential.reference}, headers=headers)
        return Outcome("unconfirmed", "blocked, but LiteLLM's other workers may accept it until their caches expire")
