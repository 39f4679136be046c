"""The `label_budgets` section: what all sessions with one value of a label may spend together."""

import time
from typing import Annotated, Literal

from pydantic import Field

from quotad.policy.base import AnyCase, Count, Dollars, Identifier, Section

Per = Literal["day", "month"]


def period_of(per: Per, now: float) -> str:
    return time.strftime("%Y-%m-%d" if per == "day" else "%Y-%m", time.gmtime(now))


class LabelBudget(Section):
    """A total for each value of a label, over a day or a month in UTC. With no amount, spend is only counted."""

    label: Identifier
    """Sessions that lack the label share one total."""
    value: Annotated[str, Field(max_length=256)] | None = None
    """For this value alone, in place of the label's entry with no value."""
    per: Annotated[Per, AnyCase]
    """`day` or `month`."""
    api_calls: Count | None = None
    """Calls through the gateway."""
    api_usd: Dollars | None = None
    """Dollars spent through the gateway."""
