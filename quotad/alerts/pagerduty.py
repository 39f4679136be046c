"""PagerDuty Events API v2."""

from typing import Any

from quotad.alerts.receiver import MinSeverity, Receiver
from quotad.core.incidents import Incident
from quotad.outbound.http import WebAddress
from quotad.outbound.secrets import Secret
from quotad.outbound.webhooks import rfc3339


class PagerDuty(Receiver):
    routing_key: Secret
    url: WebAddress = "https://events.pagerduty.com"
    min_severity: MinSeverity = "critical"

    async def send(self, incident: Incident, resolved: bool) -> None:
        event: dict[str, Any] = {
            "routing_key": self.routing_key.reveal(),
            "event_action": "resolve" if resolved else "trigger",
            "dedup_key": f"quotad-{incident.id}",
        }
        if not resolved:
            event["payload"] = {
                "summary": incident.title[:1024],
                "source": incident.node,
                "severity": incident.alert.severity,
                "timestamp": rfc3339(incident.opened_at),
                "custom_details": incident.fields(),
            }
        await self.request("POST", f"{self.url.rstrip('/')}/v2/enqueue", json=event, throttled_for=120)
