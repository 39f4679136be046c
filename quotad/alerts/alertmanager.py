"""Prometheus Alertmanager, API v2."""

import re
import time

from quotad.alerts.receiver import Receiver, digest_of
from quotad.core.incidents import Incident
from quotad.outbound.http import WebAddress
from quotad.outbound.secrets import Secret
from quotad.outbound.webhooks import rfc3339

# Alertmanager resolves an alert at its end. This outlasts a restart of the daemon.
_LIFETIME = 15 * 60


class Alertmanager(Receiver):
    url: WebAddress
    token: Secret | None = None

    update_after = 1
    keep_alive = 60

    def digest(self, incident: Incident) -> str:
        return digest_of(repr((incident.alert.headline, incident.lines())))

    async def send(self, incident: Incident, resolved: bool) -> None:
        alert = incident.alert
        labels = {
            **{"label_" + re.sub(r"\W", "_", key): value for key, value in alert.labels.items()},
            "alertname": "Quotad" + alert.kind.title().replace("_", ""),
            "severity": alert.severity,
            "node": incident.node,
            "session": alert.session,
            "rule": alert.rule,
            "incident": incident.id,
        }
        # It rejects an alert that ends before it starts, which a clock that was set back would cause.
        ends_at = max((incident.resolved_at or 0) if resolved else time.time() + _LIFETIME, incident.opened_at)
        body = {
            "labels": {key: value for key, value in labels.items() if value},
            "annotations": {"summary": incident.title, "description": "\n".join(incident.lines())},
            "startsAt": rfc3339(incident.opened_at),
            "endsAt": rfc3339(ends_at),
        }
        headers = {"Authorization": f"Bearer {self.token.reveal()}"} if self.token else {}
        await self.request("POST", f"{self.url.rstrip('/')}/api/v2/alerts", json=[body], headers=headers)
