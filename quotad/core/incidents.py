"""Something that people are told about once, and told again when it is over."""

from typing import Any, Literal

from pydantic import BaseModel

from quotad import __version__

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
Kind = Literal["trip", "budget", "would_trip", "signal", "signals", "credential", "proposal", "node", "storm", "test"]


class Alert(BaseModel):
    """What is said. Kind, severity, session, rule and labels identify it, and never change within an incident."""

    kind: Kind
    severity: Severity
    headline: str
    session: str | None = None
    labels: dict[str, str] = {}
    rule: str | None = None
    limit: float | None = None
    used: float | None = None
    details: list[str] = []
    next_commands: list[str] = []


class Incident(BaseModel):
    id: str
    key: str
    """At most one incident is open for each key."""
    node: str
    link: str | None = None
    """To the approver's page."""
    alert: Alert
    opened_at: float
    repeats: int = 0
    resolved_at: float | None = None
    ends_at: float | None = None
    """For something that happened and is over: when it resolves, unless it happens again."""
    told: dict[str, str] = {}
    """By receiver that is still owed a message: a digest of the last that it took, or "" if it took none."""
    storms: list[str] = []
    """The keys of the storms that speak for it."""

    @property
    def title(self) -> str:
        return f"{self.alert.headline} on {self.node}"

    def lines(self) -> list[str]:
        """Everything but the title, for receivers that take text."""
        alert = self.alert
        labels = ["labels: " + " ".join(f"{key}={value}" for key, value in alert.labels.items())] * bool(alert.labels)
        repeats = [f"repeats: {self.repeats}"] * bool(self.repeats)
        commands = [f"next: {command}" for command in alert.next_commands]
        page = [f"page: {self.link}"] if self.link else []
        return [*labels, *alert.details, *repeats, *commands, *page, f"version: quotad {__version__}"]

    def fields(self) -> dict[str, Any]:
        own = self.model_dump(include={"node", "link", "opened_at", "repeats", "resolved_at"})
        return {"incident": self.id, "version": __version__, **own, **self.alert.model_dump()}
