"""Answering a sandbox's DNS questions."""

import dns.edns
import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdata
import dns.rdataclass
import dns.rrset
from dns.rdatatype import RdataType

from quotad.edge.protocol import HOST
from quotad.edge.tenants import Tenant, Tenants
from quotad.edge.upstream import Records, Upstream
from quotad.policy import names, verdicts
from quotad.policy.addresses import parse_address

# Real questions are far shorter, and parsing time grows with length.
MAX_QUESTION = 1024
_UDP_PAYLOAD = 1232
_ADDRESS_KINDS = (RdataType.A, RdataType.AAAA)
# HTTPS and SVCB are left out: they carry address hints, and keys that would hide the name in TLS.
_FORWARDED = (*_ADDRESS_KINDS, RdataType.CNAME, RdataType.MX, RdataType.SRV, RdataType.TXT)
# The one question, and at most an EDNS record.
_COUNTS = (bytes((0, 1, 0, 0, 0, 0, 0, 0)), bytes((0, 1, 0, 0, 0, 0, 0, 1)))


def parse_question(wire: bytes) -> dns.message.Message | None:
    if len(wire) > MAX_QUESTION or wire[4:12] not in _COUNTS:
        return None
    try:
        query = dns.message.from_wire(wire)
    except dns.exception.DNSException:
        return None
    is_question = query.opcode() == dns.opcode.QUERY and not query.flags & dns.flags.QR
    return query if is_question else None


class Answers:
    def __init__(self, tenants: Tenants, upstream: Upstream) -> None:
        self._tenants = tenants
        self._upstream = upstream

    async def answer(self, tenant: Tenant, wire: bytes, over_udp: bool) -> bytes | None:
        query = parse_question(wire)
        if query is None:
            tenant.deny("network.name_check", "(malformed)", 0, "dns")
            return None
        question = query.question[0]
        name = names.wire_name(question.name.to_text())
        allowed = name is not None and bool(verdicts.rules_for_name(tenant.policy, name))
        reply = dns.message.make_response(query, recursion_available=True, our_payload=_UDP_PAYLOAD, pad=0)

        is_local = name == HOST or not (allowed or tenant.observes)
        if name and is_local and (found := await self._service(tenant, name, question.rdtype)):
            reply.set_rcode(found.rcode)
            if found.data:
                reply.answer.append(dns.rrset.from_rdata_list(question.name, found.ttl, list(found.data)))
        elif name is None or not (allowed or tenant.observes):
            if not (name and self._is_search(tenant, name)):
                tenant.deny("network.allow", name or "(malformed)", 0, "dns")
            # Stub resolvers go on down their search list after NXDOMAIN, but give up after REFUSED.
            reply.set_rcode(dns.rcode.NXDOMAIN)
            if query.edns >= 0:
                blocked = dns.edns.EDEOption(dns.edns.EDECode.BLOCKED, "not in quotad's network.allow")
                reply.use_edns(payload=_UDP_PAYLOAD, options=[blocked])
        elif question.rdtype in _FORWARDED and question.rdclass == dns.rdataclass.IN:
            records = await self._upstream.look_up(name, question.rdtype)
            if records.data and not allowed:
                tenant.deny("network.allow", name, 0, "dns")
            if question.rdtype in _ADDRESS_KINDS:
                records = self._reachable(tenant, name, records)
            reply.set_rcode(records.rcode)
            # The chain is flattened: a client that was shown a CNAME might ask for a name that is not allowed.
            if records.data:
                reply.answer.append(dns.rrset.from_rdata_list(question.name, records.ttl, list(records.data)))
        most = min(max(query.payload, 512), _UDP_PAYLOAD) if over_udp else 65535
        return reply.to_wire(max_size=most, prefer_truncation=True)

    def _is_search(self, tenant: Tenant, name: str) -> bool:
        """With ndots:5, each look-up starts with several of these. Only the name itself counts as a denial."""
        in_cluster = bool(self._tenants.cluster_domain) and name.endswith(f".{self._tenants.cluster_domain}")
        stems = self._upstream.without_search_domain(name)
        return in_cluster or any(stem == HOST or verdicts.rules_for_name(tenant.policy, stem) for stem in stems)

    async def _service(self, tenant: Tenant, name: str, kind: RdataType) -> Records | None:
        """The edge's own name needs no rule. Nor does a Service's, which gives what `allow_private` opens."""
        if name == HOST:
            version = {RdataType.A: 4, RdataType.AAAA: 6}.get(kind)
            usable = version in {address.version for address in tenant.addresses}
            own = [str(address) for address in self._tenants.own_addresses if usable and address.version == version]
            return Records(data=[dns.rdata.from_text("IN", kind, address) for address in own], ttl=60)
        policy, domain = tenant.policy, self._tenants.cluster_domain
        if not (
            domain and policy.allow_private and kind in _ADDRESS_KINDS and name.split(".", 2)[2:] == [f"svc.{domain}"]
        ):
            return None
        records = await self._upstream.look_up(name, kind)
        opened = [rule.network for rule in policy.allow_private if rule.network]
        kept = [each for each in records.data if any(parse_address(each.to_text()) in network for network in opened)]
        return Records(records.rcode, kept, records.ttl)

    def _reachable(self, tenant: Tenant, name: str, records: Records) -> Records:
        kept = []
        for record in records.data:
            address = parse_address(record.to_text())
            if tenant.observes or verdicts.name_may_lead_to(tenant.policy, self._tenants.node, address):
                tenant.remember_answer(name, address, records.ttl)
                kept.append(record)
            else:
                tenant.deny("network.allow_private", str(address), 0, "dns")
        return Records(records.rcode, kept, records.ttl)
