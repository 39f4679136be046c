"""Asking the node's resolver. Only a checked name and a record type ever reach it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import dns.asyncresolver
import dns.exception
import dns.name
import dns.rcode
import dns.rdata
import dns.resolver
from dns.rdatatype import RdataType

from quotad.policy.addresses import Address

_LONGEST_CHAIN = 8
_CACHED_NAMES = 10_000
_TIMEOUT = 4.0
_CONFIGURATION_SECONDS = 5


@dataclass(frozen=True)
class Records:
    rcode: dns.rcode.Rcode = dns.rcode.NOERROR
    data: Sequence[dns.rdata.Rdata] = ()
    ttl: int = 0


class Upstream:
    def __init__(self) -> None:
        self.servers: Sequence[Address] = ()
        """Empty: those in /etc/resolv.conf."""
        self._cache = dns.resolver.LRUCache(_CACHED_NAMES)
        self._resolver: dns.asyncresolver.Resolver | None = None
        self._configured_at = 0.0

    def _current_resolver(self) -> dns.asyncresolver.Resolver:
        # DHCP and VPN clients rewrite resolv.conf.
        if self._resolver is None or time.monotonic() - self._configured_at > _CONFIGURATION_SECONDS:
            resolver = dns.asyncresolver.Resolver(configure=False)
            with suppress(dns.resolver.NoResolverConfiguration):
                resolver.read_resolv_conf("/etc/resolv.conf")
            if self.servers:
                resolver.nameservers = [str(server) for server in self.servers]
            resolver.cache, resolver.lifetime, resolver.timeout = self._cache, _TIMEOUT, _TIMEOUT / 3
            self._resolver, self._configured_at = resolver, time.monotonic()
        return self._resolver

    def without_search_domain(self, name: str) -> list[str]:
        """What a stub resolver with the node's search list may have been asked for."""
        suffixes = [f".{domain.to_text(omit_final_dot=True).lower()}" for domain in self._current_resolver().search]
        return [name.removesuffix(suffix) for suffix in suffixes if name.endswith(suffix)]

    async def look_up(self, name: str, kind: RdataType) -> Records:
        """The records at the end of the name's CNAME chain, with the chain's shortest TTL."""
        asked, expires = dns.name.from_text(name), float("inf")
        try:
            for _ in range(_LONGEST_CHAIN):
                answer = await self._current_resolver().resolve(asked, kind, raise_on_no_answer=False)
                expires = min(expires, answer.expiration)
                if answer.rrset:
                    return Records(data=list(answer.rrset), ttl=max(round(expires - time.time()), 0))
                if answer.canonical_name == asked:
                    return Records()
                # Some resolvers return a CNAME without following it.
                asked = answer.canonical_name
        except dns.resolver.NXDOMAIN:
            return Records(dns.rcode.NXDOMAIN)
        except dns.exception.DNSException:
            pass
        return Records(dns.rcode.SERVFAIL)
