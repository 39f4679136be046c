"""Holding the pods of the selected namespaces: at the CNI's gate, on a claim, and when one is found running."""

import hashlib
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from quotad.core.breaker import Input
from quotad.core.budgets import Breach
from quotad.daemon.admission import Claim
from quotad.daemon.custody import Custody
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.revoking import MOST_PER_SESSION, Registration
from quotad.daemon.sandbox import Sandbox
from quotad.errors import BadInput, QuotadError, Refused
from quotad.kernel import links
from quotad.kernel.cgroup import CgroupGone
from quotad.kubernetes.api import Api
from quotad.kubernetes.pods import CREDENTIALS, SESSION, Pod
from quotad.kubernetes.settings import Kubernetes, Name, Namespace
from quotad.policy.addresses import parse_address
from quotad.runtimes import pods
from quotad.runtimes.discovery import Found
from quotad.store.sandbox_record import PodRecord, Runtime

_BY = "kubelet"
_NAMED = TypeAdapter[list[Registration]](Annotated[list[Registration], Field(max_length=MOST_PER_SESSION)])


class GateRequest(BaseModel, extra="forbid"):
    namespace: Name
    name: Name
    uid: Name
    network: Annotated[str, Field(pattern=r"^/proc/\d+/fd/\d+$")]


def _claim_of(pod: Pod, namespace: Namespace) -> Claim:
    try:
        return Claim(session=pod.session_id(), labels=pod.labels_under(namespace), profile=pod.profile_under(namespace))
    except ValidationError:
        raise Refused(f"{SESSION} may have only letters, digits and _ . : @ / -") from None


class Pods:
    def __init__(self, settings: Kubernetes, api: Api, enforcer: Enforcer, custody: Custody) -> None:
        self.sandboxes = {each.record.pod.uid: each for each in enforcer.index.all() if each.record.pod}
        """By uid. A sandbox that was released stays here for as long as its pod does."""
        self._settings = settings
        self._api = api
        self._enforcer = enforcer
        self._custody = custody
        self._worker = enforcer.network.worker

    def _namespace_of(self, pod: Pod) -> Namespace:
        namespace = self._settings.namespace(pod.metadata.namespace)
        assert namespace
        return namespace

    async def _runtime_of(self, pod: Pod) -> Runtime:
        if (name := pod.spec.runtime_class_name) is None:
            return "process"
        found = await self._api.call("GET", f"/apis/node.k8s.io/v1/runtimeclasses/{name}")
        return pods.runtime_of(found["handler"] if found else name)

    async def hold(self, pod: Pod, network: str | None) -> None:
        """Take hold of a pod whose network is that namespace, or else that of its processes."""
        namespace, about = self._namespace_of(pod), pod.metadata
        runtime = await self._runtime_of(pod)
        if (killer := "Kata's shim" if runtime == "vm" else pod.killing_probe()) and not namespace.pause_may_kill:
            raise Refused(
                f"{killer} would turn a pause into a kill; do without it, or have the operator set pause_may_kill "
                f"for {namespace.name}"
            )
        if (cgroup := await self._worker(pods.find_cgroup, self._custody.root, about.uid)) is None:
            raise Refused("kubelet made no cgroup for it; it needs cgroup v2 and cgroupsPerQOS")
        # gVisor has taken the addresses off the link of a pod that is running.
        addresses = [parse_address(each["ip"]) for each in pod.status.pod_ips if network is None]
        found_links, namespace_id = await self._worker(pods.find_links, network, cgroup, addresses)
        record = PodRecord(
            **about.model_dump(include={"namespace", "name", "uid"}),
            is_warm=pod.is_warm,
            probe_ports=pod.probe_ports(),
            probed_from=await self._worker(links.sources_towards, links.addresses_of(found_links)),
        )
        # A pod whose network is made again stays in its session, whatever it has come to say of itself.
        known = self._enforcer.index.by_cgroup.get(cgroup)
        claim = Claim(session=known.record.session) if known else _claim_of(pod, namespace)
        if known:
            known.held.session.check_admits_sandboxes()
        elif network:
            await self._check_may_join(claim, namespace)
        if not (known or pod.is_warm):
            await self._register_credentials(pod, claim)
        found = Found(cgroup, tuple(found_links), runtime, None, pod.gpus(), (namespace_id,), pod=record)
        self.sandboxes[about.uid] = await self._custody.take(claim, found, _BY)

    async def _check_may_join(self, claim: Claim, namespace: Namespace) -> None:
        await self._custody.admission.hear_of(claim)
        session = self._enforcer.store.session(claim.session or "")
        if session and session.chosen_profile not in (None, *namespace.profiles):
            raise Refused(
                f"session {session.id} has the profile {session.chosen_profile}, which pods in {namespace.name} "
                "may no longer choose; use another session"
            )

    def forget(self, uid: str) -> None:
        """One that was deleted by force may still be running, and is held until its cgroup goes."""
        self.sandboxes.pop(uid, None)

    async def catch_up(self, pod: Pod) -> None:
        """Act on what has become of a pod. Raises if it is running and cannot be held."""
        sandbox = self.sandboxes.get(pod.metadata.uid)
        if sandbox and not sandbox.releasing:
            await self._follow(pod, sandbox)
            return
        cgroup = await self._worker(pods.find_cgroup, self._custody.root, pod.metadata.uid)
        if cgroup and pods.is_running(cgroup):
            await self.hold(pod, None)

    async def _follow(self, pod: Pod, sandbox: Sandbox) -> None:
        record, held = sandbox.record, sandbox.held
        assert record.pod
        if pod.metadata.deletion_timestamp:
            # A frozen process cannot run its handler, and kubelet would wait out the grace period for it.
            if held.session.posture.hold == "pause":
                with suppress(CgroupGone):
                    sandbox.cgroup.write("cgroup.kill", 1)
            return
        # Until a pod has its address, the runtime and the CNI are at work in its network namespace.
        is_up = record.runtime == "vm" and bool(pod.status.pod_ips)
        if is_up and await self._worker(pods.has_vmm_outside, record.cgroup, self._custody.root, record.namespaces):
            cause = "the VMM is outside the pod's cgroup; set sandbox_cgroup_only = true in Kata's configuration"
            self._enforcer.move(held, Input.BREACH_TERMINATE, Breach("limits", cause=cause))
        if held.session.posture.cut or (record.pod.is_warm and pod.is_warm):
            return
        try:
            claim = _claim_of(pod, self._namespace_of(pod)) if record.pod.is_warm else Claim(session=record.session)
            if record.pod.is_warm:
                await self._check_may_join(claim, self._namespace_of(pod))
            await self._register_credentials(pod, claim)
            if record.pod.is_warm:
                await self._transfer(sandbox, claim)
        except QuotadError as error:
            # It would be refused if it were starting now. Like an edit, this destroys nothing.
            self._enforcer.move(held, Input.EDIT, Breach("pod", cause=str(error)))

    async def _transfer(self, sandbox: Sandbox, claim: Claim) -> None:
        """Move a pod from its warm pool's session to its claimant's. It is held throughout."""
        enforcer = self._enforcer
        async with enforcer.changing:
            if sandbox.releasing or not sandbox.cgroup.exists:
                return
            old, new = sandbox.held, self._custody.admission.session_for(claim, launched=False)
            enforcer.evaluate(old)
            old.session.check_admits_sandboxes()
            sandbox.prepare(new.session.effective)
            sandbox.check_can_be_held(new.session.effective)
            enforcer.keep(new)
            enforcer.end_signals_of(old, sandbox)
            del old.sandboxes[sandbox.id]
            old.measure()
            assert sandbox.record.pod and new.account
            sandbox.held, sandbox.record.pod.is_warm = new, False
            sandbox.windows.clear()
            self._custody.register(sandbox)
            enforcer.evaluate(new)
            new.account.follow(new.session.position)
            for session in (old.session, new.session):
                enforcer.audit.record("claimed", session, sandbox=sandbox.id, pool=old.session.id, by=_BY)
            await enforcer.reconfigure([new])
            enforcer.forget_if_idle(old)

    async def _register_credentials(self, pod: Pod, claim: Claim) -> None:
        namespace, revoker = self._namespace_of(pod), self._enforcer.tripping.revoker
        try:
            named = _NAMED.validate_json(pod.metadata.annotations.get(CREDENTIALS, "").strip() or "[]")
        except ValidationError:
            example = '[{"issuer": "vault", "type": "lease", "value": "LEASE_ID"}]'
            raise Refused(f"{CREDENTIALS} must be a JSON list such as {example}") from None
        assert claim.session
        for asked in named:
            value = asked.value.get_secret_value().strip()
            if not namespace.may_name(asked.issuer, value):
                raise Refused(f"the node settings do not let pods in {namespace.name} name that credential")
            asked.name = f"{asked.name or 'pod'}@"[-200:] + hashlib.sha256(value.encode()).hexdigest()[:12]
            # A pod that is made again from its template names what the trip has revoked.
            if any(each.name == asked.name for each in self._enforcer.store.credentials(claim.session)):
                continue
            credential = await revoker.admit(claim.session, asked)
            if credential.has_token:
                revoker.discard(credential)
                raise BadInput(f"{asked.issuer} revokes by the token itself, and an annotation is no place for one")
            await self._custody.admission.register_credential(claim, credential, _BY)
