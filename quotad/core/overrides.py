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
    for override in overrides:
        if override.rule not in RULES:
            raise BadInput(f"{override.rule!r} cannot be overridden; use one of {', '.join(RULES)}")
        name, _, key = override.rule.partition(".")
        section = getattr(profile, name)
        values: dict[str, Any] = section.as_written()
        if name == "signals":
            values[key] |= {"enabled": False} if override.value.lower() == "off" else {"above": override.value}
        else:
            values[key] = [*values[key], override.value] if name == "network" else override.value
        try:
            profile = profile.model_copy(update={name: type(section).model_validate(values)})
        except ValidationError as error:
            raise BadInput(f"{override.rule}: {explain_problem(error.errors()[0], type(section))[1]}") from None
    return profile
