"""The `network` section: destinations, sources and ports."""

import hashlib
import re
from collections import defaultdict
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_interface
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    WithJsonSchema,
    model_serializer,
    model_validator,
)

from quotad.policy import addresses, names
from quotad.policy.base import AnyCase, OneOrMany, Section, scalar

PUBLIC = "public"
WEB_PORTS = ((80, 80), (443, 443))

Protocol = Literal["tcp", "udp", "icmp"]
PortRange = tuple[int, int]


def parse_ports(value: object) -> PortRange:
    found = re.fullmatch(r"(\d{1,5})(?:\s*-\s*(\d{1,5}))?", scalar(value).strip(), re.ASCII)
    low, high = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= low <= high <= 65535:
        raise ValueError(f"{value!r} is not a port; write 1 to 65535, or a range such as 8000-8100")
    return low, high


def format_ports(ports: PortRange) -> int | str:
    return ports[0] if ports[0] == ports[1] else f"{ports[0]}-{ports[1]}"


def split_host_port(text: str) -> tuple[str, str | None]:
    text = text.strip()
    if "://" in text:
        host = text.partition("://")[2].partition("/")[0].rpartition("@")[2]
        raise ValueError(f"a rule takes a host, not a URL; write {host!r}")
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", text):
        return bracketed[1], bracketed[2]
    host, _, port = text.partition(":")
    return (host.strip(), port) if text.count(":") == 1 else (text, None)


def parse_listen(value: object) -> tuple[str, int]:
    host, port = split_host_port(scalar(value))
    if not host or port is None:
        raise ValueError(f"cannot read {value!r}; write an address and port such as 127.0.0.1:9477")
    return host, parse_ports(port)[0]


def _parse_network(text: str) -> addresses.Network | None:
    if "%" in text or not (":" in text or text[:1].isdigit()):
        return None
    try:
        interface = ip_interface(text)
    except ValueError:
        return None
    network = interface.network
    if interface.ip != network.network_address:
        raise ValueError(f"{text!r} is ambiguous; write {network} for the range or {interface.ip} for one host")
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def parse_host(value: object) -> str:
    """`public`, an address, a CIDR, a name or a wildcard, in its one spelling."""
    text = scalar(value).strip()
    if network := _parse_network(text):
        return str(network.network_address if network.num_addresses == 1 else network)
    if text.lower() in {"*", "any", "all"}:
        raise ValueError(f"{text!r} is not a host; write `public` for any public address")
    wildcard = "*." if text.startswith("*.") else ""
    name = names.typed_name(text.removeprefix(wildcard))
    if name is None:
        raise ValueError(
            f"{text[:260]!r} is not an address, a CIDR or a host name; "
            'write a form such as 203.0.113.7:443, 203.0.113.0/24, pypi.org or "*.example.com"'
        )
    return wildcard + name


Host = Annotated[str, BeforeValidator(parse_host)]
Ports = Annotated[
    PortRange,
    BeforeValidator(parse_ports),
    PlainSerializer(format_ports, return_type=Any),
    WithJsonSchema({"type": ["integer", "string"], "examples": [443, "8000-8100"]}),
]


class Rule(Section):
    host: Host
    ports: Annotated[tuple[Ports, ...], OneOrMany, Field(min_length=1)] | None = None
    """Ports or ranges. Omitted: 80 and 443 for a name, every port for an address."""
    protocol: Annotated[Protocol, AnyCase] | None = None
    """Omitted: TCP if there are ports or a name, otherwise every protocol."""

    @cached_property
    def network(self) -> addresses.Network | None:
        return _parse_network(self.host)

    @cached_property
    def is_name(self) -> bool:
        return self.network is None and self.host != PUBLIC

    @cached_property
    def service(self) -> tuple[Protocol | None, tuple[PortRange, ...]]:
        """The protocol and ports, with defaults filled in. None and () mean all."""
        ports = self.ports or (WEB_PORTS if self.is_name else ())
        return self.protocol or ("tcp" if ports else None), ports

    def covers(self, protocol: str, port: int | None) -> bool:
        """Whether the rule opens this service; with no port, whether it opens any port."""
        own_protocol, ports = self.service
        in_range = not ports or port is None or any(low <= port <= high for low, high in ports)
        return own_protocol in (None, protocol) and in_range

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        if self.protocol == "icmp" and self.ports:
            raise ValueError("ICMP has no ports; leave `ports` out")
        if self.is_name and self.protocol not in (None, "tcp"):
            raise ValueError(f"a name can be checked only over TCP; for {self.protocol}, give the address")
        return self

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host and self.ports else self.host
        ports = ",".join(str(format_ports(ports)) for ports in self.ports or ())
        return host + (f":{ports}" if ports else "") + (f" ({self.protocol})" if self.protocol else "")


class Destination(Rule):
    """Where a sandbox may connect. `HOST` and `HOST:PORT` are short forms."""

    host: Host = Field(alias="to")
    """`public`, an address, a CIDR, a name, or `*.` and a name."""

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, value: object) -> object:
        if isinstance(value, dict | cls):
            return value
        host, port = split_host_port(scalar(value))
        return {"to": host} if port is None else {"to": host, "ports": [port]}

    @model_serializer(mode="wrap")
    def _to_short_form(self, long_form: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        short = info.context == "written" and self.protocol is None and len(self.ports or ()) < 2
        return str(self) if short else long_form(self)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        return {"anyOf": [{"type": "string"}, handler(core_schema)]}


class Source(Rule):
    """Who may connect to a sandbox."""

    host: Host = Field(alias="from")
    """`public`, an address or a CIDR."""

    @model_validator(mode="after")
    def _no_names(self) -> Self:
        if self.is_name:
            raise ValueError(f"a caller cannot be known by name; give the address or CIDR of {self.host}")
        return self


def _reaches_public(rule: Destination) -> Destination:
    network = rule.network
    if network and (
        addresses.is_wholly_private(network)
        or (network.num_addresses == 1 and network.network_address in addresses.METADATA)
    ):
        raise ValueError(f"{rule.host} is private, so `allow` would open nothing; move it to `allow_private`")
    return rule


def _is_address(rule: Destination) -> Destination:
    if rule.network is None:
        raise ValueError(f"`allow_private` takes addresses; put {rule.host} in `allow`, and its address here")
    return rule


class NetworkPolicy(Section):
    """Who a sandbox may talk to. Omitted: nothing in, nothing out."""

    allow: Annotated[tuple[Annotated[Destination, AfterValidator(_reaches_public)], ...], OneOrMany] = ()
    """Public destinations."""
    allow_private: Annotated[tuple[Annotated[Destination, AfterValidator(_is_address)], ...], OneOrMany] = ()
    """The only way to a private address, a neighbour or the node."""
    inbound: Annotated[tuple[Source, ...], OneOrMany] = ()
    """Callers that may open a connection to the sandbox."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    @cached_property
    def name_rules(self) -> dict[str, list[Destination]]:
        by_pattern = defaultdict(list)
        for rule in self.allow:
            if rule.is_name:
                by_pattern[rule.host].append(rule)
        return dict(by_pattern)

    @cached_property
    def address_rules(self) -> list[Destination]:
        return [rule for rule in self.allow if not rule.is_name]

    @cached_property
    def public_rules(self) -> list[Destination]:
        return [rule for rule in self.allow if rule.host == PUBLIC]
