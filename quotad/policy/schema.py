"""The policy file's shape."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from quotad.errors import Refused
from quotad.policy.base import (
    Action,
    AnyCase,
    Cores,
    Count,
    Dollars,
    Duration,
    Identifier,
    NotZero,
    OneOrMany,
    Percent,
    Rate,
    Section,
    Size,
    scalar,
)
from quotad.policy.label_budgets import LabelBudget
from quotad.policy.network import NetworkPolicy
from quotad.policy.rules import Proposals, Tools
from quotad.policy.signals import Signals

_PID_MAX_LIMIT = 4 * 1024 * 1024


def _check_memory(size: int) -> int:
    if size < 1 << 20:
        raise ValueError("no program starts in under 1MiB; write a size such as 512MiB")
    return size


def _check_disk_space(size: int) -> int:
    if size < 1 << 20:
        raise ValueError("a workspace needs at least 1MiB; write a size such as 5GiB")
    return size


def _check_pids(count: int) -> int:
    if count > _PID_MAX_LIMIT:
        raise ValueError(f"the kernel allows at most {_PID_MAX_LIMIT}; to set no limit, leave the key out")
    return count


def _check_version(value: object) -> int:
    if scalar(value) not in {"1", "1.0"}:
        raise ValueError(f"this quotad reads version 1, not {value!r}; write `version: 1`")
    return 1


Labels = Annotated[dict[Identifier, Annotated[str, Field(max_length=256)]], Field(max_length=64)]


class Limits(Section):
    """Ceilings that the kernel holds on each sandbox at every instant. An omitted key sets no limit."""

    cpu: Cores | None = None
    """Cores."""
    memory: Annotated[Size, AfterValidator(_check_memory)] | None = None
    """Memory, with no swap. Past it, the kernel kills a process in the sandbox."""
    pids: Annotated[Count, NotZero, AfterValidator(_check_pids)] | None = None
    """Processes and threads."""
    disk_space: Annotated[Size, AfterValidator(_check_disk_space)] | None = None
    """Space in the sandbox's workspace, with one file for each 16 KiB of it."""
    disk_io: Rate | None = None
    """Read rate and write rate, on each disk."""
    bandwidth: Rate | None = None
    """Network rate, in each direction."""


class Budgets(Section):
    """Totals over a session. Reaching one trips the breaker. An omitted key sets no budget."""

    cpu_time: Duration | None = None
    """CPU time, summed over cores."""
    wall_time: Duration | None = None
    """Time during which any sandbox runs. Paused time does not count."""
    gpu_time: Duration | None = None
    """Each sandbox's running time, times the GPUs assigned to it."""
    disk_written: Annotated[Size, NotZero] | None = None
    """Bytes written to disk, or waiting in memory to be."""
    network_sent: Size | None = None
    """Bytes sent, headers included."""
    network_received: Size | None = None
    """Bytes received on flows that the sandbox opened, headers included."""
    connections: Count | None = None
    """New outbound flows, denied ones included."""
    api_calls: Count | None = None
    """Calls through the gateway."""
    api_usd: Dollars | None = None
    """Dollars spent through the gateway."""
    tool_calls: Count | None = None
    """Tool calls that the hook lets through."""


class GatewayPolicy(Section):
    """Which paid APIs a session may call."""

    upstreams: Annotated[tuple[Annotated[Identifier, AnyCase], ...], OneOrMany] = ()
    """Their names in the node settings. Omitted: none."""


class Breaker(Section):
    """What happens when a budget is reached."""

    action: Action = "pause"
    """Each cuts the network. `pause` freezes, `isolate` leaves 1% of a core, `terminate` kills."""
    warn_at: Percent = 0.8
    """Record a warning at this share of a budget."""
    terminate_after: Duration | None = None
    """Terminate a session that has been tripped this long. Omitted: never."""


class Profile(Section):
    """What the sessions that it matches are held to."""

    name: Identifier
    """Shown in `status`, and chosen by `--profile`."""
    match: Labels = {}
    """Labels that a session must all have. Omitted: any session."""
    mode: Annotated[Literal["enforce", "observe"], AnyCase] = "enforce"
    """`observe` records what would have happened. Only metadata addresses stay blocked."""
    on_daemon_loss: Annotated[Literal["cut", "continue"], AnyCase] = "cut"
    """Whether the kernel cuts the network once the daemon's lease lapses."""
    limits: Limits = Limits()
    budgets: Budgets = Budgets()
    network: NetworkPolicy = NetworkPolicy()
    gateway: GatewayPolicy = GatewayPolicy()
    proposals: Proposals = Proposals()
    tools: Tools = Tools()
    signals: Signals = Signals()
    breaker: Breaker = Breaker()

    @property
    def observes(self) -> bool:
        return self.mode == "observe"

    @cached_property
    def written(self) -> dict[str, Any]:
        """Each session is stored with it. Do not change it."""
        return self.as_written()


class Misplaced(ValueError):
    """A fault found by comparing profiles, with the path of the one to change."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class Policy(Section):
    """A quotad policy."""

    version: Annotated[Literal[1], BeforeValidator(_check_version)]
    """Always 1."""
    profiles: Annotated[tuple[Profile, ...], Field(max_length=256)]
    """A session gets the first profile that matches its labels. If none does, it is refused."""
    label_budgets: Annotated[tuple[LabelBudget, ...], OneOrMany] = ()
    """Budgets that sessions share."""

    @model_validator(mode="after")
    def _check_label_budgets(self) -> Self:
        seen = set()
        for index, each in enumerate(self.label_budgets):
            if (subject := (each.label, each.value, each.per)) in seen:
                raise Misplaced(
                    f"{each.label} already has this entry for a {each.per}; keep one", "label_budgets", index
                )
            seen.add(subject)
        return self

    def label_budgets_for(self, labels: Mapping[str, str]) -> list[tuple[LabelBudget, str]]:
        """Each with the value that the labels have for it."""
        found = {}
        for each in self.label_budgets:
            value = labels.get(each.label, "")
            if each.value == value or (each.value is None and (each.label, each.per) not in found):
                found[each.label, each.per] = each, value
        return list(found.values())

    @model_validator(mode="after")
    def _check_profiles(self) -> Self:
        if not self.profiles:
            raise Misplaced("there are no profiles; add one, such as `- name: default`", "profiles")
        for index, profile in enumerate(self.profiles):
            for earlier in self.profiles[:index]:
                if earlier.name == profile.name:
                    raise Misplaced(f"two profiles are named {profile.name}; rename one", "profiles", index)
                # One with no `match` can still be chosen by name.
                if profile.match and earlier.match.items() <= profile.match.items():
                    raise Misplaced(
                        f"{profile.name} can never match, as {earlier.name} takes its sessions first; "
                        f"move it above {earlier.name}",
                        "profiles",
                        index,
                    )
        return self

    def select(self, labels: Mapping[str, str], name: str | None = None) -> Profile:
        """The profile of that name, or else the first that matches the labels."""
        for profile in self.profiles:
            if profile.name == name or (name is None and profile.match.items() <= labels.items()):
                return profile
        known = ", ".join(profile.name for profile in self.profiles)
        wanted = f"is named {name!r}" if name else f"matches the labels {dict(labels)}"
        raise Refused(f"no profile {wanted}; choose one of {known} with --profile or --label")
