"""The gateway, judged by what the provider received and by the official SDKs."""

import http.client
import json
import subprocess
import sys
import time
from collections import Counter
from decimal import Decimal

import psutil
import pytest
from genai_prices import Usage, calc_price

from quotad.edge import front
from quotad.errors import Refused
from tests.lab.daemon import QUOTAD, Daemon, shared_folder
from tests.lab.providers import KEY, Caller, Provider
from tests.lab.traffic import stops_growing, try_connect
from tests.lab.world import PRIVATE, eventually

ALL = {"upstreams": ["openai", "claude", "search"]}
CHAT = "/openai/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def shared_provider(world):
    provider = Provider(world.internet)
    yield provider
    provider.close()


@pytest.fixture
def provider(shared_provider):
    yield shared_provider
    shared_provider.flowing.set()
    shared_provider.requests, shared_provider.override, shared_provider.output = [], None, None


@pytest.fixture(scope="module")
def shared_daemon(shared_provider):
    daemon = Daemon(upstreams=shared_provider.settings).start()
    yield daemon
    assert KEY.encode() not in daemon.everything_kept()
    daemon.close()


@pytest.fixture
def hold(daemon, session, box):
    def attach(version=4, **profile):
        daemon.attach(session, box, **{"gateway": ALL} | profile)
        return Caller(box, version)

    return attach


def spent(daemon, session, calls):
    eventually(lambda: daemon.client.status(session)["used"]["api_calls"] == calls)
    return Decimal(str(daemon.client.status(session)["used"]["api_usd"]))


SDKS = """
import anthropic, openai
gpt, claude, said = openai.OpenAI(), anthropic.Anthropic(), [{"role": "user", "content": "hello " * 200}]
print(gpt.chat.completions.create(model="gpt-4o", messages=said).choices[0].message.content)
chunks = gpt.chat.completions.create(model="gpt-4o", messages=said, stream=True)
print("".join(each.choices[0].delta.content for each in chunks))
print(gpt.responses.create(model="gpt-4o", input=said).output_text)
print(*[each.delta for each in gpt.responses.create(model="gpt-4o", input=said, stream=True) if "delta" in each.type])
print(gpt.embeddings.create(model="text-embedding-3-small", input="a " * 600).data[0].embedding)
ask = {"model": "claude-haiku-4-5", "max_tokens": 100, "messages": said}
print(claude.messages.create(**ask).content[0].text)
with claude.messages.stream(**ask) as stream:
    print(stream.get_final_text())
for call in (lambda: gpt.chat.completions.create(model="new", messages=said), lambda: claude.messages.create(**ask)):
    try:
        call()
    except (openai.APIStatusError, anthropic.APIStatusError) as error:
        print(type(error).__name__, error.response.request.headers["x-stainless-retry-count"], error.message)
"""


def test_the_official_sdks_work_unchanged_and_each_class_of_token_is_priced_once(daemon, session, provider):
    provider.output = 50
    daemon.define(session, gateway=ALL, budgets={"api_usd": "$5"}, signals={"loop": {"above": 2}})
    env = daemon.env | {"OPENAI_API_KEY": "sk-the-users-own", "https_proxy": "http://proxy.test", "http_proxy": "a:1"}
    done = daemon.cli("run", "--session", session, "--profile", session, "--", sys.executable, "-c", SDKS, env=env)

    *answers, unpriced, looping = done.stdout.splitlines() or [done.stderr] * 2
    assert answers == [*["hello"] * 4, "[0.5]", "hello", "hello"], done.stderr
    assert unpriced.startswith("BadRequestError 0 ")
    assert "upstreams.openai.models" in unpriced
    assert looping.startswith("PermissionDeniedError 0 ")
    assert "quotad: this call was made 2 times already" in looping
    assert len(provider.requests) == 7
    assert "sk-the-users-own" not in str(provider.requests)
    gpt = calc_price(Usage(input_tokens=1000, cache_read_tokens=400, output_tokens=50), "gpt-4o")
    cached = Usage(input_tokens=1000, cache_read_tokens=400, cache_write_tokens=500, output_tokens=50)
    others = 2 * calc_price(cached, "claude-haiku-4-5").total_price + Decimal("0.00002")
    assert spent(daemon, session, 7) == 4 * gpt.total_price + others


def test_only_a_profiles_upstreams_and_their_declared_routes_are_reached(hold, provider, box, v):
    port = int(provider.settings["claude"]["url"].rpartition(":")[2])
    assert try_connect(box, PRIVATE[v], port) == "open"
    caller = hold(v, gateway={"upstreams": ["openai", "search"]})
    assert try_connect(box, PRIVATE[v], port) == "refused"
    assert caller.call("/search/search?q=a%20b").json == {"path": "/api/search?q=a%20b"}
    tricks = [
        "/claude/v1/models",
        "/openai/organization/admin_api_keys",
        "/openai/models/../organization/users",
        "/openai/models/..",
        "/openai/models/%2e%2e",
        "/openai/models/..%2forganization",
        "/openai/models/%252e%252e",
        "/openai/models/..;",
        "/openai/models/a\\..\\b",
        "/openai//models",
        "/openai@other.test/models",
        "/search/jobs/",
        "http://other.test/openai/models",
    ]
    assert {caller.call(path).code for path in tricks} == {"not_allowed"}
    assert caller.call("/search/jobs/1", method="DELETE").code == "not_allowed"
    assert len(provider.requests) == 1

    headers = {"Host": "other.test", "OpenAI-Organization": "theirs", "Authorization": "Bearer mine", "X-Key": "mine"}
    caller.call("/openai/v1/models", headers=headers)
    assert not {"other.test", "theirs", "mine", "Bearer mine"} & set(provider.requests[-1].headers.values())

    provider.override = lambda request: (307, {}, {"Location": "/v1/organization"})
    reply = caller.dime()
    assert (reply.code, "location" in reply.headers, len(provider.requests)) == ("not_allowed", False, 3)


def test_the_key_is_in_no_reply(hold, provider):
    caller, key = hold(), KEY.encode()
    replies = [
        (400, {"error": f"bad key {KEY}"}, {"X-Request-Id": KEY, "Set-Cookie": KEY}),
        (401, {"error": f"bad key {KEY[:12]}***{KEY[-4:]}"}, {}),
        (200, [b"data: " + key[:9], key[9:] + b"\n\n"], {}),
    ]
    for reply in replies:
        provider.override = lambda request, reply=reply: reply
        for found in (caller.dime(), caller.call("/search/jobs/1")):
            assert KEY[:12] not in str(found)


def test_a_stream_is_passed_on_as_it_arrives_and_one_that_breaks_off_is_charged_in_full(
    daemon, session, hold, provider
):
    provider.output, caller = 10, hold(budgets={"api_usd": "1"})
    assert caller.dime(stream=True).body.endswith(b"[DONE]\n\n")
    assert spent(daemon, session, 1) == Decimal("0.001")

    provider.flowing.clear()
    connection = caller.start_dime(stream=True)
    response = connection.getresponse()
    assert b"hel" in response.read1()
    provider.flowing.set()
    response.read()

    def breaks_off():
        yield b"data: {}\n\n"
        time.sleep(0.1)
        raise OSError

    before, provider.override = spent(daemon, session, 2), lambda request: (200, breaks_off(), {})
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        caller.dime(stream=True)
    assert spent(daemon, session, 3) == before + Decimal("0.1")


def test_a_stream_that_the_caller_drops_is_stopped_and_charged_what_was_reserved(daemon, session, hold, provider):
    sent = []

    def endless():
        while len(sent) < 2000:
            sent.append(time.sleep(0.005))
            yield b'data: {"choices": []}\n\n'

    provider.override = lambda request: (200, endless(), {})
    connection = hold().start_dime(stream=True)
    connection.getresponse().close()
    connection.close()
    assert spent(daemon, session, 1) == Decimal("0.1")
    assert stops_growing(lambda: len(sent))
    assert len(sent) < 500


def test_of_fifty_parallel_dimes_against_a_dollar_ten_are_admitted(daemon, session, hold, provider, box):
    caller = hold(budgets={"api_usd": "$1"})
    provider.flowing.clear()
    connections = [caller.start_dime() for _ in range(50)]
    eventually(lambda: 'result="budget_in_use",upstream="openai"} 40' in daemon.client.call("GET", "/metrics"))
    assert daemon.client.status(session)["state"] == "open"
    provider.flowing.set()
    replies = [caller.finish(each) for each in connections]
    assert Counter(reply.code for reply in replies) == {"ok": 10, "budget_in_use": 40}
    assert (spent(daemon, session, 10), daemon.client.status(session)["state"]) == (1, "open")

    refusal = caller.dime()
    assert (refusal.status, refusal.headers["x-should-retry"]) == (402, "false")
    assert "budgets.api_usd has $1.00 spent of $1.00" in refusal.json["error"]["message"]
    assert (daemon.wait_for_trip(session)["rule"], box.frozen, len(provider.requests)) == ("budgets.api_usd", True, 10)

    with pytest.raises(Refused, match="exhausted"):
        daemon.client.command(session, "resume", "a test")
    daemon.client.override(session, "budgets.api_usd", "$2", ttl="1h", reason="a test")
    daemon.client.command(session, "resume", "a test")
    assert caller.dime().code == "ok"


def test_not_one_call_is_made_past_the_count_and_the_trip_revokes_and_pages(own_daemon, provider, box, vault, owner):
    settings = {"issuers": {"vault": vault.settings}, "receivers": {"owner": owner.settings}}
    daemon = own_daemon(upstreams=provider.settings, **settings).start()
    daemon.attach("counted", box, gateway=ALL, budgets={"api_calls": 3})
    daemon.client.add_credential("counted", "vault", (token := vault.new_token())["accessor"], type="accessor")
    caller = Caller(box)
    assert [caller.call(f"/search/search?q={each}").code for each in range(3)] == ["ok"] * 3
    assert vault.accepts(token)
    assert caller.call("/search/search").code == "budget_exhausted"
    assert eventually(lambda: owner.data("trip.firing"))[0]["rule"] == "budgets.api_calls"
    eventually(lambda: not vault.accepts(token))
    assert (len(provider.requests), spent(daemon, "counted", 3)) == (3, Decimal("0.015"))


def test_an_observed_session_passes_its_budget(daemon, session, hold, provider):
    caller = hold(mode="observe", budgets={"api_usd": "0.15"}, signals={"loop": {"above": 1}})
    assert [caller.dime(messages=HELLO).code for _ in range(3)] == ["ok"] * 3
    assert eventually(lambda: daemon.events(session, "would_trip"))[0]["rule"] == "budgets.api_usd"
    assert eventually(lambda: daemon.events(session, "signal"))[0]["rule"] == "signals.loop"


def test_output_is_bounded_to_what_the_budget_affords_and_the_reply_says_so(hold, provider):
    caller, provider.output = hold(budgets={"api_usd": "$2"}), 16000
    for bound in (16384, 4000):
        reply = caller.call(CHAT, {"model": "dime", "messages": [{"role": "user", "content": str(bound)}]})
        assert (
            int(reply.headers["quotad-max-output-tokens"])
            == provider.requests[-1].json["max_completion_tokens"]
            == bound
        )
        provider.output = 10
    assert "quotad-max-output-tokens" not in caller.dime().headers
    caller.call(CHAT, b'{"model": "dime", "max_tokens": 999999, "max_tokens": 5, "messages": []}')
    assert b"999999" not in provider.requests[-1].body


def turns(count, arguments=lambda turn: "{}", name="read"):
    conversation = list(HELLO)
    for turn in range(count):
        call = {"id": f"call_{turn}", "type": "function", "function": {"name": name, "arguments": arguments(turn)}}
        conversation.append({"role": "assistant", "content": f"try {turn}", "tool_calls": [call]})
        conversation.append({"role": "tool", "tool_call_id": f"call_{turn}", "content": "no such file"})
    return conversation


LOOPS = {
    "repeat": (lambda turn: HELLO, 3),
    "oscillation": (lambda turn: [{"role": "user", "content": "AB"[turn % 2]}], 6),
    "cycle": (lambda turn: [{"role": "user", "content": "ABCDE"[turn % 5]}], 15),
    "growing": (lambda turn: turns(turn + 1), 3),
    "growing-oscillation": (lambda turn: turns(turn + 1, lambda each: str(each % 2)), 7),
    "progress": (lambda turn: turns(turn + 1, lambda each: str(each * (each % 2))), 20),
    "polling": (lambda turn: turns(turn + 1, name="wait"), 20),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_a_loop_is_refused_and_raises_a_signal(daemon, session, hold, provider, kind):
    (conversation, admitted), caller = LOOPS[kind], hold(signals={"loop": {"above": 3, "polling_tools": ["wait"]}})
    codes = []
    while len(codes) < 20 and "loop_detected" not in codes:
        codes.append(caller.dime(messages=conversation(len(codes)), user=f"try {len(codes)}").code)
    assert len(provider.requests) == codes.count("ok") == admitted
    if admitted < 20:
        assert eventually(lambda: daemon.client.status(session)["signals"])[0]["rule"] == "signals.loop"
    assert caller.dime().code == "ok"


def test_retries_and_declared_polling_are_no_loop_and_a_profile_may_make_one_trip(daemon, session, hold, provider, box):
    caller = hold(signals={"loop": {"above": 2, "action": "pause"}})
    provider.override = lambda request: (529, {"error": {"code": "overloaded"}}, {})
    assert {caller.dime(messages=HELLO).code for _ in range(6)} == {"overloaded"}
    assert spent(daemon, session, 6) == 0
    provider.override = lambda request: (504, {"error": {"code": "timeout"}}, {})
    assert {caller.dime(messages=HELLO).code for _ in range(6)} == {"timeout"}
    provider.override = None
    assert {caller.call("/search/jobs/1").code for _ in range(6)} == {"ok"}
    bodies = [b'{"a": 1, "b": 2}', b'{"b":2,"a":1}', b'{ "a":1, "b":2 }']
    assert [caller.call("/search/jobs/1", body).code for body in bodies] == ["ok", "ok", "loop_detected"]
    assert (daemon.wait_for_trip(session)["rule"], box.frozen) == ("signals.loop", True)


def edge_of(daemon):
    return next(each for each in psutil.Process(daemon.process.pid).children() if "quotad.edge" in each.cmdline())


@pytest.mark.parametrize("victim", ["edge", "both"])
def test_spend_survives_a_kill_in_the_middle_of_a_stream(own_daemon, provider, box, victim):
    daemon = own_daemon(upstreams=provider.settings).start()
    daemon.attach("killed", box, gateway=ALL, budgets={"api_usd": "0.25"})
    provider.output, caller = 500, Caller(box)
    assert caller.dime().code == "ok"
    assert spent(daemon, "killed", 1) == Decimal("0.05")
    provider.flowing.clear()
    assert caller.start_dime(stream=True).getresponse().read1()
    if victim == "edge":
        edge_of(daemon).kill()
    else:
        daemon.kill()
        daemon.start()
    provider.flowing.set()
    assert spent(daemon, "killed", 2) == Decimal("0.15")
    eventually(lambda: not daemon.client.sessions()["daemon"]["faults"])
    assert [caller.dime().code for _ in range(2)] == ["ok", "budget_exhausted"]


def test_a_stream_outlives_the_enforcer_and_is_settled_by_the_next(own_daemon, provider, box, closing):
    daemon = own_daemon(upstreams=provider.settings, start_edge=False)
    closing(daemon.start_edge())
    daemon.start()
    eventually(lambda: not daemon.client.sessions()["daemon"]["faults"])
    daemon.attach("outlived", box, gateway=ALL, budgets={"api_usd": "1"})
    provider.output, caller = 10, Caller(box)
    provider.flowing.clear()
    response = caller.start_dime(stream=True).getresponse()
    daemon.kill()
    provider.flowing.set()
    assert response.read().endswith(b"[DONE]\n\n")

    waiting = caller.start_dime()
    assert stops_growing(lambda: len(provider.requests))
    daemon.start()
    assert caller.finish(waiting).code == "ok"
    assert spent(daemon, "outlived", 2) == Decimal("0.002")


def test_label_budgets_are_shared_by_sessions_and_shown(own_daemon, provider, new_box):
    daemon = own_daemon(upstreams=provider.settings)
    daemon.profiles["a"] = {"gateway": ALL}
    daemon.label_budgets = [
        {"label": "user", "per": "day", "api_usd": "$0.20"},
        {"label": "user", "value": "vip", "per": "day", "api_usd": "$5"},
        {"label": "tenant", "per": "month"},
    ]
    daemon.write_policy()
    daemon.start()

    def caller(session, user):
        daemon.client.attach(
            session, labels={"profile": "a", "user": user, "tenant": "acme"}, **(box := new_box()).target
        )
        return Caller(box)

    first, second, vip = caller("first", "u1"), caller("second", "u1"), caller("third", "vip")
    assert [each.dime().code for each in (first, second, vip, vip, vip)] == ["ok"] * 5
    assert "api_usd of user=u1" in first.dime().json["error"]["message"]
    assert daemon.wait_for_trip("first")["rule"] == "label_budgets.api_usd"
    with pytest.raises(Refused, match="raise it under label_budgets"):
        daemon.client.command("first", "resume", "a test")

    daemon.kill()
    daemon.start()
    rows = json.loads(daemon.cli("spend", "--json").stdout)
    assert [(row["value"], row["api_usd"]["used"], row["api_usd"]["limit"]) for row in rows] == [
        ("acme", 0.5, None),
        ("u1", 0.2, 0.2),
        ("vip", 0.3, 5),
    ]
    assert "$0.20 of $0.20" in daemon.cli("spend", "user=u1").stdout
    daemon.label_budgets[0]["api_usd"] = "$0.30"
    daemon.reload()
    daemon.client.command("first", "resume", "a test")
    assert [each.dime().code for each in (first, second)] == ["ok", "budget_exhausted"]


def test_requests_past_the_caps_are_refused_and_slow_readers_hold_little(daemon, hold, provider):
    caller = hold()
    assert caller.call(CHAT, headers={"Content-Length": str(front.MAX_BODY + 1)}, method="POST").status == 413
    nested = b'{"model": "dime", "max_tokens": 1, "a": %s}'
    assert caller.call(CHAT, nested % (b"[" * 200 + b"]" * 200)).code == "ok"
    assert caller.call(CHAT, nested % (b"[" * 300 + b"]" * 300)).code == "too_large"
    assert caller.call(CHAT, nested % (b"[" * 10**5 + b"]" * 10**5)).status == 400
    assert caller.call(CHAT, nested % (b"[" + b"[]," * 10**6 + b"0]")).code == "too_large"
    assert caller.dime(messages=[{"role": "user", "content": "a, " * 10**6}]).code == "ok"

    provider.flowing.clear()
    connections = [caller.start_dime() for _ in range(front.MAX_CALLS)]
    eventually(lambda: len(provider.requests) == 2 + front.MAX_CALLS, 20)
    assert caller.dime().code == "too_many_calls"
    provider.flowing.set()
    assert {caller.finish(each).code for each in connections} == {"ok"}

    sent, before = [], edge_of(daemon).memory_info().rss
    event = b"data: " + b"x" * (1 << 16) + b"\n\n"
    provider.override = lambda request: (200, (sent.append(1) or event for _ in range(4000)), {})
    unread = [caller.start_dime(stream=True) for _ in range(10)]
    eventually(lambda: sent and stops_growing(lambda: len(sent)), 20)
    assert len(sent) < 10 * 4000 / 4
    assert edge_of(daemon).memory_info().rss - before < 30 << 20
    for connection in unread:
        connection.close()


def test_a_rotated_key_is_used_without_a_restart(own_daemon, provider, box, tmp_path):
    (key := tmp_path / "key").write_text("sk-old\r\n")
    daemon = own_daemon(upstreams={"openai": provider.settings["openai"] | {"key": {"file": str(key)}}}).start()
    daemon.attach("rotated", box, gateway={"upstreams": "OpenAI"})
    caller = Caller(box)
    assert "rejects this node's key" in caller.dime().json["error"]["message"]
    key.write_text(KEY)
    eventually(lambda: time.sleep(0.2) or caller.dime().code == "ok", 10)
    assert "declare no upstream claude" in daemon.run("undeclared", "true", gateway=ALL).stderr


def test_a_command_with_a_private_daemon_leaves_the_nodes_gateway_alone(daemon, hold, provider):
    caller = hold()
    env = daemon.env | {"QUOTAD_UPSTREAMS": "{}"}
    (folder := shared_folder()).joinpath("policy.yaml").write_text("version: 1\nprofiles: [{name: a}]")
    command = [QUOTAD, "run", "--policy", folder / "policy.yaml", "--", "sh", "-c", "echo held; read line"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as alone:
        assert alone.stdout.readline() == b"held\n"
        assert caller.dime().status == 200


def test_a_bound_is_lowered_to_what_the_calls_in_flight_leave(hold, provider):
    caller = hold(budgets={"api_usd": "$0.25"})
    provider.flowing.clear()
    first = caller.start_dime()
    eventually(lambda: provider.requests)

    second = caller.start(CHAT, {"model": "dime", "messages": HELLO})

    eventually(lambda: len(provider.requests) == 2)
    assert provider.requests[-1].json["max_completion_tokens"] == 1500
    provider.flowing.set()
    assert [caller.finish(each).code for each in (first, second)] == ["ok", "ok"]


def test_resume_is_refused_at_a_label_budget_that_no_float_holds_exactly(own_daemon, provider, box):
    daemon = own_daemon(upstreams=provider.settings)
    # As a float, 0.15 is a little less.
    daemon.label_budgets = [{"label": "profile", "per": "month", "api_usd": "$0.15"}]
    daemon.start().attach("job", box, gateway=ALL)
    assert [Caller(box).dime().code for _ in range(2)] == ["ok", "budget_exhausted"]
    daemon.wait_for_trip("job")
    with pytest.raises(Refused, match="raise it under label_budgets"):
        daemon.client.command("job", "resume", "a test")
    assert box.frozen
