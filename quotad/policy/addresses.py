"""Which addresses are private. The firewall's sets, the edge and `policy explain` all read these tables."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from socket import AF_INET, AF_INET6, inet_ntop

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# IANA's special-purpose registry, less the documentation ranges, which count as public.
PRIVATE_V4 = tuple(
    IPv4Network(text)
    for text in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",
    )
)

METADATA: frozenset[Address] = frozenset(
    ip_address(text)
    for text in (
        "169.254.169.254",  # nearly every cloud
        "169.254.169.252",  # GKE metadata server
        "169.254.170.2",  # AWS ECS
        "169.254.170.23",  # AWS EKS pod identity
        "fd00:ec2::254",
        "fd00:ec2::23",
        "fd20:ce::254",  # Google Cloud
        "168.63.129.16",  # Azure's wire server, at a public address
        "100.100.100.200",  # Alibaba Cloud
        "169.254.0.23",  # Tencent Cloud
        "192.0.0.192",  # Oracle Cloud
        "fd00:c1::a9fe:a9fe",
        "169.254.42.42",  # Scaleway
        "fd00:42::42",
        "fe80::a9fe:a9fe",  # OpenStack
    )
)

_NAT64 = IPv6Network("64:ff9b::/96")
# Teredo and 6to4 carry IPv4 addresses inside them, so they are private whatever they carry.
_SPECIAL_V6 = (IPv6Network("2001::/23"), IPv6Network("2002::/16"))


def through_nat64(address: IPv4Address) -> IPv6Address:
    return _NAT64[int(address)]


def _private_v6() -> tuple[IPv6Network, ...]:
    """Everything outside global unicast. NAT64 is as private as the IPv4 address that it carries."""
    outside_global = IPv6Network("::/0").address_exclude(IPv6Network("2000::/3"))
    return (
        *(
            part
            for block in outside_global
            for part in (block.address_exclude(_NAT64) if _NAT64.subnet_of(block) else [block])
        ),
        *_SPECIAL_V6,
        *(IPv6Network((through_nat64(v4.network_address), 96 + v4.prefixlen)) for v4 in PRIVATE_V4),
    )


PRIVATE_V6 = _private_v6()


def parse_address(text: str) -> Address:
    """An address, with the socket API's `::ffff:a.b.c.d` read as the IPv4 address that it stands for."""
    address = ip_address(text.partition("%")[0])
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def family_of(address: Address) -> int:
    return AF_INET if address.version == 4 else AF_INET6


def address_text(address: Address) -> str:
    """`str` is slow for IPv6."""
    return inet_ntop(family_of(address), address.packed)


def is_private(address: Address) -> bool:
    return any(address in block for block in (PRIVATE_V4 if address.version == 4 else PRIVATE_V6))


def is_wholly_private(network: Network) -> bool:
    blocks = PRIVATE_V4 if network.version == 4 else PRIVATE_V6
    return any(network.network_address in block and network.broadcast_address in block for block in blocks)


def metadata_addresses(extra: Iterable[Address] = ()) -> frozenset[Address]:
    """The metadata addresses, with their NAT64 spellings."""
    plain = METADATA.union(extra)
    return plain.union(through_nat64(address) for address in plain if isinstance(address, IPv4Address))
