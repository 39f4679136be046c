"""A Standard Webhooks endpoint, such as that of the service that owns the jobs."""

from quotad.alerts.receiver import MinSeverity, Receiver
from quotad.core.incidents import Incident
from quotad.outbound.webhooks import SignedWebhook


class Webhook(Receiver, SignedWebhook):
    min_severity: MinSeverity = "info"

    # A program needs to hear of each job.
    summarises = False

    async def send(self, incident: Incident, resolved: bool) -> None:
        kind, data = incident.alert.kind, incident.fields()
        data |= {"retry": False} if kind == "trip" and not resolved else {}
        message_id = f"{incident.id}_{'resolved' if resolved else self.digest(incident)}"
        at = (incident.resolved_at or 0) if resolved else incident.opened_at
        await self.post(message_id, f"{kind}.{'resolved' if resolved else 'firing'}", at, data)
