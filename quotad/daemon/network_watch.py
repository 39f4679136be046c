"""Hearing that a link has changed, or that someone has undone a filter or a rule."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quotad.daemon.custody import Custody
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.tasks import spawn
from quotad.kernel import links
from quotad.kernel.cgroup import pids_under
from quotad.kernel.notices import LinkNotices, Overflow
from quotad.store.sandbox_record import SandboxRecord

_REPAIR_RETRY_SECONDS = 1.0


def _all_links() -> set[int]:
    return {ifindex for ifindex, _ in socket.if_nameindex()}


def _is_in_namespace(record: SandboxRecord, namespace_id: int) -> bool:
    """Asked afresh, as the id of a namespace that has just ended goes to the next one."""
    sides = (links.host_side(index=link.ifindex) for link in record.links)
    if any(side and side["peer_namespace"] == namespace_id for side in sides):
        return True
    with suppress(OSError):
        networks = map(links.network_of, links.one_in_each_namespace(pids_under(record.cgroup)))
        return namespace_id in map(links.namespace_id_of, networks)
    return False


class NetworkWatch:
    def __init__(self, enforcer: Enforcer, custody: Custody) -> None:
        self._enforcer = enforcer
        self._custody = custody
        self._network = enforcer.network
        self._index = enforcer.index
        self._link_notices = LinkNotices()
        self._changed_links: set[int] = set()
        self._network.on_damage = self._start_repair

    async def listen(self) -> None:
        """Starts with the links that came while no daemon was listening."""
        self._changed_links |= _all_links() - self._index.by_ifindex.keys()
        await self._check_links()
        loop = asyncio.get_running_loop()
        loop.add_reader(self._link_notices.socket, self._links_changed)
        loop.add_reader(self._network.firewall.notices.socket, self._rules_changed)

    def _rules_changed(self) -> None:
        if self._network.firewall.was_edited():
            self._start_repair()

    def _start_repair(self) -> None:
        if not self._network.firewall_damaged:
            self._network.firewall_damaged = True
            spawn(self._repair_firewall())

    async def _repair_firewall(self) -> None:
        while True:
            try:
                self._network.firewall_damaged = False
                await self._network.worker(self._network.firewall.rebuild)
            except OSError as error:
                self._network.firewall_damaged = True
                self._enforcer.audit.record("repair_failed", what="nftables table", cause=str(error))
                await asyncio.sleep(_REPAIR_RETRY_SECONDS)
            else:
                self._enforcer.audit.record("repaired", what="nftables table")
                return

    def _links_changed(self) -> None:
        idle = not self._changed_links
        try:
            self._changed_links |= self._link_notices.changed()
        except Overflow:
            self._changed_links.update(self._index.by_ifindex, _all_links())
        if idle and self._changed_links:
            spawn(self._check_links())

    async def _check_links(self) -> None:
        async with self._enforcer.changing:
            changed, self._changed_links = self._changed_links, set()
            for ifindex in changed:
                if sandbox := self._index.by_ifindex.get(ifindex):
                    await self._check_links_of(sandbox)
                elif side := await self._network.worker(links.host_side, index=ifindex):
                    await self._check_other_link(ifindex, side)

    async def _check_other_link(self, ifindex: int, side: dict[str, Any]) -> None:
        for sandbox in self._index.group("bridge", ifindex):
            if any(link.bridge == ifindex and link.bridge_mac != side["host_mac"] for link in sandbox.record.links):
                await self._check_links_of(sandbox)
        for sandbox in self._index.group("namespace", side["peer_namespace"]):
            if await self._network.worker(_is_in_namespace, sandbox.record, side["peer_namespace"]):
                await self._close_stray(sandbox, ifindex, side["name"])

    async def _check_links_of(self, sandbox: Sandbox) -> None:
        network, held, before = self._network, sandbox.held, sandbox.record.links

        def look() -> tuple[list[links.Link], list[str]]:
            sides = [links.host_side(index=link.ifindex) for link in before]
            now = [replace(link, **side) for link, side in zip(before, sides, strict=True) if side]
            return now, [link.name for link in now if not network.meter.has_filters(link.ifindex)]

        now, bare = await network.worker(look)
        await network.look_for_bypass(sandbox)
        if not sandbox.releasing:
            self._enforcer.pause_if_unenforceable(held)
        if sandbox.releasing or (tuple(now) == before and not bare):
            return
        if not sandbox.cgroup.exists or sandbox.state == "exited":
            self._custody.release_if_over(sandbox)
            if sandbox.releasing:
                return
        kept = {link.ifindex for link in now}
        lost = [address for link in before if link.ifindex not in kept for address in link.addresses]
        network.set_links(sandbox, now)
        self._enforcer.store.save_session(held.session)
        network.stale_flows.add(lost)
        # A link that is being deleted loses its filters just before it goes.
        with suppress(OSError):
            await network.hold([held], only=sandbox, bare=now)
            if bare:
                self._enforcer.audit.record(
                    "repaired", held.session, sandbox=sandbox.id, what=f"tc filters on {bare[0]}"
                )

    async def _close_stray(self, sandbox: Sandbox, ifindex: int, name: str) -> None:
        """A link that is plugged into a held sandbox later would be a way round every rule."""
        network = self._network
        if not await network.worker(network.meter.has_filters, ifindex):
            await network.worker(network.meter.attach_filters, ifindex)
            session = sandbox.held.session
            cause = "it was added after the sandbox was attached; attach again to open it"
            self._enforcer.audit.record("link_closed", session, sandbox=sandbox.id, link=name, cause=cause)
