"""The daemon as one of a cluster's nodes: following its pods, and keeping the CNI's gate.

Only the kernel ever says that a pod has ended, so an API server that is down or wrong releases nothing.
"""

import asyncio
import time
from contextlib import suppress

from aiohttp import web

from quotad.core.session import Session
from quotad.daemon import pod_status
from quotad.daemon.api import body_of
from quotad.daemon.custody import Custody
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.pods import GateRequest, Pods
from quotad.daemon.settings import Settings
from quotad.daemon.tasks import every, spawn
from quotad.errors import QuotadError, Refused
from quotad.kubernetes import cni_config, cni_runtime, release
from quotad.kubernetes.api import Api, Object
from quotad.kubernetes.pods import Pod
from quotad.outbound.retrying import Lane, Unavailable

_RETRY_SECONDS = 2
_GATE_CHECK_SECONDS = 1
_NO_CNI = "the node has no CNI configuration yet"


class Cluster:
    def __init__(self, settings: Settings, enforcer: Enforcer, custody: Custody) -> None:
        assert settings.kubernetes
        self._settings, self._kubernetes, self._node = settings, settings.kubernetes, settings.node_name
        self._enforcer = enforcer
        self._api = Api()
        self._holder = Pods(self._kubernetes, self._api, enforcer, custody)
        self._release = release.Release(self._api, self._kubernetes.release) if self._kubernetes.release else None
        self._pods: dict[str, Pod] = {}
        self._stale: dict[str, bool] = {}
        """The pods that are being brought up to date, and whether each has changed again since."""
        self._unheld: dict[str, str] = {}
        self._gate_fault: str | None = _NO_CNI
        self._listed: tuple[bool, float] | None = None
        self._reported: list[str] | None = None
        self._api_fault: str | None = None
        enforcer.audit.listeners.append(self._session_changed)

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/pods", self._gate)]

    async def start(self) -> None:
        await asyncio.to_thread(cni_runtime.install, self._kubernetes.cni_bin_dir)
        await self._keep_gate()
        spawn(every(_GATE_CHECK_SECONDS, self._keep_gate))
        spawn(every(_GATE_CHECK_SECONDS, self._keep_listed))
        spawn(self._follow_pods())

    def faults(self) -> list[str]:
        unlisted = self._release and not self._listed and "the node is not yet on the roster of guarded nodes"
        return [fault for fault in (self._gate_fault, unlisted) if fault]

    def warnings(self) -> list[str]:
        return [*filter(None, [self._api_fault]), *self._unheld.values()]

    async def _gate(self, request: web.Request) -> web.Response:
        asked = await body_of(request, GateRequest)
        try:
            if self._kubernetes.namespace(asked.namespace):
                await self._holder.hold(self._pods.get(asked.uid) or await self._fetch(asked), asked.network)
                self._touch(asked.uid)
        except Unavailable as error:
            raise Refused(str(error)) from None
        return web.json_response({})

    async def _fetch(self, asked: GateRequest) -> Pod:
        """Kubelet can hear of a pod before quotad does."""
        found = await self._api.call("GET", f"/api/v1/namespaces/{asked.namespace}/pods/{asked.name}")
        if found is None or found["metadata"]["uid"] != asked.uid:
            raise Refused("the API server does not have it")
        return Pod.model_validate(found)

    async def _keep_gate(self) -> None:
        try:
            if not (self._kubernetes.cni_bin_dir / cni_runtime.NAME).exists():
                await asyncio.to_thread(cni_runtime.install, self._kubernetes.cni_bin_dir)
            in_place = await self._enforcer.network.janitor(cni_config.keep, self._kubernetes, self._settings.socket)
            self._gate_fault = None if in_place else _NO_CNI
        except (Refused, OSError) as error:
            self._gate_fault = str(error)
        causes = [cause for cause in (self._gate_fault, *self._unheld.values()) if cause and cause != _NO_CNI]
        if causes != self._reported:
            self._reported = causes
            self._enforcer.audit.record("pods_unguarded" if causes else "pods_guarded", cause="\n".join(causes) or None)

    async def _keep_listed(self) -> None:
        guarded, (was_guarded, since) = self._gate_fault is None, self._listed or (None, 0)
        if self._release and (guarded != was_guarded or time.monotonic() - since > release.RENEW_AFTER):
            roster = self._release
            await Lane().until_taken(lambda: roster.list_node(self._node, guarded))
            self._listed = guarded, time.monotonic()

    async def _follow_pods(self) -> None:
        while True:
            try:
                listed, version = await self._api.pods_on(self._node)
                self._api_fault = None
                for uid in {*self._pods, *self._holder.sandboxes} - {each["metadata"]["uid"] for each in listed}:
                    self._forget(uid)
                for each in listed:
                    self._pod_changed("ADDED", each)
                await self._api.watch_pods(self._node, version, self._pod_changed)
            except Unavailable as error:
                self._api_fault = f"{error}, so new pods may have to wait"
            await asyncio.sleep(_RETRY_SECONDS)

    def _pod_changed(self, change: str, found: Object) -> None:
        uid = found["metadata"]["uid"]
        if change == "DELETED":
            self._forget(uid)
        elif self._kubernetes.namespace(found["metadata"]["namespace"]):
            self._pods[uid] = Pod.model_validate(found)
            self._touch(uid)

    def _forget(self, uid: str) -> None:
        for known in (self._pods, self._unheld):
            known.pop(uid, None)
        self._holder.forget(uid)

    def _session_changed(self, session: Session) -> None:
        held = self._enforcer.held.get(session.id)
        for sandbox in held.sandboxes.values() if held else ():
            if sandbox.record.pod:
                self._touch(sandbox.record.pod.uid)

    def _touch(self, uid: str) -> None:
        if uid not in self._stale:
            spawn(self._bring_up_to_date(uid))
        self._stale[uid] = True

    async def _bring_up_to_date(self, uid: str) -> None:
        try:
            while self._stale[uid] and (pod := self._pods.get(uid)):
                self._stale[uid] = False
                with suppress(Unavailable):
                    await self._reconcile(pod)
                    if uid not in self._unheld:
                        continue
                self._stale[uid] = True
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._stale[uid]

    async def _reconcile(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        try:
            await self._holder.catch_up(pod)
        except QuotadError as error:
            self._unheld |= {uid: f"pod {pod} is running unheld: {error}"} if uid in self._pods else {}
            await pod_status.show(self._api, self._node, pod, pod_status.of_unheld(str(error)))
            return
        self._unheld.pop(uid, None)
        if (sandbox := self._holder.sandboxes.get(uid)) and (held := self._enforcer.find(sandbox.record.session)):
            # Only what has been read back is shown.
            if held.containing:
                await asyncio.wait([held.containing])
            await pod_status.show(self._api, self._node, pod, pod_status.of_session(held.session))
