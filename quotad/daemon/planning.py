"""Who would be stopped if a policy were loaded now. Nothing is changed."""

from typing import Any

from quotad.core import budgets
from quotad.core.overrides import apply_overrides
from quotad.daemon.held import Held
from quotad.errors import Refused
from quotad.policy.schema import Policy
from quotad.policy.units import describe_breach


def plan_for(held: Held, policy: Policy) -> dict[str, Any]:
    session = held.session
    held.measure()
    plan: dict[str, Any] = {"session": session.id, "state": session.posture.state, "profile": session.profile.name}
    try:
        chosen = policy.select(session.labels, session.chosen_profile)
    except Refused:
        cause = "no profile matches, so it keeps its own, and new sandboxes are refused"
        return plan | {"new_profile": None, "outcome": "unmatched", "rule": None, "cause": cause}
    profile = apply_overrides(chosen, session.overrides)
    found = budgets.breaches(budgets.limits_of(profile.budgets), session.used, session.stopped_at)
    if obstacle := held.obstacle(profile):
        found.append(budgets.Breach(obstacle[0], cause=obstacle[1]))
    for firing in session.signals:
        signal = profile.signals.enabled.get(firing.rule)
        if signal and signal.action and signal.above <= firing.limit and signal.span >= firing.span:
            found.append(budgets.Breach(firing.rule, cause=firing.describe()))
    trips = found and not profile.observes and session.posture.state == "open"
    outcome = "trips" if trips else "unchanged" if chosen == session.profile else "changes"
    cause_of = {"rule": found[0].rule, "cause": describe_breach(**vars(found[0]))} if trips else {}
    return plan | {"new_profile": chosen.name, "outcome": outcome, "rule": None, "cause": None} | cause_of
