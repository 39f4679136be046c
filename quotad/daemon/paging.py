"""The outbox of alerts: which incidents are open, and what each receiver is still owed.

Nothing is queued. An incident records what each receiver last took, and one courier for each pair sends
whatever is missing. So a restart needs only the incidents, and sends nothing that was already taken.
"""

import asyncio
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from quotad.alerts.receiver import Receiver
from quotad.core.incidents import SEVERITIES, Alert, Incident
from quotad.daemon.tasks import spawn
from quotad.errors import NotFound
from quotad.outbound.retrying import RETRY_REJECTED_AFTER, Rejected, Undelivered
from quotad.store.database import Store

# Past this many incidents of one kind in this long, the rest go to a receiver as one.
STORM_SIZE, STORM_SECONDS = 10, 60
_STORM_GATHERS_FOR = 2
# An acknowledged incident pages nobody, so a storm that has gone quiet takes no new members.
_STORM_QUIET_AFTER = 600
_DETAILS_WAITED_FOR = 1
_TEST_LASTS = 120
# A day.
_TRIES_IF_REJECTED = 1440


class Pager:
    def __init__(self, receivers: Mapping[str, Receiver], node: str, page: str | None, store: Store) -> None:
        self._page = page
        self.receivers = receivers
        self.lanes = {name: receiver.new_lane() for name, receiver in receivers.items()}
        self.on_rejection: Callable[[str, Incident, str], None] = lambda receiver, incident, cause: None
        self.unsent: dict[tuple[str, str], float] = {}
        """By incident and receiver: since when a message has been waiting."""
        self._node = node
        self._store = store
        self._open: dict[str, Incident] = {}
        self._by_session: defaultdict[str | None, set[str]] = defaultdict(set)
        self._changed: dict[tuple[str, str], asyncio.Event] = {}
        self._details_due: dict[str | None, asyncio.Task[Any]] = {}
        self._recent: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=STORM_SIZE))
        self._latest_storm: dict[str, str] = {}
        self._members: defaultdict[str, dict[str, Incident]] = defaultdict(dict)
        for incident in store.incidents():
            incident.told = {name: told for name, told in incident.told.items() if name in receivers}
            self._take_on(incident)

    def open_of_kind(self, kind: str) -> list[Incident]:
        return [incident for incident in self._open.values() if incident.alert.kind == kind]

    def is_open(self, key: str) -> bool:
        return key in self._open

    def keys_of(self, session_id: str) -> set[str]:
        return set(self._by_session.get(session_id, ()))

    def wait_for_details(self, session_id: str, task: asyncio.Task[Any]) -> None:
        """Hold the session's messages back, briefly, for a task that will add to them."""

        def done(_: object) -> None:
            if self._details_due.get(session_id) is task:
                del self._details_due[session_id]

        self._details_due[session_id] = task
        task.add_done_callback(done)

    def report(self, key: str, alert: Alert, *, incident_id: str | None = None, repeats: int = 0) -> None:
        """Say that something is so, until `settle`."""
        if (incident := self._open.get(key)) is None:
            self._start(key, alert, incident_id)
        elif (incident.alert, incident.repeats) != (alert, repeats):
            incident.alert, incident.repeats = alert, repeats
            self._save(incident)

    def report_event(self, key: str, alert: Alert, lasts: float) -> None:
        """Say that something happened. If it happens again within `lasts`, that is counted, not reported anew."""
        if incident := self._open.get(key):
            incident.alert, incident.repeats = alert, incident.repeats + 1
        if incident := incident or self._start(key, alert):
            incident.ends_at = time.time() + lasts
            self._save(incident)

    def settle(self, key: str) -> None:
        if (incident := self._open.pop(key, None)) is None:
            return
        self._by_session[incident.alert.session].discard(key)
        if not self._by_session[incident.alert.session]:
            del self._by_session[incident.alert.session]
        incident.resolved_at = time.time()
        self._save(incident)
        for storm in incident.storms:
            del self._members[storm][incident.id]
            self._summarise(storm)

    def settle_what_has_passed(self) -> None:
        for key in [key for key, each in self._open.items() if each.ends_at and each.ends_at <= time.time()]:
            self.settle(key)

    def _new(self, key: str, alert: Alert, incident_id: str | None = None) -> Incident:
        part = key.split()[1] if alert.kind == "proposal" else alert.session
        link = self._page and f"{self._page}{f'#{part}' if part else ''}"
        return Incident(
            id=incident_id or secrets.token_hex(8),
            key=key,
            node=self._node,
            link=link,
            alert=alert,
            opened_at=time.time(),
        )

    def _start(self, key: str, alert: Alert, incident_id: str | None = None) -> Incident | None:
        names = [name for name, receiver in self.receivers.items() if receiver.takes(alert)]
        if not names:
            return None
        incident = self._new(key, alert, incident_id)
        for name in names:
            if storm := self._storm_for(name, alert):
                incident.storms.append(storm)
            else:
                incident.told[name] = ""
        self._take_on(incident)
        for storm in incident.storms:
            self._summarise(storm)
        return incident

    def _storm_for(self, name: str, alert: Alert) -> str | None:
        """The storm that a new alert joins, as far as this receiver is concerned."""
        stream, now = f"{name} {alert.kind} {alert.severity}", time.monotonic()
        recent = self._recent[stream]
        crowded = self.receivers[name].summarises and len(recent) == STORM_SIZE and now - recent[0] < STORM_SECONDS
        if recent and now - recent[-1] > _STORM_QUIET_AFTER:
            self._latest_storm.pop(stream, None)
        recent.append(now)
        if not crowded:
            return None
        if storm := self._open.get(self._latest_storm.get(stream, "")):
            storm.repeats += 1
            return storm.key
        key = self._latest_storm[stream] = f"storm {secrets.token_hex(8)}"
        summary = Alert(kind="storm", severity=alert.severity, headline="", rule=alert.kind)
        storm = self._new(key, summary.model_copy(update={"next_commands": ["quotad status"]}))
        storm.told[name] = ""
        self._take_on(storm)
        return key

    def _summarise(self, key: str) -> None:
        if not (members := self._members[key]):
            del self._members[key]
            self.settle(key)
        elif storm := self._open.get(key):
            storm.alert.headline = f"a storm of {storm.repeats + 1} more {storm.alert.rule} alerts"
            first = [member.alert.headline for member in islice(members.values(), STORM_SIZE)]
            storm.alert.details = [f"still open: {len(members)}, among them:", *first]
            self._save(storm)

    def _take_on(self, incident: Incident) -> None:
        if incident.resolved_at is None:
            self._open[incident.key] = incident
            self._by_session[incident.alert.session].add(incident.key)
            for storm in incident.storms:
                self._members[storm][incident.id] = incident
        for name in incident.told:
            self._changed[incident.id, name] = asyncio.Event()
            spawn(self._courier(incident, name))
        self._save(incident)

    def _save(self, incident: Incident) -> None:
        self._store.save_incident(incident)
        self._store.commit_soon()
        for name in incident.told:
            self._changed[incident.id, name].set()

    async def _courier(self, incident: Incident, name: str) -> None:
        receiver, changed = self.receivers[name], self._changed[incident.id, name]
        if incident.alert.kind == "storm" and not incident.told[name]:
            await asyncio.sleep(_STORM_GATHERS_FOR)
        sent_at = -float("inf")
        while incident.resolved_at is None or not incident.told[name]:
            changed.clear()
            is_news = incident.told[name] != receiver.digest(incident)
            interval = receiver.update_after if is_news else receiver.keep_alive
            if interval is None or (wait := sent_at + interval - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), None if interval is None else wait)
            elif await self._deliver(incident, name, resolved=False):
                sent_at = time.monotonic()
            else:
                # It is tried again only by the next daemon, whose settings may be mended.
                while incident.resolved_at is None:
                    await changed.wait()
                    changed.clear()
                break
        if incident.told[name]:
            await self._deliver(incident, name, resolved=True)
        self.unsent.pop((incident.id, name), None)
        del incident.told[name], self._changed[incident.id, name]
        self._save(incident)

    async def _deliver(self, incident: Incident, name: str, resolved: bool) -> bool:
        receiver = self.receivers[name]
        # A page goes ahead of warnings, and any news ahead of what is over.
        urgency = -1 if resolved else SEVERITIES.index(incident.alert.severity)

        async def attempt() -> str:
            digest = receiver.digest(incident)
            await receiver.send(incident, resolved)
            return digest

        self.unsent.setdefault((incident.id, name), time.time())
        if details := self._details_due.get(incident.alert.session):
            await asyncio.wait([details], timeout=_DETAILS_WAITED_FOR)
        # If the disk is full it goes out all the same.
        self._store.commit()
        for tries in range(_TRIES_IF_REJECTED):
            try:
                incident.told[name] = await self.lanes[name].until_taken(attempt, urgency)
            except Rejected as error:
                if not tries:
                    self.on_rejection(name, incident, str(error))
                if error.for_good:
                    break
                await asyncio.sleep(RETRY_REJECTED_AFTER)
            else:
                del self.unsent[incident.id, name]
                self._store.save_incident(incident)
                self._store.commit()
                return True
        return False

    async def test(self, only: str | None, by: str) -> list[dict[str, Any]]:
        """Send one alert through each receiver, whatever it matches. Each resolves by itself."""

        async def send(name: str) -> dict[str, Any]:
            receiver = self.receivers[name]
            alert = Alert(kind="test", severity=receiver.min_severity, headline=f"a test of quotad's alerts, by {by}")
            incident = self._new(f"test {secrets.token_hex(8)}", alert)
            try:
                # Not through its lane, where a backlog could keep the answer waiting.
                await receiver.send(incident, resolved=False)
            except Undelivered as error:
                return {"receiver": name, "result": "failed", "detail": str(error)}
            incident.told[name], incident.ends_at = receiver.digest(incident), time.time() + _TEST_LASTS
            self._take_on(incident)
            return {"receiver": name, "result": "sent", "detail": None}

        names = [name for name in self.receivers if only is None or only.lower() == name]
        if not names:
            raise NotFound(f"the node settings have no receiver{f' named {only!r}' if only else ''}; add it there")
        return await asyncio.gather(*map(send, names))
