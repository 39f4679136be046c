"""Every way in which a held sandbox is looked up."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from quotad.daemon.sandbox import Sandbox
from quotad.errors import Refused
from quotad.kernel.links import Link
from quotad.policy.addresses import Address

Group = tuple[Literal["below", "namespace", "bridge", "has_vmm"], object]


class Index:
    def __init__(self) -> None:
        self.by_id: dict[str, Sandbox] = {}
        self.by_cgroup: dict[Path, Sandbox] = {}
        self.by_ifindex: dict[int, Sandbox] = {}
        self.by_tag: dict[int, Sandbox] = {}
        self.by_address: dict[Address, Sandbox] = {}
        self._groups: dict[Group, set[Sandbox]] = {}

    def _keys(self, sandbox: Sandbox) -> Iterator[tuple[dict[Any, Sandbox], object]]:
        yield from ((self.by_id, sandbox.id), (self.by_cgroup, sandbox.record.cgroup))
        for link in sandbox.record.links:
            yield from ((self.by_ifindex, link.ifindex), (self.by_tag, link.tag))
            yield from ((self.by_address, address) for address in link.addresses)

    def _groups_of(self, sandbox: Sandbox) -> set[Group]:
        record = sandbox.record
        namespaces = {*record.namespaces, *(link.peer_namespace for link in record.links)} - {None}
        groups: list[Group] = [("below", parent) for parent in record.cgroup.parents]
        groups += [("namespace", each) for each in namespaces]
        groups += [("bridge", link.bridge) for link in record.links if link.bridge]
        return {*groups, ("has_vmm", record.monitor is not None)}

    def add(self, sandbox: Sandbox) -> None:
        for table, key in self._keys(sandbox):
            table[key] = sandbox
        for group in self._groups_of(sandbox):
            self._groups.setdefault(group, set()).add(sandbox)

    def remove(self, sandbox: Sandbox) -> None:
        for table, key in self._keys(sandbox):
            del table[key]
        for group in self._groups_of(sandbox):
            self._groups[group].remove(sandbox)
            if not self._groups[group]:
                del self._groups[group]

    @contextmanager
    def changing(self, sandbox: Sandbox) -> Iterator[None]:
        """Around any change to the links, the namespaces or the VMM in its record."""
        self.remove(sandbox)
        try:
            yield
        finally:
            self.add(sandbox)

    def all(self) -> list[Sandbox]:
        return list(self.by_id.values())

    def group(self, *group: Any) -> list[Sandbox]:
        return list(self._groups.get(group, ()))

    def holder_of(self, cgroup: Path) -> Sandbox | None:
        return next(filter(None, map(self.by_cgroup.get, (cgroup, *cgroup.parents))), None)

    def holders_of(self, links: Iterable[Link]) -> dict[Sandbox, Link]:
        """Whoever has one of the links, or one of their addresses."""
        return {
            holder: link
            for link in links
            for holder in (self.by_ifindex.get(link.ifindex), *map(self.by_address.get, link.addresses))
            if holder
        }

    def check_are_free(self, links: Iterable[Link], but_for: Sandbox | None = None) -> None:
        for other, link in self.holders_of(links).items():
            if other is not but_for:
                raise Refused(
                    f"{link.name} or its address already belongs to sandbox {other.id} of session "
                    f"{other.record.session}; each sandbox needs a link and addresses of its own"
                )
