"""A session while the enforcer has it in memory."""

import asyncio
import time
from dataclasses import dataclass, field

from quotad.core.session import Session, Step
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.tasks import Worker
from quotad.kernel import systemd
from quotad.kernel.cgroup import CgroupGone
from quotad.kernel.meter import Account
from quotad.kernel.ruleset import Rules
from quotad.policy.network import NetworkPolicy
from quotad.policy.schema import Profile


@dataclass(eq=False, slots=True, weakref_slot=True)
class Held:
    session: Session
    sandboxes: dict[str, Sandbox] = field(default_factory=dict)
    account: Account | None = None
    """None while it has no sandbox."""
    timer: asyncio.TimerHandle | None = None
    idle_wakeups: int = 0
    saved_usage: dict[str, float] = field(default_factory=dict)
    last_pulse: int = 0
    containing: asyncio.Task[list[Step]] | None = None

    @property
    def rules(self) -> Rules:
        return Rules(self.session.effective.network, self.session.effective.observes)

    def firewall_rules(self, sandbox: Sandbox) -> Rules:
        """Kubelet may call a pod on the ports of its probes."""
        rules, pod = self.rules, sandbox.record.pod
        if not (pod and pod.probe_ports):
            return rules
        kubelet = [{"from": address, "ports": pod.probe_ports} for address in pod.probed_from]
        network = {key: getattr(rules.network, key) for key in NetworkPolicy.model_fields}
        network["inbound"] = [*rules.network.inbound, *kubelet]
        return Rules(NetworkPolicy.model_validate(network), rules.observes)

    def has_stirred(self) -> bool:
        """Whether its CPU time or its traffic has changed since the last call. It costs a fifth of `measure`."""
        try:
            cpu = [sandbox.cgroup.read("cpu.stat") for sandbox in self.sandboxes.values()]
        except CgroupGone:
            return True
        before, self.last_pulse = self.last_pulse, hash((*cpu, self.account and self.account.raw()))
        return before != self.last_pulse

    def measure(self) -> bool:
        """Charge what was used since the last call. True if that includes CPU time."""
        session, busy = self.session, False
        for sandbox in self.sandboxes.values():
            for name, amount in sandbox.take_usage().items():
                session.charge(name, amount)
                busy = busy or amount > 0
        self.count_time(time.monotonic())
        if self.account:
            session.used |= self.account.used()
            session.stopped_at |= self.account.stopped_at()
        return busy

    def count_time(self, until: float) -> None:
        """Charge for what was running at the last call, up to a monotonic time, and note what is running now."""
        runs = self.session.posture.hold in {"none", "isolate"}
        gpus = [each.record.gpus for each in self.sandboxes.values() if runs and each.state != "exited"]
        self.session.count_wall_time(until, bool(gpus), None if None in gpus else sum(filter(None, gpus)))

    async def tell_systemd(self, worker: Worker) -> None:
        for sandbox in list(self.sandboxes.values()):
            # A scope ends with its last process, but a pod's slice is there before its first.
            has_unit = sandbox.unit and (sandbox.cgroup.exists if sandbox.record.pod else sandbox.state != "exited")
            if sandbox.unit and has_unit and (assignments := sandbox.news_for_systemd()):
                await worker(systemd.set_properties, sandbox.unit, assignments)

    def obstacle(self, profile: Profile | None = None) -> tuple[str, str] | None:
        """A rule that the profile demands and some sandbox cannot be held to, with the cause."""
        profile = profile or self.session.effective
        for sandbox in () if profile.observes else self.sandboxes.values():
            for found in sandbox.obstacles(profile).items():
                return found
        return None
