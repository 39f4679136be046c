"""Keeping quotad's nftables table in step with the sandboxes that it holds. Not thread-safe."""

import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from quotad.kernel import ruleset
from quotad.kernel.layout import PROTOCOLS
from quotad.kernel.links import Link
from quotad.kernel.nftables import Nftables, NftablesError
from quotad.kernel.notices import Overflow, RuleNotices
from quotad.kernel.pool import Pool
from quotad.kernel.ruleset import EdgeEndpoint, Rules
from quotad.policy.addresses import Address, parse_address


def table_name(instance: str) -> str:
    return f"quotad_{instance}"


@dataclass(frozen=True, slots=True)
class Guard:
    """One sandbox's place in the firewall."""

    links: tuple[Link, ...]
    rules: Rules


def _elements(links: Iterable[Link], chains: int) -> Iterator[tuple[tuple[str, str], str]]:
    """Each set and key that a sandbox occupies, with the value if the set is a map."""
    for link in links:
        for index, address in enumerate(link.addresses):
            version, text, tag = address.version, str(address), str(link.tag + index)
            yield (f"held{version}", text), ""
            yield (f"tags{version}", tag), ""
            yield (f"sources{version}", tag), f" : {text}"
            yield (f"nat{version}", text), f" : goto nat_{chains}"
            for name in (f"from{version}", f"to{version}"):
                yield (name, text), f" : goto {name}_{chains}"


@dataclass(frozen=True)
class Refusal:
    """Packets that the firewall refused, or would have. `remote` is None for those past the listing rate."""

    sandbox: Address
    count: int
    inbound: bool = False
    remote: Address | None = None
    protocol: str = ""
    port: int | None = None


class Firewall:
    def __init__(self, instance: str, metadata: frozenset[Address], pool: Pool, edge_uid: int) -> None:
        self.table = table_name(instance)
        self.nftables = Nftables()
        self.notices = RuleNotices()
        # libnftables does not tell its netlink port, which is what sets quotad's own changes apart.
        probe = f"{self.table}_{secrets.token_hex(4)}"
        self.nftables.delete_table(probe)
        self._own_ports = self.notices.editors(probe)
        self._metadata = metadata
        self._empty_table = ruleset.empty_table(self.table, metadata, pool, edge_uid)
        self._guards: dict[str, Guard] = {}
        self._users: Counter[str] = Counter()
        self._chains: dict[str, int] = {}
        """By the key of their rules, the number in the chains' names."""
        self._numbers = itertools.count(1)
        self._edge: Sequence[EdgeEndpoint] = ()
        self._upstreams: Collection[tuple[Address, int]] = ()

    def was_edited(self) -> bool:
        """Whether anyone else has changed the table since the last call. Any thread may ask."""
        try:
            return bool(self.notices.editors(self.table) - self._own_ports)
        except Overflow:
            return True

    def holds(self, address: Address) -> bool:
        return self.nftables.has_element(self.table, f"from{address.version}", address.packed)

    def rebuild(self, guards: Mapping[str, Guard] | None = None, edge: Sequence[EdgeEndpoint] | None = None) -> None:
        """Replace the whole table in one transaction, whatever state it is in."""
        guards = dict(self._guards if guards is None else guards)
        self._edge = self._edge if edge is None else edge
        self._guards, self._users, self._chains = {}, Counter(), {}
        self.nftables.run(
            f"add table inet {self.table}\ndelete table inet {self.table}\n{self._empty_table}"
            + ruleset.chains_text(self.table, ruleset.edge_chains(self._edge, self._upstreams))
            + self._note(guards)
        )

    def update(self, changes: Mapping[str, Guard | None]) -> None:
        """Add, change or (with None) remove sandboxes, in one transaction."""
        try:
            if commands := self._note(changes):
                self.nftables.run(commands)
        except NftablesError:
            # Someone has just damaged the table.
            self.rebuild()

    def _note(self, changes: Mapping[str, Guard | None]) -> str:
        """The commands that make the changes. If those fail, a repair puts in what is wanted, not what was there."""
        old = {name: self._guards.pop(name) for name in changes if name in self._guards}
        new = {name: guard for name, guard in changes.items() if guard}
        self._guards |= new
        self._users.update(guard.rules.key for guard in new.values())
        self._users -= Counter(guard.rules.key for guard in old.values())
        before = {name: (guard.links, self._chains[guard.rules.key]) for name, guard in old.items()}
        unused = {self._chains.pop(key) for key in self._chains.keys() - self._users.keys()}

        commands = ""
        for name, guard in new.items():
            if guard.rules.key not in self._chains:
                # When a profile is edited, its chains are rewritten, and its sandboxes' elements stay as they are.
                number = before[name][1] if name in before and before[name][1] in unused else next(self._numbers)
                commands += self._each_chain("flush", {number} & unused)
                commands += ruleset.chains_text(self.table, ruleset.policy_chains(guard.rules, number, self._metadata))
                self._chains[guard.rules.key] = number
                unused.discard(number)

        after = {name: (guard.links, self._chains[guard.rules.key]) for name, guard in new.items()}
        had, has = (
            dict(each for name, place in now.items() if place != other.get(name) for each in _elements(*place))
            for now, other in ((before, after), (after, before))
        )
        commands += self._element_commands("delete", {key: "" for key in had if has.get(key) != had[key]})
        commands += self._element_commands("add", {key: has[key] for key in has if had.get(key) != has[key]})
        return commands + self._each_chain("delete", unused)

    def _each_chain(self, verb: str, numbers: Iterable[int]) -> str:
        names = (f"{name}_{number}" for number in numbers for name in ruleset.POLICY_CHAINS)
        return "".join(f"{verb} chain inet {self.table} {name}\n" for name in names)

    def set_upstreams(self, endpoints: Collection[tuple[Address, int]]) -> None:
        """The only private addresses that the edge may call."""
        self._upstreams = endpoints
        self.set_edge(self._edge)

    def set_edge(self, edge: Sequence[EdgeEndpoint]) -> None:
        self._edge = edge
        chains = ruleset.edge_chains(edge, self._upstreams)
        flushes = "".join(f"flush chain inet {self.table} {name}\n" for name in chains)
        self.nftables.run(flushes + ruleset.chains_text(self.table, chains))

    def _element_commands(self, verb: str, elements: Mapping[tuple[str, str], str]) -> str:
        by_set = defaultdict(list)
        for (name, key), value in elements.items():
            by_set[name].append(key + value)
        return "".join(
            f"{verb} element inet {self.table} {name} {{ {', '.join(items)} }}\n" for name, items in by_set.items()
        )

    def take_refusals(self) -> list[Refusal]:
        """What was refused since the last call."""
        refusals = []
        for name in ("denied_out", "denied_in", "unlisted_out", "unlisted_in"):
            for version in ruleset.FAMILIES:
                elements = self.nftables.elements(self.table, f"{name}{version}")
                if elements:
                    self.nftables.run(f"flush set inet {self.table} {name}{version}")
                for element in elements:
                    key, count = element["elem"]["val"], element["elem"]["counter"]["packets"]
                    inbound = name.endswith("_in")
                    if name.startswith("unlisted"):
                        refusals.append(Refusal(parse_address(key), count, inbound))
                        continue
                    sandbox, remote, number, port = key["concat"]
                    protocol = PROTOCOLS.get(number, f"protocol {number}")
                    port = port if protocol in {"tcp", "udp"} else None
                    refusals.append(
                        Refusal(parse_address(sandbox), count, inbound, parse_address(remote), protocol, port)
                    )
        return refusals
