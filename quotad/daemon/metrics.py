"""Prometheus metrics. No label takes a session's id or labels, so the number of series is fixed."""

from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
)

from quotad import __version__


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Info("quotad_build", "The daemon's version.", registry=registry).info({"version": __version__})
        self.events = Counter("quotad_events", "Audit events.", ["kind"], registry=registry)
        self.lost_events = Counter("quotad_lost_events", "Audit events that were never stored.", registry=registry)
        self.trips = Counter("quotad_trips", "Trips of the breaker.", ["rule", "action"], registry=registry)
        self.denials = Counter("quotad_denials", "Refused flows and look-ups.", ["rule"], registry=registry)
        self.signals = Counter("quotad_signals", "Signals that started.", ["rule"], registry=registry)
        self.api_calls = Counter("quotad_api_calls", "Calls at the gateway.", ["upstream", "result"], registry=registry)
        self.api_usd = Counter("quotad_api_usd", "Dollars spent at the gateway.", ["upstream"], registry=registry)
        self.ledger_up = Gauge("quotad_ledger_up", "0 while the shared database cannot be used.", registry=registry)
        self.proposals = Counter(
            "quotad_proposals", "Proposals, by the rules' verdict.", ["verdict"], registry=registry
        )
        self.escalation_rate = Gauge(
            "quotad_escalation_rate", "The share of the last 100 proposals that needed a person.", registry=registry
        )
        self.oldest_proposal = Gauge(
            "quotad_oldest_proposal_seconds", "How long the oldest pending one has waited.", registry=registry
        )
        self.failed_steps = Counter(
            "quotad_failed_steps", "Steps of containment that did not read back.", ["step"], registry=registry
        )
        self.containment = Histogram(
            "quotad_containment_seconds",
            "From a breach to its containment being read back.",
            buckets=(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 1, 5),
            registry=registry,
        )
        self.sessions = Gauge("quotad_sessions", "Sessions that have a sandbox.", ["state"], registry=registry)
        self.sandboxes = Gauge("quotad_sandboxes", "Sandboxes held.", registry=registry)
        self.policy_valid = Gauge("quotad_policy_valid", "0 while the policy file is rejected.", registry=registry)
        self.edge_up = Gauge("quotad_edge_up", "1 while the edge is connected.", registry=registry)
        self.observing_since = Gauge(
            "quotad_profile_observing_since_timestamp_seconds",
            "When a profile that only observes began to.",
            ["profile"],
            registry=registry,
        )
        self.outbox = Gauge(
            "quotad_outbox_messages", "Alerts and revocations that are waiting.", ["kind", "to"], registry=registry
        )
        self.outbox_age = Gauge(
            "quotad_outbox_oldest_seconds", "How long the oldest has waited.", ["kind", "to"], registry=registry
        )
        self.drill_due = Gauge(
            "quotad_drill_due_timestamp_seconds", "When a drill should next have passed; 0 if off.", registry=registry
        )
        self.drill_guards = Gauge(
            "quotad_drill_guard", "1 for each guard's result in the last drill.", ["guard", "result"], registry=registry
        )
        self.store_writable = Gauge("quotad_store_writable", "0 while writes to the store fail.", registry=registry)

    def count(self, event: dict[str, Any]) -> None:
        self.events.labels(event["kind"]).inc()
        match event["kind"]:
            case "tripped":
                self.trips.labels(event["rule"], event["action"]).inc()
            case "signal":
                self.signals.labels(event["rule"]).inc()
            case "read_back":
                for step in event["steps"]:
                    if step["result"] == "failed":
                        self.failed_steps.labels(step["step"]).inc()
                if event.get("of_trip"):
                    self.containment.observe(max(step["seconds"] for step in event["steps"]))
