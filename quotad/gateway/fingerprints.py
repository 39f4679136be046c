"""What makes two calls the same, for finding loops."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import orjson

from quotad.core.loops import Fingerprint as Fingerprint

# These can differ between two tries that ask for the same thing.
_INCIDENTAL = {"user", "metadata", "stream", "stream_options", "safety_identifier", "prompt_cache_key", "store"}
_IDS = {"id", "call_id", "tool_call_id", "tool_use_id", "cache_control", "status", "index"}

# Some agents add one of these after each tool's result.
_REMINDERS = ("system", "developer")

Items = list[dict[str, Any]]


def digest(value: object) -> str:
    """Python's own keyed hash, which is three times as quick as SHA-256. It differs in each edge process."""
    content = value if isinstance(value, bytes) else orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    return f"{hash(content):x}"


def _chat_step(messages: Items) -> tuple[Items, Items]:
    results = list(takewhile(lambda each: each.get("role") in {"tool", "function"}, reversed(messages)))
    asking = messages[-len(results) - 1] if 0 < len(results) < len(messages) else {}
    calls = [call.get("function") or call.get("custom") or call for call in asking.get("tool_calls") or ()]
    return calls or list(filter(None, [asking.get("function_call")])), results


def _blocks(message: dict[str, Any], kind: str) -> Items:
    content = message.get("content")
    return [block for block in content if block.get("type") == kind] if isinstance(content, list) else []


def _messages_step(messages: Items) -> tuple[Items, Items]:
    if len(messages) < 2:
        return [], []
    return _blocks(messages[-2], "tool_use"), _blocks(messages[-1], "tool_result")


def _responses_step(items: Items) -> tuple[Items, Items]:
    results = list(takewhile(lambda each: each.get("type", "").endswith("_call_output"), reversed(items)))
    answered = {each.get("call_id") for each in results}
    return [each for each in items[: -len(results)] if each.get("call_id") in answered] if results else [], results


_STEPS: dict[str, tuple[str, Callable[[Items], tuple[Items, Items]]]] = {
    "chat": ("messages", _chat_step),
    "messages": ("messages", _messages_step),
    "responses": ("input", _responses_step),
}


def of_call(api: str, document: dict[str, Any], polling_tools: frozenset[str]) -> Fingerprint:
    step = None
    if api in _STEPS and isinstance(conversation := document.get(_STEPS[api][0]), list):
        calls, results = _STEPS[api][1]([each for each in conversation if each.get("role") not in _REMINDERS])
        # With `previous_response_id` the calls are not in the request, and different ones can have the same result.
        if results and not all(call.get("name") in polling_tools for call in calls):
            step = digest([{key: each[key] for key in each.keys() - _IDS} for each in (*calls, *results)])
    return Fingerprint(digest({key: document[key] for key in document.keys() - _INCIDENTAL}), step)


def of_request(method: str, path: str, query: list[tuple[str, str]], body: bytes) -> Fingerprint:
    try:
        content = digest(orjson.loads(body)) if len(body) < 1 << 20 else digest(body)
    except orjson.JSONDecodeError, orjson.JSONEncodeError:
        content = digest(body)
    return Fingerprint(digest([method, path, sorted(query), content]))
