"""What every action has: a check of its parameters, and a description for whoever approves it."""

from dataclasses import dataclass, field
from typing import Any, Protocol

Parameters = dict[str, Any]


@dataclass(frozen=True)
class Description:
    sentence: str
    target: str
    risky: dict[str, str] = field(default_factory=dict)
    """The parameters to look at twice."""
    data_sent: dict[str, str] = field(default_factory=dict)
    cost: str = "nothing"
    reversible: bool = False


class Action(Protocol):
    def check(self, given: Parameters) -> Parameters:
        """The parameters as they will be used. Raises pydantic's ValidationError, or BadInput."""

    def describe(self, parameters: Parameters) -> Description: ...

    def fields(self, parameters: Parameters) -> Parameters:
        """What the policy's rules see: `amount`, `recipient` and `zone`."""


def as_text(parameters: Parameters) -> dict[str, str]:
    def text(value: object) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return ", ".join(map(text, value)) if isinstance(value, list) else str(value)

    return {name: text(value) for name, value in parameters.items()}
