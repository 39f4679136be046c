"""/healthz, /readyz and /metrics."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from quotad import __version__
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.metrics import Metrics
from quotad.daemon.reloading import PolicyFile
from quotad.errors import Refused


class Health:
    def __init__(self, enforcer: Enforcer, metrics: Metrics, file: PolicyFile | None) -> None:
        self._enforcer = enforcer
        self._metrics = metrics
        self._file = file
        self.more_faults: list[Callable[[], list[str]]] = []
        self.more_warnings: list[Callable[[], list[str]]] = []
        """These leave the node ready."""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self._alive),
            web.get("/readyz", self._ready),
            web.get("/metrics", self._expose),
        ]

    async def listen(self, host: str, port: int) -> None:
        app = web.Application()
        app.add_routes(self.routes())
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise Refused(
                f"cannot serve metrics: {error.strerror}; set QUOTAD_METRICS_LISTEN to a free port, or off"
            ) from None

    def _faults(self) -> list[str]:
        """Why a new sandbox might be refused or cut off."""
        network = self._enforcer.network
        faults = [
            self._enforcer.store.failure,
            None if network.edge.connected else "the edge is not running, so sandboxes cannot use names",
            "the nftables table is being repaired" if network.firewall_damaged else None,
            *(fault for find in self.more_faults for fault in find()),
        ]
        return [fault for fault in faults if fault]

    def _policy_error(self) -> str | None:
        return self._file.error if self._file else None

    def _outbox(self) -> dict[tuple[str, str], list[float]]:
        """By kind and destination, since when each message has been waiting."""
        pager, revoker = self._enforcer.tripping.pager, self._enforcer.tripping.revoker
        waiting: dict[tuple[str, str], list[float]] = {("alert", name): [] for name in pager.lanes}
        waiting |= {("revocation", name): [] for name in revoker.lanes}
        for (_, receiver), since in pager.unsent.items():
            waiting["alert", receiver].append(since)
        for credential in revoker.outstanding():
            waiting.setdefault(("revocation", credential.issuer), []).append(credential.due_at or 0)
        return waiting

    def _stuck(self) -> list[str]:
        tripping = self._enforcer.tripping
        lanes = {"alert": tripping.pager.lanes, "revocation": tripping.revoker.lanes}
        return [
            f"{kind}s waiting for {name}: {len(times)} ({lane.failure})"
            for (kind, name), times in self._outbox().items()
            if times and (lane := lanes[kind].get(name)) and lane.failure
        ]

    def report(self) -> dict[str, Any]:
        return {
            "version": __version__,
            "policy_sha256": self._enforcer.policy.sha256,
            "policy_error": self._policy_error(),
            "faults": self._faults() + self._stuck() + [*find() for find in self.more_warnings],
        }

    async def _alive(self, _request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, _request: web.Request) -> web.Response:
        faults = self._faults()
        return web.Response(text="\n".join(faults or ["ok"]) + "\n", status=503 if faults else 200)

    async def _expose(self, _request: web.Request) -> web.Response:
        enforcer, metrics = self._enforcer, self._metrics
        sessions = enforcer.sessions()
        states = Counter(held.session.posture.state for held in sessions)
        for state in ("open", "tripped", "closed"):
            metrics.sessions.labels(state).set(states[state])
        metrics.sandboxes.set(sum(len(held.sandboxes) for held in sessions))
        metrics.policy_valid.set(self._policy_error() is None)
        metrics.edge_up.set(enforcer.network.edge.connected)
        metrics.store_writable.set(enforcer.store.failure is None)
        for gauge in (metrics.observing_since, metrics.outbox, metrics.outbox_age):
            gauge.clear()
        for profile, since in self._file.observing_since.items() if self._file else ():
            metrics.observing_since.labels(profile).set(since)
        for labels, times in self._outbox().items():
            metrics.outbox.labels(*labels).set(len(times))
            metrics.outbox_age.labels(*labels).set(time.time() - min(times) if times else 0)
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
