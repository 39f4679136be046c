"""Seeded fuzzing of everything that reads a sandbox's bytes."""

import asyncio
from contextlib import suppress
from itertools import pairwise

import dns.message
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quotad.edge.answers import Answers
from quotad.edge.http_requests import MAX_HEAD, BadRequest, RequestChecker
from quotad.edge.protocol import Report
from quotad.edge.relay import may_name_a_site
from quotad.edge.tenants import Tenant, Tenants
from quotad.edge.tls_hello import MAX_HELLO, BadHello, HelloReader
from quotad.edge.upstream import Records, Upstream
from quotad.policy.names import wire_name
from quotad.policy.network import NetworkPolicy
from tests.lab.asking import client_hello, request

HELLO = client_hello("allowed.test")
POST = b"POST / HTTP/1.1\r\nHost: allowed.test\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n"
QUESTION = dns.message.make_query("allowed.test", "A", use_edns=0, id=1).to_wire()
thorough = settings(max_examples=1000)
cuts = st.lists(st.integers(0, 600), max_size=8)


def pieces(data, points):
    return [data[start:end] for start, end in pairwise([0, *sorted(points), None]) if data[start:end]]


@st.composite
def damaged(draw, sample):
    data = bytearray(sample)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


@given(cuts, cuts)
def test_a_hello_reads_the_same_however_it_is_split(record_cuts, packet_cuts):
    stream = b"".join(b"\x16\x03\x01" + len(part).to_bytes(2) + part for part in pieces(HELLO[5:], record_cuts))
    reader = HelloReader()
    *early, last = [reader.feed(packet) for packet in pieces(stream, packet_cuts)]
    assert (any(early), last) == (False, "allowed.test")


@thorough
@given(damaged(HELLO))
def test_a_damaged_hello_gives_only_a_name_that_it_holds(data):
    with suppress(BadHello):
        name = HelloReader().feed(data)
        assert name is None or name.encode() in data.lower()


@given(cuts)
def test_requests_pass_unchanged_however_they_are_split(points):
    stream, checker = request("Allowed.Test.:80") + POST + request("allowed.test"), RequestChecker()
    assert b"".join(map(checker.feed, pieces(stream, points))) == stream


@thorough
@given(damaged(POST), cuts)
def test_no_damage_smuggles_a_request_for_another_host(first, points):
    checker, passed = RequestChecker(), b""
    with suppress(BadRequest):
        for piece in pieces(request("allowed.test") + first + request("other.test"), points):
            passed += checker.feed(piece)
    # It may pass as the rest of a chunk whose size was damaged, but then no server reads it as a request.
    assert b"other.test" not in passed or b"\r\n5\r\nhello\r\n0\r\n" not in passed


def test_an_endless_opening_is_refused():
    reader, checker = HelloReader(), RequestChecker()
    reader.feed(b"\x16\x03\x01\x00\x04\x01\xff\xff\xff")
    checker.feed(b"GET / HTTP/1.1\r\nX: ")
    with pytest.raises(BadHello, match="too long"):
        [reader.feed(b"\x16\x03\x01\x00\x01x") for _ in range(MAX_HELLO)]
    with pytest.raises(BadRequest, match="too long"):
        [checker.feed(b"x" * 100) for _ in range(MAX_HEAD // 50)]


@pytest.mark.parametrize(
    ("opening", "may"),
    [
        (HELLO, True),
        (POST, True),
        (b"\r\n\r\n", True),
        (b"GET /unfinished", True),
        (b"SSH-2.0-x / http/1.1\r\n", True),
        (b"SSH-2.0-OpenSSH_9.2 Debian\r\n", False),
        (b"002egit-upload-pack /a.git\0host=allowed.test\0", False),
        (b"*1\r\n$4\r\nPING\r\n", False),
        (b"\0\0\0\x08\x04\xd2\x16/", False),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_only_what_no_web_server_would_take_goes_unchecked(opening, may):
    assert may_name_a_site(opening) == may


def test_an_upgrade_that_offers_more_than_a_websocket_stays_checked():
    checker = RequestChecker()
    checker.feed(request("allowed.test", extra="Connection: upgrade\r\nUpgrade: h2c\r\nUpgrade: websocket\r\n"))
    assert not checker.wants_websocket


@given(st.integers(245, 260), st.booleans())
def test_every_name_that_is_read_can_be_reported(length, dotted):
    name = wire_name(("abcdefg." * 40)[: length - 1] + "x" + "." * dotted)
    assert (name is None) == (length > 253)
    assert Report(denials=[("t", "network.allow", name or "(malformed)", 443, "tcp", 1)]).denials


class RecordingUpstream(Upstream):
    def __init__(self):
        super().__init__()
        self.asked = set()

    async def look_up(self, name, _kind):
        self.asked.add(name)
        return Records()


@thorough
@given(damaged(QUESTION) | st.binary(max_size=60))
def test_a_damaged_question_sends_nothing_upstream_but_an_allowed_name(wire):
    upstream, tenants = RecordingUpstream(), Tenants()
    tenant = Tenant("t", [], NetworkPolicy.model_validate({"allow": ["allowed.test"]}))

    reply = asyncio.run(Answers(tenants, upstream).answer(tenant, wire, over_udp=True))

    assert upstream.asked <= {"allowed.test"}
    assert reply is None or dns.message.from_wire(reply).id == int.from_bytes(wire[:2])
