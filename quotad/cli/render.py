"""The daemon's answers as text for people."""

import time
from collections.abc import Iterator
from typing import Any

from quotad.cli.output import table
from quotad.client import Sandbox, Status, Trip
from quotad.policy.units import describe, describe_breach, format_duration
from quotad.wording import credential_text, step_text

_HITS = {"limits.memory": "processes killed", "limits.pids": "forks refused"}
# During an upgrade the daemon is older than this command, until it is restarted.
_BEFORE_VERSIONS = "0.1.0"
_UNSHOWN = {"seq", "at", "kind", "session", "policy_sha256", "host", "port", "protocol", "first_at", "evidence"}


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def state_of(status: Status) -> str:
    return "paused" if status["paused_by_hand"] else status["state"]


def trip_cause(trip: Trip) -> str:
    return describe_breach(trip["rule"], trip["limit"], trip["used"], trip["cause"])


def hits(rule: str, count: int) -> str:
    return f"{_HITS[rule]}: {count}"


def _sandbox(sandbox: Sandbox) -> Iterator[str]:
    where = " ".join(filter(None, (sandbox["pod"], *sandbox["addresses"])))
    yield f"sandbox {sandbox['id']}: {sandbox['state']}  {where}"
    rows = []
    for rule, control in sandbox["controls"].items():
        count = sandbox["limit_hits"].get(rule)
        note = control.get("cause") or (f"hit: {hits(rule, count)}" if count else "")
        note = note or (f"now {describe(rule, control['level'])}" if control.get("level") else "")
        if sandbox["state"] != "exited" or note:
            rows.append((rule, describe(rule, control["limit"]) if "limit" in control else "", control["state"], note))
    yield from table(rows, "  ")


def session(status: Status) -> Iterator[str]:
    mode = ", observed only" if status["mode"] == "observe" else ""
    version = status.get("version", _BEFORE_VERSIONS)
    under = f"profile {status['profile']}{mode}, policy {status['policy_sha256'][:12]}, quotad {version}"
    yield f"session {status['session']}: {state_of(status)}  ({under})"
    if status["labels"]:
        yield "labels: " + " ".join(f"{key}={value}" for key, value in status["labels"].items())
    if trip := status["trip"]:
        yield f"tripped at {moment(trip['at'])} by {trip_cause(trip)}; action: {trip['action']}"
        if trip["origin"]:
            yield f"  it tripped on {trip['origin']}"
        if trip.get("later_rules"):
            yield f"  while isolated it also broke {', '.join(trip['later_rules'])}"
        if trip["line"]:
            yield f"  the rule is from {trip['line']}"
        yield from (f"  {step_text(step)}" for step in trip["steps"])
        if trip["repeats"]:
            yield f"  sandboxes refused since: {trip['repeats']}"
        if trip["terminate_at"]:
            yield f"  will be terminated at {moment(trip['terminate_at'])}"
    rows = [("BUDGET", "USED", "LIMIT")]
    for name, used in status["used"].items():
        limit = status["budgets"].get(name)
        rows.append(
            (
                name,
                "unavailable" if used is None else describe(name, used),
                "-" if limit is None else describe(name, limit),
            )
        )
    yield from table(rows, "  ")
    for each in status["overrides"]:
        until = moment(each["expires_at"])
        yield f"override {each['rule']} {each['value']} until {until}, by {each['by']}: {each['reason']}"
    for signal in status["signals"]:
        rule, span = signal["rule"], format_duration(signal["span"])
        yield f"{rule} since {moment(signal['since'])}: up to {describe(rule, signal['used'])} over {span}"
    yield from map(credential_text, status["credentials"])
    for sandbox in status["sandboxes"]:
        yield from _sandbox(sandbox)


def fullest_budget(status: Status) -> tuple[str, float] | None:
    shares = [(name, (status["used"][name] or 0) / limit) for name, limit in status["budgets"].items() if limit]
    return max(shares, key=lambda share: share[1], default=None)


def trip_or_signals(status: Status) -> str:
    return status["trip"]["rule"] if status["trip"] else " ".join(sorted({each["rule"] for each in status["signals"]}))


def spend(rows: list[dict[str, Any]]) -> list[str]:
    def cell(row: dict[str, Any], name: str) -> str:
        used, limit = row[name]["used"], row[name]["limit"]
        return describe(name, used) + ("" if limit is None else f" of {describe(name, limit)}")

    lines = [
        (row["label"], row["value"] or "(none)", row["period"], cell(row, "api_usd"), cell(row, "api_calls"))
        for row in rows
    ]
    return (
        table([("LABEL", "VALUE", "PERIOD", "SPENT", "CALLS"), *lines])
        if rows
        else ["Nothing is spent under label_budgets."]
    )


def warnings(daemon: dict[str, Any]) -> Iterator[str]:
    if daemon["policy_error"]:
        yield f"WARNING: the policy file is rejected, and {daemon['policy_sha256'][:12]} is still in force:"
        yield from (f"  {line}" for line in daemon["policy_error"].splitlines())
    yield from (f"WARNING: {fault}" for fault in daemon["faults"])


def overview(listing: dict[str, Any]) -> Iterator[str]:
    yield from warnings(listing["daemon"])
    rows = [("SESSION", "STATE", "PROFILE", "SANDBOXES", "FULLEST BUDGET", "TRIP OR SIGNALS")]
    for status in listing["sessions"]:
        fullest = fullest_budget(status)
        live = sum(sandbox["state"] != "exited" for sandbox in status["sandboxes"])
        share = f"{fullest[0]} {fullest[1]:.0%}" if fullest else "-"
        trip = trip_or_signals(status)
        rows.append((status["session"], state_of(status), status["profile"], str(live), share, trip or "-"))
    yield from table(rows) if listing["sessions"] else ["No session is running or tripped."]
    if left_out := listing.get("left_out"):
        yield f"{left_out} older sessions are not shown; `quotad status ID` shows any one."
    daemon = listing["daemon"]
    yield f"quotad {daemon.get('version', _BEFORE_VERSIONS)}, policy {daemon['policy_sha256'][:12]}"


def _detail(event: dict[str, Any], key: str) -> str:
    value = event[key]
    if key == "steps":
        return "; ".join(map(step_text, value))
    if key in {"limit", "used"}:
        value = describe(event["rule"], value)
    elif key == "span":
        value = format_duration(value)
    elif key.endswith("_at"):
        value = moment(value)
    return f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"


def event_details(event: dict[str, Any]) -> str:
    return " ".join(_detail(event, key) for key in event if key not in _UNSHOWN)


def events(found: list[dict[str, Any]]) -> list[str]:
    return table((moment(event["at"]), event["session"] or "-", event["kind"], event_details(event)) for event in found)
