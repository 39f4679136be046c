"""Starting the edge, unless it is a service of its own, and pointing the firewall at it whenever it connects."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import astuple
from ipaddress import ip_address

from quotad.daemon import leftovers
from quotad.daemon.audit import Audit
from quotad.daemon.network import Network
from quotad.daemon.settings import Settings
from quotad.kernel import pool
from quotad.kernel.ruleset import EdgeEndpoint
from quotad.policy.addresses import Address
from quotad.store.database import Store

_START_SECONDS = 60
_RESTART_AFTER = 0.2


class EdgeProcess:
    def __init__(self, settings: Settings, store: Store, audit: Audit) -> None:
        self._settings = settings
        self._store = store
        self._audit = audit
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = False

    def keep_running(self) -> None:
        settings, running = self._settings, self._process and self._process.poll() is None
        if settings.start_edge and not running and not self._stopping:
            arguments = map(str, (settings.socket, settings.edge_uid, os.getpid()))
            # It gets none of this process's environment, which may have secrets.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-m", "quotad.edge", *arguments],
                env={},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def claim_addresses(self) -> list[Address]:
        pool.require_loopback()
        addresses = leftovers.saved_edge_addresses(self._store)
        pool.keep_edge_addresses(addresses)
        addresses = addresses or list(self._settings.pool.claim_edge_addresses())
        self._store.set_meta("edge_addresses", json.dumps([str(address) for address in addresses]).encode())
        self._store.commit()
        return addresses

    def surviving_endpoints(self) -> list[EdgeEndpoint]:
        """An edge that runs as its own service goes on serving while the enforcer restarts."""
        saved = [] if self._settings.start_edge else json.loads(self._store.meta("edge_endpoints") or "[]")
        return [EdgeEndpoint(ip_address(address), *ports) for address, *ports in saved]

    async def listen(self, network: Network) -> None:
        async def on_change(endpoints: list[EdgeEndpoint]) -> None:
            if self._stopping:
                return
            saved = [[str(each.address), *astuple(each)[1:]] for each in endpoints]
            self._store.set_meta("edge_endpoints", json.dumps(saved).encode())
            self._audit.record("edge_connected" if endpoints else "edge_lost")
            await network.point_at_edge(endpoints)
            if not endpoints:
                asyncio.get_running_loop().call_later(_RESTART_AFTER, self.keep_running)

        self._server = await network.edge.listen(on_change)
        if self._process:
            with suppress(TimeoutError):
                await asyncio.wait_for(network.edge.ready.wait(), _START_SECONDS)

    def stop(self) -> None:
        self._stopping = True
        if self._process:
            self._process.kill()
            self._process.wait()
