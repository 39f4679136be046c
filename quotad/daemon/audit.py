"""One call puts an event in the audit trail, the log, the metrics and the alerts."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from quotad.core.session import Session
from quotad.daemon import logs
from quotad.daemon.metrics import Metrics
from quotad.daemon.reporting import Reporter
from quotad.store.database import Store

_ALARMING = {"tripped", "escalated", "signal", "limit_hit", "repaired", "link_closed", "edge_lost", "policy_rejected"}
_ALARMING |= {"repair_failed", "drill_failed", "alert_rejected", "store_failing", "store_corrupt", "pods_unguarded"}
_STOPS = {"tripped", "escalated", "paused", "terminated", "closed", "followed"}
# Evidence has sandboxes' command lines, which are masked as well as they can be, but logs travel far.
_UNLOGGED = {"at", "kind", "evidence"}


class Audit:
    def __init__(self, store: Store, metrics: Metrics, reporter: Reporter) -> None:
        self.reporter = reporter
        self.listeners: list[Callable[[Session], None]] = []
        self._store = store
        self._metrics = metrics
        self._unlogged: list[dict[str, Any]] = []

    def record(self, kind: str, session: Session | None = None, **details: Any) -> None:
        """Nothing is written until the caller yields, so a storm of trips is contained before any is logged."""
        event = {"at": time.time(), "kind": kind, "session": session and session.id}
        if session:
            event["policy_sha256"] = session.policy_sha256
            self._store.save_session(session)
        event |= {key: value for key, value in details.items() if value is not None}
        if session and session.is_canary:
            return
        self._store.add_event(event)
        if kind in _STOPS:
            self._store.note_stop()
        self.reporter.on_event(event, session)
        for listener in self.listeners:
            if session:
                listener(session)
        if not self._unlogged:
            asyncio.get_running_loop().call_soon(self._write)
        self._unlogged.append(event)

    def _write(self) -> None:
        self._store.commit()
        events, self._unlogged = self._unlogged, []
        for event in events:
            kind = event["kind"]
            self._metrics.count(event)
            details = {key: value for key, value in event.items() if key not in _UNLOGGED and value is not None}
            logs.write(logging.WARNING if kind in _ALARMING else logging.INFO, kind, details)
