"""A person's exceptions, and the profile that results from them."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ValidationError

from quotad.errors import BadInput
from quotad.policy.document import explain_problem
from quotad.policy.schema import Budgets, Limits, Profile
from quotad.policy.signals import Signals

RULES = (
    *(f"limits.{key}" for key in Limits.model_fields),
    *(f"budgets.{key}" for key in Budgets.model_fields),
    *(f"signals.{key}" for key in Signals.model_fields),
    "network.allow",
    "network.allow_private",
)
LONGEST_TTL = 30 * 86400


class Override(BaseModel, frozen=True):
    rule: str
    value: str
    reason: str
    by: str
    expires_at: float

    def replaces(self, other: Override) -> bool:
        """A limit or budget has one override at a time; destinations add up."""
        return self.rule == other.rule and (self.value == other.value or not self.rule.startswith("network."))


def apply_overrides(profile: Profile, overrides: Iterable[Override]) -> Profile:
    """Each section is validated once, however many overrides it has."""
    sections: dict[str, dict[str, Any]] = {}
    last_rule: dict[str, str] = {}
    for override in overrides:
        if override.rule not in RULES:
            raise BadInput(f"{override.rule!r} cannot be overridden; use one of {', '.join(RULES)}")
        name, _, key = override.rule.partition(".")
        if name not in sections:
            sections[name] = getattr(profile, name).as_written()
        values, last_rule[name] = sections[name], override.rule
        if name == "network":
            values[key].append(override.value)
        elif name == "signals":
            values[key] |= {"enabled": False} if override.value.lower() == "off" else {"above": override.value}
        else:
            values[key] = override.value
    for name, values in sections.items():
        kind = type(getattr(profile, name))
        try:
            profile = profile.model_copy(update={name: kind.model_validate(values)})
        except ValidationError as error:
            # The earlier ones were checked when they were added.
            raise BadInput(f"{last_rule[name]}: {explain_problem(error.errors()[0], kind)[1]}") from None
    return profile
