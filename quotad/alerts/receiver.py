"""What every receiver does, and which alerts it gets."""

import hashlib
from abc import abstractmethod
from typing import Annotated, ClassVar

from quotad.core.incidents import SEVERITIES, Alert, Incident, Severity
from quotad.outbound.http import Service
from quotad.outbound.retrying import Lane
from quotad.policy.base import AnyCase
from quotad.policy.schema import Labels

MinSeverity = Annotated[Severity, AnyCase]


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class Receiver(Service):
    min_severity: MinSeverity = "warning"
    match: Labels = {}
    """Labels that the session must all have. An alert about the node has none."""

    summarises: ClassVar[bool] = True
    update_after: ClassVar[float] = 30
    """The least time between two messages about one open incident."""
    keep_alive: ClassVar[float | None] = None

    def takes(self, alert: Alert) -> bool:
        severe_enough = SEVERITIES.index(alert.severity) >= SEVERITIES.index(self.min_severity)
        return severe_enough and self.match.items() <= alert.labels.items()

    def new_lane(self) -> Lane:
        return Lane()

    def digest(self, incident: Incident) -> str:
        """The receiver hears of an open incident again only when this changes."""
        return digest_of(incident.alert.headline)

    @abstractmethod
    async def send(self, incident: Incident, resolved: bool) -> None:
        """Safe to repeat, as far as the receiver allows."""
