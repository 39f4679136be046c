"""What people are told: from sessions and events to alerts."""

import hashlib
from collections.abc import Callable, Collection
from typing import Any

from quotad.core.credentials import Credential
from quotad.core.incidents import Alert, Kind, Severity
from quotad.core.proposals import Proposal
from quotad.core.session import Session, Trip
from quotad.daemon.paging import Pager
from quotad.policy.units import describe_breach
from quotad.store.database import Store
from quotad.wording import credential_text, inert, step_text

_EVENT_LASTS = 15 * 60

# By event: the severity and headline of the state that it starts, and the event that ends it.
_NODE_STATES: dict[str, tuple[Severity, str, str]] = {
    "policy_rejected": ("warning", "the policy file is rejected, and the last good one is in force", "policy_loaded"),
    "repair_failed": (
        "critical",
        "the nftables table cannot be written, so rules are out of date or traffic is cut",
        "repaired",
    ),
    "pods_unguarded": ("critical", "a selected pod runs unheld, or could start so", "pods_guarded"),
    "drill_failed": ("critical", "a guard failed its drill", "drill_passed"),
    "store_failing": ("critical", "the store cannot be written, so new sandboxes are refused", "store_recovered"),
    "store_corrupt": ("critical", "the store was corrupt, so sandboxes are frozen and new ones refused", "store_sound"),
}
_PROPOSAL_STATES: dict[str, tuple[Severity, str]] = {
    "pending": ("warning", "asks for approval"),
    "unknown": ("critical", "has an action that may or may not have happened"),
}
_BACKLOG = "proposals_waiting"
_ENDED_BY_A_START = ("repair_failed", "store_failing")
_NODE_EVENTS = {
    "repaired": ("someone undid a guard, and it is repaired", "{what}"),
    "alert_rejected": ("a receiver refused an alert", "{receiver}: {cause}: {alert}"),
}


def _about(session: Session, kind: Kind, severity: Severity, what: str, **more: Any) -> Alert:
    more["next_commands"] = [f"quotad explain {session.id}", *more.get("next_commands", ())]
    headline = f"session {session.id} {what}"
    return Alert(kind=kind, severity=severity, headline=headline, session=session.id, labels=session.labels, **more)


class Reporter:
    def __init__(self, pager: Pager, store: Store, node: str) -> None:
        self._pager = pager
        self._store = store
        self._node = node

    def on_event(self, event: dict[str, Any], session: Session | None) -> None:
        """Called as the event is recorded, so an incident is stored in one transaction with its cause."""
        if not self._pager.receivers:
            return
        kind = event["kind"]
        if kind in _NODE_STATES:
            severity, headline, _ = _NODE_STATES[kind]
            alert = Alert(kind="node", severity=severity, headline=headline, rule=kind)
            alert.details = str(event["cause"]).splitlines()
            alert.next_commands = ["quotad drill" if kind == "drill_failed" else "quotad status"]
            self._pager.report(kind, alert)
        for key, (_, _, ended_by) in _NODE_STATES.items():
            if session is None and (kind == ended_by or (kind == "started" and key in _ENDED_BY_A_START)):
                self._pager.settle(key)
        if kind in _NODE_EVENTS:
            headline, detail = _NODE_EVENTS[kind]
            alert = Alert(kind="node", severity="warning", headline=headline, rule=kind)
            alert.details, alert.next_commands = [detail.format(**event)], ["quotad events"]
            self._pager.report_event(kind, alert, _EVENT_LASTS)
        if session and kind in {"warning", "would_trip"}:
            self._report_breach(session, event)
        if session:
            self.follow(session)

    def report_lost_events(self, count: int) -> None:
        alert = Alert(kind="node", severity="critical", headline="the audit trail is losing events", rule="events_lost")
        alert.details, alert.next_commands = [f"lost since the daemon started: {count}"], ["quotad status"]
        self._pager.report_event("events_lost", alert, _EVENT_LASTS)

    def _report_breach(self, session: Session, event: dict[str, Any]) -> None:
        rule, limit, used = event["rule"], event.get("limit"), event.get("used")
        breach, facts = (
            describe_breach(rule, limit, used, event.get("cause")),
            {"rule": rule, "limit": limit, "used": used},
        )
        if event["kind"] == "would_trip":
            alert = _about(session, "would_trip", "info", f"would have tripped by {breach}", **facts)
        else:
            severity: Severity = "info" if session.effective.observes else "warning"
            alert = _about(session, "budget", severity, f"is near {breach}", **facts)
        if session.posture.state == "open":
            self._pager.report_event(f"{alert.kind} {session.id} {rule} {alert.severity}", alert, _EVENT_LASTS)

    def follow(self, session: Session) -> None:
        """Make the session's incidents match its state."""
        if not self._pager.receivers:
            return
        wanted = self._signal_alerts(session)
        for key, alert in wanted.items():
            self._pager.report(key, alert)
        if (
            session.trip
            and session.posture.state == "tripped"
            and (not session.trip.origin or session.trip.failed_steps())
        ):
            # A trip that is decided again after a crash gets the same id, and so pages nobody twice.
            identity = f"{self._node} {session.id} {session.opened_at} {session.trips}"
            incident_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
            alert = wanted[key := f"trip {incident_id}"] = self._trip_alert(session, session.trip)
            self._pager.report(key, alert, incident_id=incident_id, repeats=session.trip.repeats)
            # An incident's severity never changes, as it decides who was told.
            if session.trip.failed_steps() and alert.severity != "critical":
                wanted[key := f"{key} failed"] = alert.model_copy(update={"severity": "critical"})
                self._pager.report(key, wanted[key])
        for key in self._pager.keys_of(session.id) - wanted.keys():
            is_warning = key.startswith(("budget ", "would_trip "))
            if key.startswith(("trip ", "signal")) or (is_warning and session.posture.state != "open"):
                self._pager.settle(key)

    def _trip_alert(self, session: Session, trip: Trip) -> Alert:
        severity: Severity = "info" if trip.rule == "manual" else "warning" if trip.by_edit else "critical"
        credentials = [each for each in self._store.credentials(session.id) if (each.due_at or 0) >= trip.at]
        details = [f"rule: {trip.line}"] * bool(trip.line) + [step_text(step.model_dump()) for step in trip.steps[:50]]
        details += [credential_text(credential.shown()) for credential in credentials]
        facts = {"rule": trip.rule, "limit": trip.limit, "used": trip.used}
        return _about(
            session, "trip", severity, trip.outcome(), **facts, details=details, next_commands=session.next_commands()
        )

    def _signal_alerts(self, session: Session) -> dict[str, Alert]:
        """One signal is a hint. Several at once are worth waking someone for, unless the breaker has tripped."""
        alerts = {}
        for firing in session.signals if session.posture.state == "open" else ():
            details = [f"sandbox {firing.sandbox}: {firing.describe()}"]
            details += firing.evidence.lines() if firing.evidence else ()
            facts = {"rule": firing.rule, "limit": firing.limit, "used": firing.used, "details": details}
            facts["next_commands"] = [f"quotad pause {session.id} --reason TEXT"]
            alerts[f"signal {session.id} {firing.rule}"] = _about(
                session, "signal", "warning", f"raised {firing.rule}", **facts
            )
        if len(alerts) > 1:
            alerts[f"signals {session.id}"] = _about(
                session,
                "signals",
                "critical",
                "raised several signals at once",
                details=[f"{alert.rule}: {alert.details[0]}" for alert in alerts.values()],
                next_commands=[f"quotad pause {session.id} --reason TEXT"],
            )
        return alerts

    def follow_proposal(self, proposal: Proposal, sentence: Callable[[], str]) -> None:
        """The sandbox's own reason and source text are left for the page, where they cannot pass for quotad's."""
        session = self._store.session(proposal.session) if self._pager.receivers else None
        for state, (severity, what) in _PROPOSAL_STATES.items():
            key = f"proposal {proposal.id} {state}"
            if session and proposal.state == state:
                facts = {"rule": proposal.action, "details": [inert(sentence())[:300]]}
                alert = _about(session, "proposal", severity, f"{what}: {proposal.action}", **facts)
                alert.next_commands = [f"quotad proposals {proposal.id}"]
                self._pager.report(key, alert)
            else:
                self._pager.settle(key)

    def settle_proposals_but(self, still_open: Collection[str], since: float) -> None:
        """Another node may have decided them."""
        for incident in self._pager.open_of_kind("proposal"):
            if incident.key.split()[1] not in still_open and incident.opened_at < since:
                self._pager.settle(incident.key)

    def follow_backlog(self, count: int, is_overdue: bool) -> None:
        if is_overdue:
            alert = Alert(kind="node", severity="warning", headline="a proposal has waited too long for a person")
            alert.rule, alert.details, alert.next_commands = _BACKLOG, [f"waiting: {count}"], ["quotad proposals"]
            self._pager.report(_BACKLOG, alert)
        else:
            self._pager.settle(_BACKLOG)

    def follow_credential(self, session: Session, credential: Credential, overdue: bool) -> None:
        key = f"credential {credential.id}"
        if credential.finished:
            self._pager.settle(key)
        elif overdue:
            forget = f"quotad credentials forget {session.id} {credential.id} --reason TEXT"
            facts = {"details": [credential_text(credential.shown())], "next_commands": [forget]}
            what = f"has a credential that is not revoked: {credential.name}, at {credential.issuer}"
            self._pager.report(key, _about(session, "credential", "critical", what, **facts))
