"""Holding sandboxes' links: the tc programs, the firewall and the edge, changed together."""

import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from quotad.daemon.edge_link import EdgeLink
from quotad.daemon.flows import StaleFlows
from quotad.daemon.held import Held
from quotad.daemon.index import Index
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.tasks import Worker
from quotad.errors import Unenforceable
from quotad.kernel import pool
from quotad.kernel.activity import Activity
from quotad.kernel.firewall import Firewall, Guard
from quotad.kernel.layout import ADDRESSES_PER_LINK
from quotad.kernel.links import Link, forget_neighbours
from quotad.kernel.meter import Account, Meter
from quotad.kernel.nftables import NftablesError
from quotad.kernel.ruleset import EdgeEndpoint
from quotad.policy.schema import Profile

_LinkEntry = tuple[Link, Account, Activity, int]


def link_bandwidth(profile: Profile, sandbox: Sandbox) -> int:
    """A sandbox's links share its bandwidth evenly. Zero is no limit."""
    limit = profile.limits.bandwidth
    return max(limit // len(sandbox.record.links), 1) if limit and not profile.observes else 0


class Network:
    def __init__(self, meter: Meter, firewall: Firewall, edge: EdgeLink, upstreams: Collection[str]) -> None:
        self.upstreams = upstreams
        self.meter = meter
        self.firewall = firewall
        self.edge = edge
        self.worker = Worker("network")
        """The only thread that touches the firewall."""
        self.janitor = Worker("janitor")
        """For what takes tens of milliseconds, and should not hold up an attach."""
        self.index = Index()
        self.stale_flows = StaleFlows(self.janitor)
        self.firewall_damaged = False
        self.on_damage: Callable[[], None] = lambda: None

    def check_can_serve(self, profile: Profile, launched: bool) -> None:
        network = profile.network
        if (network.name_rules or network.public_rules or profile.gateway.upstreams) and not self.edge.connected:
            raise Unenforceable(
                "network.allow", "the edge is not running, so no name would resolve; start `quotad edge`"
            )
        for name in profile.gateway.upstreams:
            if name not in self.upstreams:
                raise Unenforceable("gateway.upstreams", f"the node settings declare no upstream {name}; add it there")
        versions = {rule.network.version if rule.network else 4 for rule in network.address_rules}
        for version in (versions | ({4} if profile.observes else set())) if launched else ():
            if not pool.forwards(version):
                setting = "net.ipv4.ip_forward" if version == 4 else "net.ipv6.conf.all.forwarding"
                raise Unenforceable("network.allow", f"the node does not forward IPv{version}; sysctl -w {setting}=1")

    def _new_tag(self) -> int:
        while (tag := (1 << 31 | secrets.randbits(31)) & -ADDRESSES_PER_LINK) in self.index.by_tag:
            pass
        return tag

    def tagged(self, links: Iterable[Link]) -> tuple[Link, ...]:
        return tuple(link if link.tag else replace(link, tag=self._new_tag()) for link in links)

    def set_links(self, sandbox: Sandbox, links: Sequence[Link]) -> None:
        """Note which links a held sandbox has now, and close the rest. `hold` then tells the kernel."""
        self.index.check_are_free(links, but_for=sandbox)
        kept = {link.ifindex for link in links}
        for link in sandbox.record.links:
            if link.ifindex not in kept:
                self.meter.close_link(link.ifindex)
        with self.index.changing(sandbox):
            sandbox.record.links = self.tagged(links)

    def tell_edge(self, held: Held) -> None:
        for sandbox in held.sandboxes.values():
            self.edge.put(
                sandbox.id, sandbox.addresses, held.session.effective, stopped=held.session.posture.state != "open"
            )

    def _plan(self, sessions: Iterable[Held], only: Sandbox | None) -> tuple[dict[str, Guard], list[_LinkEntry]]:
        guards, entries = {}, []
        for held in sessions:
            assert held.account
            self.tell_edge(held)
            for sandbox in [only] if only else held.sandboxes.values():
                guards[sandbox.id] = Guard(sandbox.record.links, held.firewall_rules(sandbox))
                assert sandbox.activity
                for link in sandbox.record.links:
                    bandwidth = link_bandwidth(held.session.effective, sandbox)
                    entries.append((link, held.account, sandbox.activity, bandwidth))
        return guards, entries

    async def hold(self, sessions: Iterable[Held], only: Sandbox | None = None, bare: Sequence[Link] = ()) -> None:
        """Put the sessions' network policies in force, on all their sandboxes or on one. `bare` links get filters."""
        guards, entries = self._plan(sessions, only)

        def apply() -> None:
            # Until the last of these is done the link is closed, not open.
            for link in bare:
                self.meter.attach_filters(link.ifindex)
            self.firewall.update(guards)
            for entry in entries:
                if only or not self.meter.has_link(*entry):
                    self.meter.hold_link(*entry)
            for link, *_ in entries if only else ():
                forget_neighbours(link)

        try:
            await self.worker(apply)
        except NftablesError:
            self.on_damage()
            if only:
                raise
        await self.edge.catch_up()

    async def adopt(self, sessions: Iterable[Held], edge: Sequence[EdgeEndpoint]) -> None:
        """Take over from the last daemon, with no gap."""
        guards, entries = self._plan(sessions, None)

        def apply() -> None:
            for entry in entries:
                self.meter.hold_link(*entry)
            self.firewall.rebuild(guards, edge)
            for link, *_ in entries:
                # A link that has just been deleted needs no filter; `status` shows any other failure.
                with suppress(OSError):
                    if not self.meter.has_filters(link.ifindex):
                        self.meter.attach_filters(link.ifindex)
            self.meter.sweep({link.ifindex for link, *_ in entries})

        await self.worker(apply)

    async def release(self, sandbox: Sandbox) -> None:
        """A link that outlives its sandbox keeps its filters, and so stays closed."""
        for link in sandbox.record.links:
            self.meter.close_link(link.ifindex)
        self.edge.remove(sandbox.id)
        await self.worker(self.firewall.update, {sandbox.id: None})

    async def point_at_edge(self, endpoints: Sequence[EdgeEndpoint]) -> None:
        # If the table is damaged, its repair has the new endpoints.
        with suppress(NftablesError):
            await self.worker(self.firewall.set_edge, endpoints)

    async def look_for_bypass(self, sandbox: Sandbox) -> None:
        def look(links: Sequence[Link]) -> str | None:
            return next(filter(None, map(self.meter.bypass, links)), None)

        sandbox.set_fault("network", await self.worker(look, sandbox.record.links))

    async def read_back(self, sandbox: Sandbox) -> tuple[str | None, list[int | None]]:
        """Why the network is not held, if it is not; and the bandwidth that the kernel has for each link."""
        links = sandbox.record.links

        def read() -> tuple[str | None, list[int | None]]:
            rates = [self.meter.bandwidth_of(link.ifindex) for link in links]
            for link, rate in zip(links, rates, strict=True):
                if rate is None or not self.meter.has_filters(link.ifindex):
                    return f"{link.name} has lost its tc filters", rates
                if self.firewall_damaged or not all(map(self.firewall.holds, link.addresses)):
                    return "the nftables table is damaged, so traffic is cut until it is repaired", rates
            return None, rates

        return await self.worker(read)
