"""The table after any series of changes is the one that a fresh start would write."""

import random
import re
from ipaddress import IPv4Network, IPv6Network, ip_address

import pytest

from quotad.kernel.firewall import Firewall, Guard
from quotad.kernel.links import Link
from quotad.kernel.pool import Pool
from quotad.kernel.ruleset import Rules
from quotad.policy.addresses import metadata_addresses
from quotad.policy.network import NetworkPolicy
from tests.lab.world import sh

POLICIES = [Rules(NetworkPolicy(allow=[f"203.0.113.{number}"]), observes=number == 1) for number in range(1, 5)]


def guard(number, rules):
    addresses = (ip_address(f"10.99.0.{number}"), ip_address(f"fd00:99::{number}"))
    return Guard((Link(number, "a", "veth", "", "", addresses, tag=(1 << 31) + 8 * number),), rules)


def listing(firewall):
    """With each policy's chains named after what is in them, and in no order."""
    text = sh(f"nft list table inet {firewall.table}").partition("\n")[2]
    for number, rules in re.findall(r"chain out_(\d+) \{(.*?)\n\t\}", text, re.DOTALL):
        text = re.sub(rf"_{number}\b", f"_h{hash(rules)}", text)
    blocks = text.rstrip("}\n\t").split("\n\t}\n\n")
    return sorted(
        each if "\tchain" in each else str(sorted(re.split(r"[\s{}]*[,{}\n][\s{}]*", each))) for each in blocks
    )


@pytest.mark.parametrize("seed", range(3))
def test_changes_leave_nothing_stale(world, seed, monkeypatch):
    pool = Pool(IPv4Network("10.213.0.0/16"), IPv6Network("fd71::/64"))
    changed, fresh = (Firewall(name, metadata_addresses(), pool, 60000) for name in ("changed", "fresh"))
    chance, wanted = random.Random(seed), {}
    try:
        changed.rebuild()
        monkeypatch.setattr(changed, "rebuild", lambda: pytest.fail("nftables refused a change"))
        for _ in range(12):
            edit = {rules.key: chance.choice(POLICIES) for rules in POLICIES if chance.random() < 0.5}
            changes = {name: Guard(each.links, edit.get(each.rules.key, each.rules)) for name, each in wanted.items()}
            for number in chance.sample(range(1, 7), chance.randint(0, 3)):
                address = number + chance.choice([0, 10])
                changes[str(number)] = chance.choice([None, guard(address, chance.choice(POLICIES))])
            wanted = {name: each for name, each in changes.items() if each}

            changed.update(changes)

            fresh.rebuild(wanted)
            assert listing(changed) == listing(fresh)
    finally:
        for each in (changed, fresh):
            each.nftables.delete_table(each.table)
