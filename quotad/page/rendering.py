"""The page's HTML. Sandboxes wrote much of what is on it, so every value is escaped, and shown for what it is."""

import time
from typing import Any

import jinja2
from markupsafe import Markup

from quotad.core.session import Session
from quotad.policy.units import describe, format_duration
from quotad.wording import inert, step_text


def _visible(value: object) -> object:
    """Invisible characters, and those that turn text around, could make an approver read something else."""
    return (
        "\n".join(map(inert, value.splitlines())) if isinstance(value, str) and not isinstance(value, Markup) else value
    )


def _roughly(seconds: float) -> str:
    return format_duration(max(round(seconds if seconds < 90 else round(seconds / 60) * 60), 1))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("quotad.page", "."),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "roughly": _roughly,
    "moment": lambda at: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at)),
}


def render(name: str, **content: Any) -> str:
    return _templates.get_template(name).render(content)


def story_of(session: Session) -> dict[str, Any]:
    trip = session.trip
    assert trip
    bars = [
        {
            "name": name,
            "used": (used := session.used.get(name, 0)),
            "limit": limit,
            "text": f"{describe(name, used)} of {describe(name, limit)}",
        }
        for name, limit in session.limits.items()
    ]
    lines = [f"the rule is from {trip.line}"] * bool(trip.line) + [
        step_text(step.model_dump()) for step in trip.steps[:20]
    ]
    lines += trip.evidence.lines() if trip.evidence else ()
    lines += [f"override {each.rule} {each.value}, by {each.by}: {each.reason}" for each in session.overrides]
    return {
        "id": session.id,
        "profile": session.profile.name,
        "labels": session.labels,
        "trip": trip.model_dump(include={"at", "origin"}),
        "outcome": trip.outcome(),
        "bars": bars,
        "lines": lines,
        "exception": next(iter(session.exceptions_needed()), ("", "")),
    }
