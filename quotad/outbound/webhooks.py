"""Posting an event as the Standard Webhooks specification has it."""

import base64
import hmac
import json
import time
from typing import Any

from quotad.outbound.http import Reply, Service, WebAddress
from quotad.outbound.retrying import Unavailable
from quotad.outbound.secrets import Secret


def signature(secrets: str, message_id: str, timestamp: int, body: bytes) -> str:
    """One signature for each of the space-separated secrets, of which there are two during a rotation."""
    try:
        keys = [base64.b64decode(each.removeprefix("whsec_"), validate=True) for each in secrets.split()]
    except ValueError:
        raise Unavailable("the secret is not whsec_ followed by base64") from None
    signed = f"{message_id}.{timestamp}.".encode() + body
    return " ".join("v1," + base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)


def rfc3339(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment)) + f".{int(moment % 1 * 1000):03}Z"


class SignedWebhook(Service):
    url: WebAddress
    secret: Secret

    async def post(self, message_id: str, kind: str, at: float, data: dict[str, Any]) -> Reply:
        """A retry keeps its id, by which the receiver drops it, and is signed afresh, as signatures age."""
        body, now = json.dumps({"type": kind, "timestamp": rfc3339(at), "data": data}).encode(), int(time.time())
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(now),
            "webhook-signature": signature(self.secret.reveal(), message_id, now, body),
        }
        return await self.request("POST", self.url, data=body, headers=headers)
