"""What quotad reads of a pod. Its author wrote nearly all of it, so nothing here may loosen what the operator set."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from quotad.errors import Refused
from quotad.kubernetes.settings import Namespace

SESSION, PROFILE, CREDENTIALS = "quotad.session", "quotad.profile", "quotad.credentials"
_WARM, _CLAIMED = "agents.x-k8s.io/warm-pool-sandbox", "agents.x-k8s.io/claim-uid"
# Passed through to Kata, NVIDIA's are `pgpu`, or named after their model.
_GPU = re.compile(r"[\w.-]+/(p?gpu|gpu\.shared|mig-[\w.]+)|nvidia\.com/[A-Z][\w.-]*|gpu\.intel\.com/(i915|xe)")
_JOBS = ("Job", "Sandbox")
_LONGEST_ID = 253


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Owner(_Part):
    kind: str
    name: str


class Metadata(_Part):
    namespace: str
    name: str
    uid: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Owner] = []
    deletion_timestamp: str | None = None


class Container(_Part):
    name: str
    restart_policy: str | None = None
    ports: list[dict[str, Any]] = []
    resources: dict[str, Any] = {}
    lifecycle: dict[str, Any] = {}
    readiness_probe: dict[str, Any] = {}
    liveness_probe: dict[str, Any] = {}
    startup_probe: dict[str, Any] = {}

    @property
    def gpus(self) -> int:
        amounts = [amount for name, amount in self.resources.get("limits", {}).items() if _GPU.fullmatch(name)]
        return sum(int(amount.replace("k", "000")) for amount in amounts)

    def ports_that_kubelet_calls(self) -> Iterator[int]:
        named = {each.get("name"): each["containerPort"] for each in self.ports}
        hooks = [self.lifecycle.get(name, {}) for name in ("postStart", "preStop")]
        for handler in (self.readiness_probe, self.liveness_probe, self.startup_probe, *hooks):
            for kind in handler.keys() & {"httpGet", "tcpSocket", "grpc"}:
                if isinstance(port := named.get(handler[kind]["port"], handler[kind]["port"]), int):
                    yield port


class Spec(_Part):
    containers: list[Container]
    init_containers: list[Container] = []
    runtime_class_name: str | None = None
    resource_claims: list[Any] = []


class Condition(_Part):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class Status(_Part):
    phase: str = "Pending"
    conditions: list[Condition] = []
    pod_ips: list[dict[str, str]] = Field([], alias="podIPs")


class Pod(_Part):
    metadata: Metadata
    spec: Spec
    status: Status = Status()

    def __str__(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"

    @property
    def is_over(self) -> bool:
        return self.status.phase in {"Succeeded", "Failed"}

    @property
    def is_warm(self) -> bool:
        """It waits in one of agent-sandbox's warm pools."""
        return _WARM in self.metadata.labels and _CLAIMED not in self.metadata.labels

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.status.conditions if each.type == kind), None)

    def session_id(self) -> str:
        """By name and not by uid, so that a pod which is made again continues its totals."""
        about = self.metadata
        owners = [f"{each.kind.lower()}/{each.name}" for each in about.owner_references if each.kind in _JOBS]
        own = about.annotations.get(SESSION, "").strip() or next(iter(owners), f"pod/{about.name}")
        whole = f"{about.namespace}/{f'warm/{about.name}' if self.is_warm else own}"
        if len(whole) <= _LONGEST_ID:
            return whole
        return f"{whole[: _LONGEST_ID - 17]}-{hashlib.sha256(whole.encode()).hexdigest()[:16]}"

    def labels_under(self, namespace: Namespace) -> dict[str, str]:
        if self.is_warm and not namespace.warm_pools:
            raise Refused(f"it is in a warm pool; have the operator set warm_pools for {namespace.name}")
        own = {key: value for key, value in self.metadata.labels.items() if key in namespace.pod_labels}
        return own | namespace.labels | {"namespace": namespace.name} | ({"warm_pool": "true"} if self.is_warm else {})

    def profile_under(self, namespace: Namespace) -> str | None:
        asked = self.metadata.annotations.get(PROFILE, "").strip()
        if asked and asked not in namespace.profiles:
            allowed = f"use one of {', '.join(namespace.profiles)}" if namespace.profiles else f"remove {PROFILE}"
            raise Refused(f"pods in {namespace.name} may not choose the profile {asked[:64]!r}; {allowed}")
        return asked or None

    def gpus(self) -> int | None:
        """The most that it has at once. None if it claims devices, which may or may not be GPUs."""
        sidecars = sum(each.gpus for each in self.spec.init_containers if each.restart_policy == "Always")
        in_turn = [each.gpus for each in self.spec.init_containers if each.restart_policy != "Always"]
        most = sidecars + max([sum(each.gpus for each in self.spec.containers), *in_turn])
        return None if self.spec.resource_claims else most

    def probe_ports(self) -> tuple[int, ...]:
        containers = (*self.spec.containers, *self.spec.init_containers)
        return tuple(sorted({*each.ports_that_kubelet_calls() for each in containers}))

    def killing_probe(self) -> str | None:
        """One that has kubelet kill a container which does not answer."""
        for each in (*self.spec.containers, *self.spec.init_containers):
            if each.liveness_probe or each.startup_probe:
                return f"the {'liveness' if each.liveness_probe else 'startup'} probe of {each.name}"
        return None
