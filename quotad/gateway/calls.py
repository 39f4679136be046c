"""From a request to a model, to what is sent on and the most that it can cost."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import orjson

from quotad.gateway import fingerprints
from quotad.gateway.prices import REGIONAL_RATES, Price, Prices, Tokens, Variant, variant_of
from quotad.gateway.refusals import Refusal
from quotad.gateway.replies import Reading, tokens_of
from quotad.gateway.upstreams import Api

MAX_NESTING = 254
MAX_VALUES = 2_000_000
SHORTEST_BOUND = 256
"""A bound is never lowered past this to fit a budget."""

# A token is at least a byte of the request. These are what a provider adds: its framing, and its prompts for tools.
_FRAMING_TOKENS, _TOOL_PROMPT_TOKENS, _BUILT_IN_TOOL_TOKENS, _TOOLSET_TOKENS = 64, 1000, 3000, 8000
# Providers scale images down. gpt-4o-mini counts the largest as 48,169 tokens.
_IMAGE_TOKENS = {"chat": 50_000, "responses": 50_000, "messages": 10_000}
_LONG_CONTEXT = 1_000_000
_BOUND_KEYS = {
    "chat": ("max_completion_tokens", "max_tokens"),
    "responses": ("max_output_tokens",),
    "messages": ("max_tokens",),
}
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_NOT_TEXT = (*_IMAGES, "input_audio", "file", "input_file", "document", "compaction")
_MAY_HAVE_MEDIA = re.compile(f'"type":"(?:{"|".join(_NOT_TEXT)})"'.encode())
_STORED_INPUT = ("previous_response_id", "conversation", "prompt", "thread")
_OPEN_ENDED = ("web_search_options", "mcp_servers", "container", "audio", "fallbacks", "compaction")
_RUN_BY_THE_CALLER = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer(_use_preview)?"
    r"|(bash|text_editor|computer|memory|wait|computer_toolset|browser_toolset)_\d+"
)


@dataclass
class Call:
    api: Api
    model: str
    variant: Variant
    document: dict[str, Any]
    body: bytes
    price: Price
    input_usd: Decimal
    usd_per_token: Decimal
    """Of the bound on its output, which each of several choices may reach."""
    bound: int
    is_bounded_here: bool
    hides_usage: bool
    """The stream's last chunk was asked for by the gateway alone."""
    fingerprint: fingerprints.Fingerprint

    @property
    def most_usd(self) -> Decimal:
        return self.input_usd + self.usd_per_token * self.bound

    @property
    def least_usd(self) -> Decimal:
        shortest = min(self.bound, SHORTEST_BOUND) if self.is_bounded_here else self.bound
        return self.input_usd + self.usd_per_token * shortest

    def fit_into(self, usd: Decimal) -> None:
        if usd < self.most_usd:
            self.bound = self.document[_BOUND_KEYS[self.api][0]] = int((usd - self.input_usd) / self.usd_per_token)
            self.body = orjson.dumps(self.document)

    def cost(self, reply: Reading, prices: Prices) -> Decimal | None:
        """None if the reply does not say."""
        if (tokens := tokens_of(self.api, reply.usage)) is None:
            return None
        price = self.price
        # A project's settings can put a call in another tier than it asked for.
        if (variant := variant_of(reply.facts | reply.usage)) and variant != self.variant:
            with suppress(Refusal):
                price = prices.of(self.model, variant, time.time())
        return price.of(tokens) * REGIONAL_RATES.get(str(reply.usage.get("inference_geo")), 1)


def parse_json(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise Refusal("too_large", f"the request has over {MAX_VALUES} values")
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Refusal("bad_request", f"the body is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise Refusal("bad_request", "the body must be a JSON object")
    return document


def _whole_number(document: dict[str, Any], key: str, least: int = 1) -> int | None:
    value = document.get(key)
    if value is not None and (type(value) is not int or not least <= value < 1 << 31):
        raise Refusal("bad_request", f"{key} must be a positive whole number")
    return value


def _input_items(document: dict[str, Any]) -> list[dict[str, Any]]:
    items = document.get("input")
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _media_in(content: object) -> Iterator[dict[str, Any]]:
    """In messages and tools' results. What only looks like an image, in a tool's schema or arguments, is text."""
    for block in content if isinstance(content, list) else [content]:
        if isinstance(block, dict) and block.get("type") in _NOT_TEXT:
            yield block
        elif isinstance(block, dict):
            yield from _media_in(block.get("content") or block.get("output"))


def _tools_defined_in(value: object) -> Iterator[Any]:
    """Anthropic takes them in the middle of a conversation too."""
    if isinstance(value, dict) and value.get("type") == "tool_definition":
        yield value.get("definition") or {}
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tools_defined_in(part)


def _check_has_a_ceiling(document: dict[str, Any], body: bytes) -> None:
    for key in _OPEN_ENDED:
        if document.get(key) is not None:
            raise Refusal("unpriced", f"the cost of {key} has no upper bound; leave it out")
    # It is a further pass over the conversation, which the reply's totals leave out.
    if b'"type":"compact' in orjson.dumps(document.get("context_management")):
        raise Refusal("unpriced", "the cost of compaction by the provider has no upper bound; leave it out")
    if document.get("background"):
        raise Refusal("unpriced", "a background call reports no usage; leave background out")
    if (document.get("reasoning") or {}).get("mode") not in {None, "standard"}:
        raise Refusal("unpriced", "the cost of that reasoning mode has no known bound; leave mode out")
    if document.get("inference_geo") not in {None, "global", *REGIONAL_RATES}:
        raise Refusal("unpriced", "that inference_geo has no price; leave it out")
    if b'"ttl":"12h"' in body:
        raise Refusal("unpriced", "writing to a 12-hour cache has no price; use the 30-minute one")


def _tokens_for_tools(document: dict[str, Any], body: bytes) -> int:
    """How many they add to the prompt. Refuses those that the provider runs."""
    tools = [tool for holder in (document, *_input_items(document)) for tool in holder.get("tools") or ()]
    tools += _tools_defined_in(document.get("messages")) if b'"type":"tool_definition"' in body else ()
    kinds = [tool.get("type") or "custom" for tool in tools]
    for tool, kind in zip(tools, kinds, strict=True):
        is_local = (kind == "tool_search" and tool.get("execution") == "client") or (
            kind == "shell" and (tool.get("environment") or {}).get("type") == "local"
        )
        if not (is_local or _RUN_BY_THE_CALLER.fullmatch(kind)):
            raise Refusal("unpriced", f"the provider runs the tool {kind[:64]!r}, at a cost with no upper bound")
    built_in = [kind for kind in kinds if kind not in {"function", "custom", "namespace"}]
    prompts = (_TOOLSET_TOKENS if "toolset" in kind else _BUILT_IN_TOOL_TOKENS for kind in built_in)
    return bool(kinds) * _TOOL_PROMPT_TOKENS + sum(prompts)


def _refers_to_stored_input(document: dict[str, Any]) -> bool:
    return any(document.get(key) for key in _STORED_INPUT) or any(
        item.get("type", "item_reference" if "role" not in item else None) == "item_reference"
        or (item.get("type") == "reasoning" and not item.get("encrypted_content"))
        for item in _input_items(document)
    )


def _most_input_tokens(api: Api, document: dict[str, Any], body: bytes, added: int, window: int | None) -> int:
    if api == "embeddings":
        return len(body)
    conversation = document.get("input" if api == "responses" else "messages")
    media = list(_media_in(conversation)) if _MAY_HAVE_MEDIA.search(body) else []
    if any(block["type"] == "input_audio" for block in media):
        raise Refusal("unpriced", "audio has no price here")
    images = [block for block in media if block["type"] in _IMAGES]
    if len(images) < len(media) or _refers_to_stored_input(document):
        if window is None:
            raise Refusal("unpriced", "files and stored input can be priced only for a model with a context_window")
        return window
    text = len(body) - sum(len(orjson.dumps(image)) for image in images)
    return min(text + _FRAMING_TOKENS + added + len(images) * _IMAGE_TOKENS[api], window or 1 << 62)


def _dearest_input(api: Api, body: bytes, rates: tuple[Decimal, ...]) -> Decimal:
    """Anthropic writes to its cache only when asked, and OpenAI whenever it likes."""
    classes = ["input", "cache_read"]
    classes += ["cache_write"] if api != "messages" or b'"cache_control"' in body else []
    classes += ["cache_write_1h"] if api == "messages" and b'"ttl":"1h"' in body else []
    return max(rates[Tokens._fields.index(name)] for name in classes)


def _prepare(api: Api, document: dict[str, Any], prices: Prices, polling_tools: frozenset[str], betas: str) -> Call:
    if not isinstance(model := document.get("model"), str) or not 0 < len(model) <= 256:
        raise Refusal("bad_request", "the request must name its model")
    variant = variant_of(document)
    price = prices.of(model, variant, time.time())
    fingerprint = fingerprints.of_call(api, document, polling_tools)
    keys = _BOUND_KEYS.get(api, ())
    if keys and not price.has_output:
        raise Refusal("unpriced", f"the model {model!r} has no price for output")
    # With a bound of zero, Anthropic only fills its cache.
    given = [each for key in keys if (each := _whole_number(document, key, int(api != "messages"))) is not None]
    bound = max(given, default=0)
    if is_bounded_here := bool(keys) and not given:
        bound = document[keys[0]] = price.max_output_tokens
    options = document.get("stream_options") or {}
    if hides_usage := api == "chat" and bool(document.get("stream")) and options.get("include_usage") is not True:
        document["stream_options"] = options | {"include_usage": True}
    # A project's settings could otherwise choose a dearer tier than is reserved for.
    if keys and prices.has_default_tiers and document.get("service_tier") in {None, "auto"}:
        document["service_tier"] = "default"
    window = _LONG_CONTEXT if "context-1m" in betas else price.context_window
    # Written afresh, so that the provider cannot read a repeated key in another way.
    body = orjson.dumps(document)
    _check_has_a_ceiling(document, body)
    input_tokens = _most_input_tokens(api, document, body, _tokens_for_tools(document, body), window)
    rates, choices = price.rates(input_tokens), _whole_number(document, "n") or 1
    # If the request names no region, its workspace's settings choose one.
    if api == "messages" and document.get("inference_geo") != "global":
        rates = tuple(rate * max(REGIONAL_RATES.values()) for rate in rates)
    # The part of a prediction that is not used is charged as output.
    predicted = len(orjson.dumps(document["prediction"])) if document.get("prediction") else 0
    input_usd = input_tokens * _dearest_input(api, body, rates) + predicted * choices * rates[1]
    return Call(
        api,
        model,
        variant,
        document,
        body,
        price,
        input_usd,
        choices * rates[1],
        bound,
        is_bounded_here,
        hides_usage,
        fingerprint,
    )


def prepare(
    api: Api, body: bytes, prices: Prices, polling_tools: frozenset[str] = frozenset(), betas: str = ""
) -> Call:
    try:
        return _prepare(api, parse_json(body), prices, polling_tools, betas)
    except (AttributeError, TypeError) as error:
        # orjson's error is TypeError itself.
        if "Recursion limit" in str(error):
            raise Refusal("too_large", f"the request is nested more than {MAX_NESTING} deep") from None
        raise Refusal("bad_request", "the request's messages, tools or options are not in this API's shape") from None
