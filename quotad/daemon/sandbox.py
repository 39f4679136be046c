"""A held sandbox's cgroup: what it can enforce, what it has used, and making it match its session."""

import asyncio
import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from quotad.core.breaker import Hold
from quotad.core.signals import Window
from quotad.errors import Unenforceable
from quotad.kernel import disks, limits, systemd
from quotad.kernel.activity import PROBED, Activities, Activity
from quotad.kernel.cgroup import Cgroup, CgroupGone, enable_controllers, offered_controllers
from quotad.kernel.links import addresses_of
from quotad.policy.addresses import Address
from quotad.policy.schema import Profile
from quotad.policy.units import describe
from quotad.store.sandbox_record import SandboxRecord

# Only for annotations, as that module imports this one.
lazy from quotad.daemon.held import Held

SandboxState = Literal["running", "paused", "exited"]

# By rule: the file and the counter that show it being hit.
_HIT_COUNTERS = {"limits.memory": ("memory.events", "oom_kill"), "limits.pids": ("pids.events", "max")}
_GUEST_PIDS = "the guest's processes are invisible to the node, and a limit on the runtime's threads would crash it"
_GUEST_UNSEEN = "what happens inside gVisor or a VM is invisible to the node"
_GUEST_GPUS = "the node cannot see which GPUs the guest has; give their number with --gpus"
_POD_GPUS = "the pod has resource claims, which do not say how many GPUs it gets; ask for them under resources.limits"
_NO_PROBE = "this kernel refused the probe; process_burst needs raw tracepoints, and file_burst BTF and fentry"


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@functools.cache
def _names_in(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Sandbox:
    def __init__(self, held: Held, record: SandboxRecord, cgroup: Cgroup, root: Path) -> None:
        self.id = record.id
        self.held = held
        self.record = record
        self.cgroup = cgroup
        self.unit = systemd.owning_unit(root, record.cgroup)
        self.releasing: asyncio.Task[None] | None = None
        self.resolved_names: dict[Address, str] = {}
        """The name by which it last found each address."""
        self.turn = asyncio.Lock()
        self.holds_under_way = 0
        self.activity: Activity | None = None
        self.unseen: dict[str, str] = {}
        """The totals that cannot be counted for it, with the cause of each."""
        self.windows: dict[str, Window] = {}
        self.levels: dict[str, float] = {}
        """By rule, where each signal stood when it was last read."""
        self.denied = 0
        self.repeats = 0
        self.cores: float = limits.CORES
        """How many it is allowed."""
        self._faults: dict[str, str] = {}
        self._root = root
        self._controllers = _names_in((record.cgroup / "cgroup.controllers").read_text())
        self._disks = disks.disks()
        self._told_systemd: list[str] = []
        self._knobs_touched = dict.fromkeys(record.ceilings.ours)

    @property
    def addresses(self) -> list[Address]:
        return addresses_of(self.record.links)

    @property
    def state(self) -> SandboxState:
        try:
            events = self.cgroup.counters("cgroup.events")
        except CgroupGone:
            return "exited"
        paused = events["frozen"] or (self.record.monitor and self.record.monitor.confirmed_paused)
        return "exited" if not events["populated"] else "paused" if paused else "running"

    @property
    def is_frozen(self) -> bool:
        """Or on its way to being."""
        with suppress(CgroupGone):
            return self.cgroup.read("cgroup.freeze").strip() == "1"
        return False

    def count_activity(self, activities: Activities, account: int) -> None:
        self.activity = activities.open(self.id, self.record.cgroup_id, account)
        self.unseen = dict.fromkeys(activities.refused_probes, _NO_PROBE)
        self.unseen |= dict.fromkeys(PROBED if self.record.runtime != "process" else (), _GUEST_UNSEEN)

    def totals(self) -> dict[str, float]:
        """What signals can watch, as last read."""
        counted = self.activity.totals() if self.activity else {}
        totals = {"cpu_time": 0, **self.record.readings, **counted, "denials": self.denied, "repeats": self.repeats}
        return {name: total for name, total in totals.items() if name not in self.unseen}

    def set_fault(self, rule: str, cause: str | None) -> None:
        """Note an obstacle that only a worker can look for, or that it has gone."""
        self._faults.pop(rule, None)
        self._faults |= {rule: cause} if cause else {}

    def _demands(self, profile: Profile) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each rule of the profile that needs controllers, with those."""
        for rule, controllers in limits.CONTROLLERS_FOR.items():
            section, _, key = rule.partition(".")
            if getattr(getattr(profile, section), key) is not None and not self.is_exempt(rule):
                yield rule, controllers
        if "isolate" in (profile.breaker.action, *(each.action for each in profile.signals.enabled.values())):
            yield "breaker.action", ("cpu",)

    def is_exempt(self, rule: str) -> bool:
        """Whether the rule cannot apply to this sandbox, which is no reason to refuse it."""
        signal = self.held.session.effective.signals.enabled.get(rule)
        return bool(signal and signal.watches in self.unseen) or (
            rule == "limits.pids" and self.record.runtime != "process"
        )

    def prepare(self, profile: Profile) -> None:
        """Get the controllers that the profile needs, if the node has them."""
        needed = {name for _, controllers in self._demands(profile) for name in controllers}
        self._controllers = self._read_controllers()
        if not needed <= self._controllers:
            enable_controllers(self._root, self.record.cgroup, needed)
            self._controllers = self._read_controllers()

    def _read_controllers(self) -> frozenset[str]:
        return _names_in(self.cgroup.read("cgroup.controllers"))

    def configure(self, profile: Profile, hold: Hold) -> list[str]:
        """Prepare and apply. A failure becomes an obstacle of this sandbox's, so that it holds up no other."""
        try:
            self.prepare(profile)
            loosened = self.apply_limits(profile, hold)
        except CgroupGone:
            return []
        except OSError as error:
            self.set_fault("limits", str(error))
            return []
        self.set_fault("limits", None)
        return loosened

    def obstacles(self, profile: Profile) -> dict[str, str]:
        """By rule, why it cannot be enforced here, and the fix."""
        found = dict(self._faults)
        if not profile.limits.disk_space:
            found.pop("limits.disk_space", None)
        if profile.budgets.gpu_time and self.record.gpus is None:
            found["budgets.gpu_time"] = _POD_GPUS if self.record.pod else _GUEST_GPUS
        for rule, controllers in self._demands(profile):
            for name in set(controllers) - self._controllers:
                found[rule] = (
                    f"{self.record.cgroup} cannot be given the {name} controller; move the processes out of its parents"
                    if name in offered_controllers(self._root)
                    else f"cgroup v2 has no {name} controller on this node; boot with "
                    f"systemd.unified_cgroup_hierarchy=1, or remove {rule} from the profile"
                )
        memory = profile.limits.memory
        if memory and (monitor := self.record.monitor) and memory < monitor.memory_needed:
            needed = describe("memory", monitor.memory_needed)
            found["limits.memory"] = (
                f"the guest and {monitor.kind} need {needed}, so the limit would kill them; raise it"
            )
        if memory and "limits.memory" not in found and not profile.observes:
            with suppress(CgroupGone, OSError):
                lowers = memory < limits.read_knob(self.cgroup, "memory.max")
                if lowers and (used := limits.unreclaimable_memory(self.cgroup)) > memory:
                    found["limits.memory"] = (
                        f"the sandbox already uses {describe('memory', used)}, so the limit would kill it; raise it"
                    )
        return found

    def check_can_be_held(self, profile: Profile) -> None:
        for rule, cause in () if profile.observes else self.obstacles(profile).items():
            raise Unenforceable(rule, cause)

    def _wanted_knobs(self, profile: Profile, hold: Hold) -> limits.Knobs:
        values = {} if profile.observes else limits.values_of(profile.limits)
        blocked = self.obstacles(profile)
        if hold == "isolate" and "cpu" in self._controllers:
            values["cpu"] = limits.ISOLATED_CORES
        wanted: limits.Knobs = {}
        for key, value in values.items():
            knobs = limits.knobs_for(key, value, self.cgroup)
            if f"limits.{key}" in blocked:
                # Keep the last limit that could be set.
                ours = self.record.ceilings.ours
                wanted |= {knob: ours[knob] for knob in knobs if knob in ours and self.cgroup.has(knob.split()[0])}
            elif not self.is_exempt(f"limits.{key}"):
                wanted |= knobs
        return wanted

    def apply_limits(self, profile: Profile, hold: Hold) -> list[str]:
        """Returns the settings that someone else had loosened."""
        self._disks = disks.disks()
        wanted = self._wanted_knobs(profile, hold)
        self._knobs_touched |= dict.fromkeys(wanted)
        loosened = self.record.ceilings.apply(self.cgroup, wanted)
        if hold != "isolate":
            self.cores = min(profile.limits.cpu or math.inf, limits.cores_allowed(self.cgroup))
        return loosened

    def has_changed_silently(self) -> bool:
        """The kernel sends no notice of a removed cgroup, a controller that is turned off, or a new disk."""
        with suppress(CgroupGone):
            return self._disks != disks.disks() or self._controllers != self._read_controllers()
        return True

    def news_for_systemd(self) -> list[str]:
        """The unit's properties, if it has a unit and they have changed since the last call."""
        assignments = systemd.properties(self.record.ceilings, self._knobs_touched) if self.unit else []
        changed, self._told_systemd = assignments != self._told_systemd, assignments
        return assignments if changed else []

    def take_usage(self) -> dict[str, float]:
        """What it has used since the last call, for each budget that can be measured."""
        try:
            now: dict[str, float] = {"cpu_time": self.cgroup.cpu_seconds()}
            if {"io", "memory"} <= self._controllers:
                try:
                    now["disk_written"] = disks.bytes_written(self.cgroup)
                except OSError:
                    # A controller was turned off. Its counters start from nothing when it is turned on again.
                    self.record.readings["disk_written"] = 0
        except CgroupGone:
            return {}
        last = self.record.readings
        # Dirty pages that are deleted unwritten make a reading fall. Its highest point is what is charged.
        usage = {name: max(value - last.get(name, value), 0) for name, value in now.items()}
        last |= {name: max(value, last.get(name, value)) for name, value in now.items()}
        return usage

    def take_limit_hits(self) -> dict[str, int]:
        """The limits hit for the first time, or ten times as often as when last reported."""
        news = {}
        for rule, (name, counter) in _HIT_COUNTERS.items():
            if name.partition(".")[0] in self._controllers and self.cgroup.has(name):
                count, before = self.cgroup.counters(name)[counter], self.record.limit_hits.get(rule, 0)
                if count > before and (not before or len(str(count)) > len(str(before))):
                    news[rule] = count
                self.record.limit_hits |= {rule: count} if count else {}
        return news

    def limit_fault(self, profile: Profile, key: str, value: float) -> str | None:
        """Why the cgroup does not hold a limit, if it does not."""
        if self.is_exempt(f"limits.{key}"):
            return _GUEST_PIDS
        for knob, most in () if profile.observes else limits.knobs_for(key, value, self.cgroup).items():
            if not self.cgroup.has(knob.split()[0]) and self.cgroup.exists:
                return f"the cgroup has lost its {knob}"
            if limits.read_knob(self.cgroup, knob) > most:
                return f"{knob} is above the limit"
        return None
