"""Starting the enforcer: every part, in the order that leaves no gap."""

import asyncio
import gc
import os
import resource
import signal
import socket
import sqlite3
import sys
import time
from contextlib import suppress
from pathlib import Path

import uvloop

from quotad import syscalls
from quotad.core.incidents import Incident
from quotad.daemon import adoption, leftovers, logs, reloading
from quotad.daemon.api import AdminApi, bind_admin_socket
from quotad.daemon.approvals_api import ApprovalsApi
from quotad.daemon.asking import Asking
from quotad.daemon.audit import Audit
from quotad.daemon.custody import Custody
from quotad.daemon.denials import Denials
from quotad.daemon.drilling import Drills
from quotad.daemon.economy import Economy
from quotad.daemon.edge_link import EdgeLink
from quotad.daemon.edge_process import EdgeProcess
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.executor import Executor
from quotad.daemon.gate import Gate
from quotad.daemon.health import Health
from quotad.daemon.launching import Launcher
from quotad.daemon.metrics import Metrics
from quotad.daemon.network import Network
from quotad.daemon.network_watch import NetworkWatch
from quotad.daemon.oncall_api import OnCallApi
from quotad.daemon.paging import Pager
from quotad.daemon.reporting import Reporter
from quotad.daemon.revoking import Revoker
from quotad.daemon.settings import Settings
from quotad.daemon.spend_api import SpendApi
from quotad.daemon.tasks import every, spawn
from quotad.daemon.tripping import Tripping
from quotad.daemon.watch import Watch
from quotad.daemon.witness import Witness
from quotad.edge import protocol
from quotad.errors import Refused
from quotad.imports import finish_lazy_imports
from quotad.kernel.firewall import Firewall
from quotad.kernel.meter import Meter
from quotad.kernel.pins import Pins
from quotad.outbound.http import close_connections
from quotad.policy.addresses import metadata_addresses
from quotad.policy.loading import LoadedPolicy
from quotad.store import corruption, retention
from quotad.store.database import Store

# Only nodes that use these pay for their libraries.
lazy from quotad.daemon.cluster import Cluster
lazy from quotad.daemon.leaving import leave_if_uninstalled
lazy from quotad.daemon.page import Page

_SAVE_SECONDS = 4
_GUEST_CHECK_SECONDS = 0.5
_PROPOSAL_CHECK_SECONDS = 2


def prepare_process(settings: Settings) -> None:
    if os.geteuid() != 0:
        raise Refused("the daemon needs root, to write cgroups and load eBPF; run it with sudo")
    logs.start(settings.log_level)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A trip must not wait behind the sandboxes for a core, nor behind a worker thread for the interpreter.
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, -20)
    sys.setswitchinterval(0.0005)
    # Nor for a collection. There is little garbage, and a full one walks every sandbox.
    gc.set_threshold(10_000, 10, 100)
    syscalls.use_one_heap()


def _open_store(state_dir: Path, with_reserve: bool) -> Store:
    with suppress(corruption.Corrupt):
        return Store(state_dir, with_reserve)
    corruption.keep_aside(state_dir)
    return Store(state_dir, with_reserve)


class Daemon:
    def __init__(self, settings: Settings, keeps_state: bool = True) -> None:
        self.settings = settings
        self.store = _open_store(settings.state_dir, with_reserve=keeps_state)
        self.metrics = Metrics()
        self._pager = Pager(
            settings.receivers, settings.node_name, settings.page.url if settings.page else None, self.store
        )
        self.audit = Audit(self.store, self.metrics, Reporter(self._pager, self.store, settings.node_name))
        self._pager.on_rejection = self._record_rejection
        self._store_failed = False
        self._lost_events_told = 0
        self.edge = EdgeProcess(settings, self.store, self.audit)

    async def start(self, policy: LoadedPolicy, file: reloading.PolicyFile | None = None) -> None:
        settings = self.settings
        listener = bind_admin_socket(settings.socket, settings.admin_group)
        # The edge starts up while the programs compile.
        self.edge.keep_running()
        pins = Pins(settings.bpffs, settings.instance)
        pins.load()
        meter = Meter(pins, settings.instance)
        metadata = metadata_addresses(settings.extra_metadata_addresses)
        firewall = Firewall(settings.instance, metadata, settings.pool, settings.edge_uid)
        network = Network(meter, firewall, EdgeLink(settings, self.edge.claim_addresses()), settings.upstreams)
        denials = Denials(network, self.store, metadata, self.metrics)
        witness = Witness(network, denials, self.store)
        revoker = Revoker(settings, self.store, self.audit)
        tripping = Tripping(network, self.audit, witness, revoker, self._pager)
        self.enforcer = Enforcer(policy, self.store, network, self.audit, tripping)
        denials.evaluate = self.enforcer.evaluate
        self.custody = Custody(self.enforcer, settings, denials)
        launcher = Launcher(self.enforcer, self.custody, settings)
        self._watch, network_watch = Watch(self.enforcer, self.custody), NetworkWatch(self.enforcer, self.custody)
        self.economy = Economy(settings, self.enforcer, self.custody.admission, self.metrics)
        gate = Gate(settings, self.enforcer, self.economy, self.metrics)
        executor = Executor(gate, self.enforcer, self.metrics, settings.approval_deadline)
        Asking(network, gate, executor, self.economy.spending)

        # Sessions can trip from here on.
        finish_lazy_imports()
        if fault := corruption.fault(settings.state_dir):
            adoption.hold_the_forgotten(self.enforcer, self.custody, fault)
        elif self._pager.is_open("store_corrupt"):
            self.audit.record("store_sound")
        await adoption.adopt(self.enforcer, self.custody, self.edge.surviving_endpoints())
        await launcher.remove_orphans("drill-*/" if fault else "*/")
        pins.remove_outdated()
        await self._renew_lease()
        self._watch.listen()
        await network_watch.listen()
        await self.economy.start()
        await self.edge.listen(network)
        spawn(every(min(settings.lease / 4, _SAVE_SECONDS), self._renew_lease))
        spawn(every(_SAVE_SECONDS, self._housekeep))

        spawn(every(_SAVE_SECONDS, self._watch.check_quotas))
        spawn(every(_GUEST_CHECK_SECONDS, self._watch.check_guests))
        spawn(every(min(settings.retention, 60), self._prune))

        health = Health(self.enforcer, self.metrics, file)
        self._drills = Drills(settings, self.enforcer, launcher, self.metrics)
        api = AdminApi(self.enforcer, self.custody, launcher, health, self.economy)
        api.app.add_routes(SpendApi(self.enforcer, self.economy.treasury).routes())
        health.more_faults.append(lambda: [fault] if fault else [])
        health.more_warnings.append(self.economy.warnings)
        api.app.add_routes(OnCallApi(self.enforcer, self.custody, self._drills, api).routes())
        api.app.add_routes(ApprovalsApi(gate, executor, api).routes())
        spawn(every(_PROPOSAL_CHECK_SECONDS, executor.sweep))
        if settings.page:
            await Page(settings.page, self.enforcer, self.custody, self.economy, gate, executor).listen()
        if settings.kubernetes:
            cluster = Cluster(settings, self.enforcer, self.custody)
            api.app.add_routes(cluster.routes())
            health.more_faults.append(cluster.faults)
            health.more_warnings.append(cluster.warnings)
            await cluster.start()
        # Again, for what the page and the cluster have brought in.
        finish_lazy_imports()
        if settings.metrics_listen:
            await health.listen(*settings.metrics_listen)
        listener.listen(1024)
        spawn(api.serve(listener))
        spawn(self._drills.keep_schedule())
        self.audit.record("started", adopted=len(network.index.by_id), policy_sha256=policy.sha256)
        # What exists by now lives for ever, and a collection that walked it would delay a trip.
        gc.collect()
        gc.freeze()
        syscalls.return_free_memory()

    async def _renew_lease(self) -> None:
        self.enforcer.network.meter.renew_lease(self.settings.lease)

    async def _housekeep(self) -> None:
        self.edge.keep_running()
        self._watch.sweep()
        self.enforcer.save_totals()
        await self.custody.denials.collect()
        self._pager.settle_what_has_passed()
        if self._store_failed != (failing := self.store.failure is not None):
            self._store_failed = failing
            self.audit.record("store_failing" if failing else "store_recovered", cause=self.store.failure)
        if lost := self.store.lost_events - self._lost_events_told:
            self._lost_events_told += lost
            self.metrics.lost_events.inc(lost)
            self.audit.reporter.report_lost_events(self._lost_events_told)
        with suppress(sqlite3.OperationalError):
            await asyncio.to_thread(self.store.checkpoint)

    async def _prune(self) -> None:
        while retention.prune(self.store, time.time() - self.settings.retention):
            await asyncio.sleep(0.02)
        syscalls.return_free_memory()

    def _record_rejection(self, receiver: str, incident: Incident, cause: str) -> None:
        self.audit.record("alert_rejected", receiver=receiver, alert=incident.alert.headline, cause=cause)


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def _tell_systemd_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
            notify.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


async def _serve(settings: Settings, policy_path: Path) -> None:
    daemon, stop = Daemon(settings), stop_signal()
    file = reloading.PolicyFile(policy_path, daemon.store, daemon.audit)
    try:
        await daemon.start(file.first_load(), file)
        spawn(every(reloading.POLL_SECONDS, lambda: file.poll(daemon.enforcer)))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: spawn(file.reload(daemon.enforcer)))
        _tell_systemd_ready()
        await stop.wait()
    finally:
        # Every guard stays in force.
        daemon.edge.stop()
    async with daemon.enforcer.changing:
        await daemon.custody.denials.collect()
        daemon.audit.record("stopped")
        daemon.enforcer.save_totals()
        daemon.store.commit(insist=True)
        await daemon.economy.stop()
        await daemon.enforcer.network.stale_flows.clear_all()
    await close_connections()
    for path in (settings.socket, Path(protocol.socket_path(str(settings.socket)))):
        path.unlink(missing_ok=True)


def serve(settings: Settings, policy_path: Path) -> None:
    prepare_process(settings)
    leftovers.lock_state(settings.state_dir)
    uvloop.run(_serve(settings, policy_path))
    if settings.kubernetes:
        leave_if_uninstalled(settings)
