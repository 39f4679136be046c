"""One agent's job: its totals, its exceptions and its breaker."""

import json
from functools import cached_property, lru_cache
from typing import Any, Literal

from pydantic import BaseModel, field_serializer, field_validator

from quotad.core import breaker, budgets
from quotad.core.breaker import Input, Position, Posture
from quotad.core.budgets import Breach
from quotad.core.evidence import Evidence
from quotad.core.overrides import Override, apply_overrides
from quotad.core.signals import Firing
from quotad.errors import Refused
from quotad.policy.schema import Profile
from quotad.policy.units import describe, describe_breach, spell

SUPERSEDED = "a later command came first"


class Step(BaseModel):
    """One act of containment, and what reading it back showed."""

    step: str
    result: Literal["done", "failed"]
    sandbox: str | None = None
    detail: str | None = None
    seconds: float
    """From the decision to the read-back."""


class Trip(BaseModel):
    rule: str
    limit: float | None
    used: float | None
    cause: str | None
    action: breaker.Hold
    at: float
    grace: float | None = None
    """`terminate_after` as it was at the trip. A later policy can lengthen it, but not shorten it."""
    steps: list[Step] = []
    by_edit: bool = False
    line: str | None = None
    """Where the rule stood, as FILE:LINE."""
    repeats: int = 0
    """Sandboxes that were refused because of it."""
    evidence: Evidence | None = None
    origin: str | None = None
    """The node where it happened, if that is another."""
    later_rules: list[str] = []
    """Those that the session broke afterwards, while it was isolated."""

    def is_answer_to(self, rule: str) -> bool:
        return rule == self.rule or rule in self.later_rules

    def failed_steps(self) -> list[Step]:
        """Those that no later step has made good."""
        latest = {step.sandbox: step for step in self.steps}
        return [step for step in latest.values() if step.result == "failed" and step.detail != SUPERSEDED]

    def describe(self) -> str:
        return describe_breach(self.rule, self.limit, self.used, self.cause)

    def outcome(self) -> str:
        """What became of the session, to follow its name."""
        if self.failed_steps():
            return f"MAY NOT BE CONTAINED after {self.describe()}"
        return f"was {self.action}d by {self.describe()}"


@lru_cache(maxsize=64)
def _shared_profile(text: str) -> Profile:
    """A thousand stored sessions have only a few profiles between them."""
    return Profile.model_validate(json.loads(text))


class Session(BaseModel, cache_strings="keys"):
    id: str
    labels: dict[str, str] = {}
    chosen_profile: str | None = None
    """The launcher's `--profile`. Without it, each policy is matched against the labels afresh."""
    profile: Profile
    policy_sha256: str
    opened_at: float
    closes_when_idle: bool = False
    is_canary: bool = False
    """A drill's. It has a profile of its own, and reaches neither the audit trail nor any receiver."""
    position: Position = Position.RUNNING
    trip: Trip | None = None
    trips: int = 0
    signals: list[Firing] = []
    overrides: list[Override] = []
    used: dict[str, float] = dict.fromkeys(budgets.CHECKED_FIRST, 0)
    """Only what could be measured, on all nodes."""
    elsewhere: dict[str, float] = {}
    """The part of it that other nodes have told of."""
    serial: int = 0
    shared_as: str = ""
    """Its row in a fleet's database as last seen, and a digest of how it stood here then."""
    wall_counted_to: float | None = None
    """The monotonic time up to which `wall_time` is charged; None while nothing runs."""
    gpus_running: int | None = None
    """As of then. None if it cannot be known."""
    stopped_at: dict[str, float] = {}
    warned_at: dict[str, float] = {}
    observed_at: dict[str, float] = {}
    """For these three: by budget, the limit at which it happened. A new limit arms it again."""

    @field_validator("profile", mode="before")
    @classmethod
    def _read_profile(cls, given: object) -> object:
        return _shared_profile(json.dumps(given)) if isinstance(given, dict) else given

    @field_serializer("profile")
    def _write_profile(self, profile: Profile) -> dict[str, Any]:
        return profile.written

    @property
    def posture(self) -> Posture:
        return breaker.POSTURE[self.position]

    @cached_property
    def effective(self) -> Profile:
        """The profile with the overrides applied."""
        return apply_overrides(self.profile, self.overrides)

    def _forget_effective(self) -> None:
        for name in ("effective", "limits"):
            vars(self).pop(name, None)

    @cached_property
    def limits(self) -> dict[str, float]:
        return budgets.limits_of(self.effective.budgets)

    def set_profile(self, profile: Profile, policy_sha256: str) -> None:
        self.profile, self.policy_sha256 = profile, policy_sha256
        self._forget_effective()

    def add_override(self, override: Override) -> None:
        self.set_overrides([*(each for each in self.overrides if not override.replaces(each)), override])

    def set_overrides(self, overrides: list[Override]) -> None:
        """Raises, and changes nothing, if one does not apply."""
        apply_overrides(self.profile, overrides)
        self.overrides = overrides
        self._forget_effective()

    def expire_overrides(self, now: float) -> list[Override]:
        expired = [each for each in self.overrides if each.expires_at <= now]
        if expired:
            self.overrides = [each for each in self.overrides if each.expires_at > now]
            self._forget_effective()
        return expired

    def charge(self, name: str, amount: float) -> None:
        self.used[name] = self.used.get(name, 0) + max(amount, 0)

    def count_elsewhere(self, totals: dict[str, float]) -> None:
        for name, total in totals.items():
            self.charge(name, total - self.elsewhere.get(name, 0))
            self.elsewhere[name] = max(total, self.elsewhere.get(name, 0))

    def count_wall_time(self, monotonic: float, running: bool, gpus: int | None = None) -> None:
        """Charge the time since the last call for what was running then, and note what is now."""
        elapsed = monotonic - self.wall_counted_to if self.wall_counted_to is not None else 0
        self.charge("wall_time", elapsed)
        if self.gpus_running is not None or (running and gpus is not None):
            self.charge("gpu_time", elapsed * (self.gpus_running or 0))
        self.wall_counted_to, self.gpus_running = (monotonic, gpus) if running else (None, None)

    def breaches(self) -> list[Breach]:
        return budgets.breaches(self.limits, self.used, self.stopped_at)

    def next_marks(self) -> dict[str, float]:
        """For each budget, the total at which something is next due: its warning, then its limit."""
        share = self.effective.breaker.warn_at
        return {
            name: limit if self.warned_at.get(name) == limit else limit * share for name, limit in self.limits.items()
        }

    def take_warnings(self) -> list[Breach]:
        """The budgets that have newly reached `warn_at`."""
        limits = self.limits
        due = [
            name
            for name, mark in self.next_marks().items()
            if self.warned_at.get(name) != limits[name] and self.used.get(name, 0) >= mark > 0
        ]
        self.warned_at |= {name: limits[name] for name in due}
        return [Breach(f"budgets.{name}", limits[name], self.used[name]) for name in due]

    def take_observations(self) -> list[Breach]:
        """The budgets that would newly have tripped an enforced session."""
        fresh = [breach for breach in self.breaches() if self.observed_at.get(breach.rule) != breach.limit]
        self.observed_at |= {breach.rule: breach.limit or 0 for breach in fresh}
        return fresh

    def check_admits_sandboxes(self) -> None:
        if self.position is Position.CLOSED:
            raise Refused(f"session {self.id} is closed; start the job under a new session id")
        if self.position is not Position.RUNNING:
            why = f"tripped by {self.trip.rule}" if self.trip else "paused"
            raise Refused(f"session {self.id} is {why}; see `quotad explain {self.id}`, then `quotad resume`")
        self.check_within_budgets()

    def check_within_budgets(self) -> None:
        for breach in [] if self.effective.observes else self.breaches():
            raise Refused(
                f"{breach.rule} is exhausted ({describe(breach.rule, breach.used or 0)} of "
                f"{describe(breach.rule, breach.limit or 0)}); raise it first: "
                f"quotad override {self.id} {breach.rule} VALUE --ttl 1h --reason TEXT"
            )

    def move(self, given: Input, now: float, breach: Breach | None = None) -> bool:
        """Give the breaker an input. True if that changed its position."""
        if self.position is Position.ISOLATED and self.trip and breach:
            # Each rule acts once, so a policy that later gives it a harsher action destroys nothing.
            if self.trip.is_answer_to(breach.rule):
                return False
            self.trip.later_rules.append(breach.rule)
        position = breaker.move(self.position, given)
        if given is Input.RESUME:
            self.check_within_budgets()
            self.trip = None
        if position is self.position:
            return False
        self.position = position
        if self.posture.state == "tripped":
            if self.trip is None:
                breach = breach or Breach("manual")
                self.trips += 1
                self.trip = Trip(
                    **vars(breach),
                    action=self.posture.hold,
                    at=now,
                    by_edit=given is Input.EDIT,
                    grace=self.effective.breaker.terminate_after,
                )
            self.trip.action = self.posture.hold
        return True

    def exceptions_needed(self) -> list[tuple[str, str]]:
        """Each rule that would stop it again, with a value to start from."""
        spent = [] if self.effective.observes else self.breaches()
        needed = [(each.rule, spell(each.rule, 2 * max(each.limit or 0, each.used or 0, 1))) for each in spent]
        return needed + ([(self.trip.rule, "off")] if self.trip and self.trip.rule.startswith("signals.") else [])

    def next_commands(self) -> list[str]:
        """The ways in which a person can settle a trip or a pause."""
        if self.position in (Position.RUNNING, Position.CLOSED):
            return []
        exceptions = map(" ".join, self.exceptions_needed())
        return [
            *(f"quotad override {self.id} {exception} --ttl 2h --reason TEXT" for exception in exceptions),
            f"quotad resume {self.id} --reason TEXT",
            f"quotad close {self.id} --reason TEXT",
        ]

    def grace_ends_at(self) -> float | None:
        grace = self.effective.breaker.terminate_after
        if self.trip and self.trip.grace and grace and breaker.reacts_to(self.position, Input.GRACE_OVER):
            return self.trip.at + max(self.trip.grace, grace)
        return None

    def next_appointment(self) -> float | None:
        """When an override expires or the grace period ends, whichever is first."""
        times = [self.grace_ends_at(), *(override.expires_at for override in self.overrides)]
        return min((time for time in times if time is not None), default=None)
