"""Prices, bounds, replies and routes."""

import json
import time
from decimal import Decimal
from itertools import pairwise

import pytest
from genai_prices import Usage, calc_price, extract_usage
from hypothesis import given
from hypothesis import strategies as st

from quotad.gateway import calls
from quotad.gateway.prices import Prices, Tokens
from quotad.gateway.refusals import Refusal
from quotad.gateway.replies import Reading, Redactor, StreamReading, tokens_of
from quotad.gateway.upstreams import Upstream
from quotad.policy.units import parse_dollars
from tests.lab import providers

PRICES = {kind: Prices(kind, Upstream(kind=kind)) for kind in ("openai", "anthropic")}
counts = st.integers(0, 300_000)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**40) | st.text(max_size=5) | st.sampled_from(["tool", "tool_result"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "tool_calls", "function", "name", "call_id"]), inner
        )
    ),
    max_leaves=12,
)


def prepare(api, **document):
    kind = "anthropic" if api == "messages" else "openai"
    document = {"model": "claude-sonnet-4-5" if api == "messages" else "gpt-4o"} | document
    return calls.prepare(api, json.dumps(document).encode(), PRICES[kind])


def adding(tool):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}


@given(st.sampled_from(["claude-sonnet-4-5", "claude-haiku-4-5", "claude-opus-4-1"]), *[counts] * 5)
def test_anthropics_usage_costs_what_genai_prices_says(model, fresh, output, read, brief, long):
    written = {"ephemeral_5m_input_tokens": brief, "ephemeral_1h_input_tokens": long}
    usage = {"input_tokens": fresh, "output_tokens": output, "cache_read_input_tokens": read}
    usage |= {"cache_creation_input_tokens": brief + long, "cache_creation": written}
    expected = extract_usage({"model": model, "usage": usage}, provider_id="anthropic").calc_price().total_price
    assert PRICES["anthropic"].of(model, (), time.time()).of(tokens_of("messages", usage)) == expected


@given(st.sampled_from(["gpt-4o", "gpt-5.4", "gpt-5.6-sol", "o3-2025-04-16"]), *[counts] * 4)
def test_openais_usage_costs_what_genai_prices_says(model, fresh, output, read, written):
    details = {"cached_tokens": read, "cache_write_tokens": written}
    usage = {"prompt_tokens": fresh + read + written, "completion_tokens": output, "prompt_tokens_details": details}
    found = extract_usage({"model": model, "usage": usage}, provider_id="openai", api_flavor="chat")
    assert PRICES["openai"].of(model, (), time.time()).of(tokens_of("chat", usage)) == found.calc_price().total_price


@given(st.text(max_size=2000), st.integers(1, 16_000), st.integers(1, 4))
def test_the_reservation_covers_a_token_for_each_byte_and_every_choice(text, most, choices):
    call = prepare("chat", messages=[{"role": "user", "content": text}], max_tokens=most, n=choices)
    worst = Usage(input_tokens=len(text.encode()) + 10, output_tokens=most * choices)
    assert call.most_usd >= calc_price(worst, "gpt-4o").total_price


def test_what_the_request_does_not_show_is_reserved_for_too():
    def tokens(api, **document):
        call = prepare(api, max_tokens=1, inference_geo="global", **document)
        return call.input_usd / call.price.rates(0)[0]

    def asking(part):
        return [{"role": "user", "content": [part]}]

    assert tokens("responses", previous_response_id="a") == tokens("responses", input=[{"id": "a"}]) == 128_000
    assert tokens("chat", messages=asking({"type": "file", "file": {"file_id": "a"}})) == 128_000
    assert 48_169 < tokens("chat", messages=asking({"type": "image_url", "image_url": {"url": "https://a"}})) < 60_000
    assert tokens("chat", messages=asking({"type": "text", "text": '"type":"file"'})) < 500
    screenshot = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 10**6}}
    assert tokens("messages", messages=asking(screenshot)) < 11_000
    text = {"type": "text", "text": "a" * 10_000}
    plain, cached = (
        tokens("messages", messages=asking(text | more)) for more in ({}, {"cache_control": {"ttl": "1h"}})
    )
    assert cached > 2 * plain
    disguised = {"type": "image", "url": "data:image/" + "a" * 100_000}
    assert tokens("chat", tools=[{"type": "function", "function": {"parameters": disguised}}]) > 100_000
    assert tokens("messages", messages=asking({"type": "tool_use", "input": {"type": "file"}})) < 500
    assert tokens("messages", messages=asking({"type": "tool_result", "content": [screenshot]})) < 11_000
    assert tokens("messages", thread={"type": "continue"}) == 200_000
    long = json.dumps({"model": "claude-sonnet-4-5", "max_tokens": 1, "system": "a" * 900_000}).encode()
    assert calls.prepare("messages", long, PRICES["anthropic"], betas="context-1m-2025-08-07").input_usd > 5
    assert json.loads(prepare("chat", service_tier="auto").body)["service_tier"] == "default"
    assert prepare("responses", tools=[{"type": "shell", "environment": {"type": "local"}}]).most_usd
    assert prepare("chat", service_tier="priority").most_usd > prepare("chat").most_usd


@pytest.mark.parametrize(
    ("api", "document"),
    [
        ("chat", {"model": "gpt-4o-search-preview"}),
        ("chat", {"model": "gpt-audio"}),
        ("chat", {"model": "text-embedding-3-small"}),
        ("chat", {"web_search_options": {}}),
        ("chat", {"service_tier": "platinum"}),
        ("responses", {"tools": [{"type": "web_search"}]}),
        ("messages", {"tools": [{"type": "code_execution_20250825"}]}),
        ("messages", {"inference_geo": "mars"}),
        ("messages", {"messages": [{"role": "system", "content": [adding({"type": "web_search_20260318"})]}]}),
        ("responses", {"prompt_cache_options": {"ttl": "12h"}}),
        ("responses", {"reasoning": {"mode": "pro"}}),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]}),
        ("responses", {"tools": [{"type": "shell"}]}),
        ("responses", {"background": True}),
    ],
)
def test_what_has_no_price_is_refused(api, document):
    with pytest.raises(Refusal) as refused:
        prepare(api, **document)
    assert refused.value.code == "unpriced"


@given(
    st.sampled_from(["chat", "responses", "messages", "embeddings"]),
    st.dictionaries(
        st.sampled_from(["messages", "input", "tools", "n", "max_tokens", "stream", "stream_options"]), json_values
    ),
)
def test_any_request_is_bounded_or_refused(api, document):
    try:
        call = prepare(api, **document)
    except Refusal as refusal:
        assert refusal.status == 400
    else:
        assert 0 < call.least_usd <= call.most_usd
        assert api == "embeddings" or call.bound in json.loads(call.body).values()


def test_results_without_their_calls_are_not_taken_for_a_loop():
    result = {"type": "function_call_output", "call_id": "a", "output": "ok"}
    assert prepare("responses", previous_response_id="a", input=[result]).fingerprint.step is None
    assert prepare("responses", input=[{"type": "function_call", "call_id": "a"}, result]).fingerprint.step


def test_a_reminder_after_a_tools_result_hides_no_loop():
    call = {"role": "assistant", "content": [{"type": "tool_use", "name": "Bash", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "content": "no"}]}
    plain, reminded = (
        prepare("messages", messages=[call, result, *more]).fingerprint.step
        for more in ([], [{"role": "system", "content": "12 turns are left"}])
    )
    assert plain == reminded is not None


def test_tools_that_the_caller_runs_and_bounds_that_the_provider_takes_are_admitted():
    plain = prepare("messages", max_tokens=0)
    assert (plain.most_usd, json.loads(plain.body)["max_tokens"]) == (plain.input_usd, 0)
    for tools in (
        {"tools": [{"type": "browser_toolset_20260801"}]},
        {"messages": [{"role": "system", "content": [adding({"type": "computer_toolset_20260801"})]}]},
    ):
        assert prepare("messages", max_tokens=0, **tools).most_usd > 7500 * plain.price.rates(0)[0]
    assert prepare("chat", model="gpt-4-turbo").bound == 4096


def test_inference_that_a_workspace_keeps_in_the_us_costs_a_tenth_more():
    call, costs = prepare("messages", max_tokens=1000), {}
    for region in ("global", "us"):
        reading = Reading()
        reading.feed(
            json.dumps({"usage": {"input_tokens": 9, "output_tokens": 1000, "inference_geo": region}}).encode()
        )
        reading.finish()
        costs[region] = call.cost(reading, PRICES["anthropic"])
    assert call.most_usd >= costs["us"] == costs["global"] * Decimal("1.1")


def pieces(data, cuts):
    marks = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(marks)]


@given(st.sampled_from(["chat", "responses", "messages"]), st.lists(counts), st.booleans())
def test_usage_is_read_however_a_stream_is_split(api, cuts, crlf):
    asked = {"model": "a", "stream": True, "stream_options": {"include_usage": True}}
    events = [each.replace(b"\n", b"\r\n") if crlf else each for each in getattr(providers, api)(asked, 77)]
    reading = StreamReading(hides_usage=api == "chat")
    passed = b"".join(map(reading.feed, pieces(b"".join(events), cuts))) + reading.finish()
    assert passed == b"".join(each for each in events if b'"choices": []' not in each)
    assert tokens_of(api, reading.usage) == (Tokens(100, 77, 400, 500) if api == "messages" else Tokens(600, 77, 400))


def test_a_stream_that_ends_after_its_first_event_has_no_usage():
    reading = StreamReading(hides_usage=False)
    reading.feed(providers.messages({"model": "a", "stream": True}, 77)[0])
    reading.finish()
    assert tokens_of("messages", reading.usage) is None


@given(st.lists(st.sampled_from([b"sk-sk-1", b"sk-", b"s", b"1", b" "])), st.lists(counts))
def test_the_key_is_taken_out_however_a_reply_is_split(parts, cuts):
    whole, redactor = b"".join(parts), Redactor("sk-sk-1")
    assert b"".join(map(redactor.feed, pieces(whole, cuts))) + redactor.finish() == whole.replace(b"sk-sk-1", b"***")


@given(st.lists(st.sampled_from(["/", "jobs", "..", ".", "%2e", "%2F", "%25", "\\", ";", "a", "%00", "é", "#", " "])))
def test_no_path_leaves_a_declared_route(parts):
    upstream = Upstream(kind="http", url="http://a.test", routes=[{"route": "get /jobs/*", "usd": "0"}])
    if found := upstream.find_route("GET", "/jobs/" + "".join(parts)):
        _, jobs, last = found[1].split("/")
        assert (jobs, last.isascii(), last.strip(".") != "") == ("jobs", True, True)
        assert not any(sign in last.lower() for sign in ("%2f", "%5c", "%25", "%00", "#", "?", ";"))


@pytest.mark.parametrize(
    "text", ["1500.50", "$1500.5", "$ 1,500.50", "1500.50 USD", "usd 1500.50", "1.5005k", "1500.5$"]
)
def test_dollars_are_read_as_people_write_them(text):
    assert parse_dollars(text) == Decimal("1500.5")


@pytest.mark.parametrize("text", ["1,5", "-$5", "$-5", "5 cents", "nan", "€5", "1e-20"])
def test_doubtful_dollars_are_refused(text):
    with pytest.raises(ValueError, match=r"write|use|leave"):
        parse_dollars(text)
