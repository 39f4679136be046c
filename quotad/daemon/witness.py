"""Taking evidence. All of it happens after containment, and off the enforcer's loop."""

import asyncio
import heapq
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

from quotad.core.evidence import Destination, Evidence, Process, Refusal, masked_command
from quotad.daemon.denials import Denials
from quotad.daemon.network import Network
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.tasks import Shared, Worker
from quotad.kernel.activity import Traffic
from quotad.kernel.cgroup import pids_under
from quotad.store import history
from quotad.store.database import Store

_SHOWN = 5
_MOST_EXAMINED = 500


def _top_processes(cgroups: list[Path]) -> Evidence:
    pids = [*pids_under(cgroup) for cgroup in cgroups]
    busiest, top = [], []
    for pid in islice(pids, _MOST_EXAMINED):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            busiest.append((sum(process.cpu_times()[:2]), process))
    for cpu_time, process in heapq.nlargest(_SHOWN, busiest, key=lambda pair: pair[0]):
        with suppress(psutil.Error):
            command = masked_command(process.cmdline() or [process.name()])
            top.append(Process(pid=process.pid, cpu_time=cpu_time, memory=process.memory_info().rss, command=command))
    return Evidence(process_count=len(pids) or None, processes=top)


class Witness:
    def __init__(self, network: Network, denials: Denials, store: Store) -> None:
        self._network = network
        self._denials = denials
        self._store = store
        self._reader = Worker("evidence")
        self._tags_wanted: set[int] = set()
        self._read_traffic = Shared(self._dump_traffic)

    async def _dump_traffic(self) -> dict[int, list[Traffic]]:
        tags, self._tags_wanted = self._tags_wanted, set()
        return await self._network.janitor(self._network.meter.activities.traffic, tags)

    def look_at_processes(self, sandboxes: list[Sandbox]) -> asyncio.Future[Evidence]:
        return self._reader(
            _top_processes, [each.record.cgroup for each in sandboxes if each.record.runtime == "process"]
        )

    async def complete(
        self, processes: asyncio.Future[Evidence], session_id: str, sandboxes: list[Sandbox]
    ) -> Evidence:
        owners = {link.tag: sandbox for sandbox in sandboxes for link in sandbox.record.links}
        self._tags_wanted.update(owners)
        traffic, _ = await asyncio.gather(self._read_traffic(), self._denials.collect())
        flows = [(flow, sandbox) for tag, sandbox in owners.items() for flow in traffic.get(tag, ())]
        evidence = await processes
        for flow, sandbox in heapq.nlargest(_SHOWN, flows, key=lambda pair: pair[0].sent):
            name = sandbox.resolved_names.get(flow.address)
            text = history.destination_text(str(flow.address), flow.port, flow.protocol) + f" ({name})" * bool(name)
            evidence.destinations.append(Destination(destination=text, connections=flow.connections, sent=flow.sent))
        evidence.denials = [Refusal(**each) for each in history.denials(self._store.connection, session_id, _SHOWN)]
        return evidence
