"""Any other issuer, through a signed webhook of the operator's."""

from quotad.core.credentials import Credential
from quotad.credentials.issuer import Issuer, Kept, Outcome
from quotad.outbound.webhooks import SignedWebhook


class Webhook(Issuer, SignedWebhook):
    types = ("reference",)

    async def admit(self, kind: str, value: str) -> Kept:
        return Kept(value)

    async def revoke(self, credential: Credential, token: str) -> Outcome:
        data = {"session": credential.session, "name": credential.name, "reference": credential.reference}
        reply = await self.post(f"revoke_{credential.id}", "credential.revoke", credential.due_at or 0, data)
        if reply.field("revoked") is True:
            return Outcome("revoked")
        return Outcome("unconfirmed", 'accepted, but the reply was not {"revoked": true}')
