"""The `kubernetes` section of the node settings: which pods are held, and what their authors may choose."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from quotad.errors import BadInput, Refused
from quotad.policy.base import AnyCase, Identifier, OneOrMany, Section
from quotad.policy.schema import Labels, Policy

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$"), AnyCase]


class Namespace(Section):
    name: Name
    labels: Labels = {}
    """Given to each of its sessions, beside `namespace`."""
    pod_labels: Annotated[tuple[Identifier, ...], OneOrMany] = ()
    """The keys of the pod's own labels that its session gets too."""
    profiles: Annotated[tuple[Identifier, ...], OneOrMany] = ()
    """Those that a pod may ask for."""
    credentials: dict[Identifier, Annotated[tuple[str, ...], OneOrMany]] = {}
    """By issuer, patterns of the credentials that a pod may name."""
    pause_may_kill: bool = False
    warm_pools: bool = False
    """Whether to believe a pod that says it is in a warm pool, which any pod's author can."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: object) -> object:
        return {"name": given} if isinstance(given, str) else given

    def check_against(self, policy: Policy) -> None:
        """Refuse a policy under which a pod here could get no profile."""
        try:
            for name in self.profiles if self.pod_labels else (None, *self.profiles):
                policy.select(self.labels | {"namespace": self.name}, name)
        except Refused as error:
            raise BadInput(f"namespace {self.name}: {str(error).partition(';')[0]}; add one to the policy") from None

    def may_name(self, issuer: str, value: str) -> bool:
        return ".." not in value and any(fnmatchcase(value, pattern) for pattern in self.credentials.get(issuer, ()))


class Kubernetes(Section):
    namespaces: Annotated[tuple[Namespace, ...], OneOrMany]
    cluster_domain: Name = "cluster.local"
    cni_conf_dir: Path = Path("/etc/cni/net.d")
    cni_bin_dir: Path = Path("/opt/cni/bin")
    release: Name | None = None
    """The name of the chart's DaemonSet, in the daemon's own namespace."""
    keep_state: bool = False
    """Whether an uninstall of the chart leaves the state folder."""

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        for each in self.namespaces:
            if self.namespace(each.name) is not each:
                raise ValueError(f"the namespace {each.name} is listed twice; keep one")
        return self

    def namespace(self, name: str) -> Namespace | None:
        return next((each for each in self.namespaces if each.name == name), None)
