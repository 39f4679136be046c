"""Passing a reply on as it arrives: without the key, and noting the usage that it reports."""

import re
from contextlib import suppress
from typing import Any

import orjson
from sseclient import SSEClient

from quotad.gateway.prices import Tokens

LONGEST_KEPT = 16 << 20
_HAS_USAGE = re.compile(rb'"usage":\s*\{')
_EVENT = re.compile(rb".*?(?:\n\n|\r\n\r\n)", re.DOTALL)


def _count(usage: dict[str, Any], *path: str) -> int:
    """Details may be absent or null."""
    value = (usage.get(path[0]) or {}).get(path[1]) if path[1:] else usage.get(path[0])
    if not isinstance(value, int | None) or (value or 0) < 0:
        raise TypeError
    return value or 0


def tokens_of(api: str, usage: dict[str, Any]) -> Tokens | None:
    """None unless it has the totals. OpenAI's input includes what was cached, and Anthropic's does not."""
    into, out = ("input", "output") if api in {"messages", "responses"} else ("prompt", "completion")
    if usage.get(f"{into}_tokens") is None or (usage.get(f"{out}_tokens") is None and api != "embeddings"):
        return None
    with suppress(TypeError, AttributeError):
        total, output = _count(usage, f"{into}_tokens"), _count(usage, f"{out}_tokens")
        if api == "messages":
            written, for_an_hour = (
                _count(usage, "cache_creation_input_tokens"),
                _count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
            )
            read = _count(usage, "cache_read_input_tokens")
            return Tokens(total, output, read, max(written - for_an_hour, 0), for_an_hour)
        read, written = (
            _count(usage, f"{into}_tokens_details", key) for key in ("cached_tokens", "cache_write_tokens")
        )
        return Tokens(max(total - read - written, 0), output, read, written)
    return None


class Redactor:
    """Holds back only an ending that could be the start of the key."""

    def __init__(self, key: str) -> None:
        self._key, self._held = key.encode(), b""

    def feed(self, data: bytes) -> bytes:
        key, data = self._key, (self._held + data).replace(self._key, b"***")
        start = max(len(data) - len(key) + 1, 0)
        while (start := data.find(key[:1], start)) >= 0 and not key.startswith(data[start:]):
            start += 1
        data, self._held = (data, b"") if start < 0 else (data[:start], data[start:])
        return data

    def finish(self) -> bytes:
        return self._held


class Reading:
    """A reply that is one JSON document."""

    def __init__(self) -> None:
        self.kept = bytearray()
        self.usage: dict[str, Any] = {}
        self.facts: dict[str, Any] = {}
        """The part of the reply that had the usage."""

    def feed(self, data: bytes) -> bytes:
        """What may be passed on now."""
        self.kept += data
        return data

    def finish(self) -> bytes:
        self._note(self.kept)
        return b""

    def _note(self, text: str | bytearray) -> dict[str, Any]:
        with suppress(orjson.JSONDecodeError, AttributeError):
            whole = orjson.loads(text)
            facts = whole.get("response") or whole.get("message") or whole
            # Anthropic's counts are running totals, and a later event may revise or leave out any of them.
            self.usage |= {key: value for key, value in facts.get("usage").items() if value is not None}
            self.facts = facts
            return dict(whole)
        return {}


class StreamReading(Reading):
    """Whole events are passed on. Only those that have usage are parsed."""

    def __init__(self, hides_usage: bool) -> None:
        super().__init__()
        self._hides_usage = hides_usage
        self._is_final = False

    def feed(self, data: bytes) -> bytes:
        searched = max(len(self.kept) - 3, 0)
        self.kept += data
        end = max(self.kept.rfind(b"\n\n", searched) + 2, self.kept.rfind(b"\n\r\n", searched) + 3)
        if end <= 2:
            return b""
        whole = bytes(self.kept[:end])
        del self.kept[:end]
        return b"".join(map(self._pass_on, _EVENT.findall(whole))) if _HAS_USAGE.search(whole) else whole

    def _pass_on(self, text: bytes) -> bytes:
        for event in SSEClient(each for each in [text]).events() if _HAS_USAGE.search(text) else ():
            found = self._note(event.data)
            self._is_final = found.get("type") != "message_start"
            if self._hides_usage and found and not found.get("choices"):
                return b""
        return text

    def finish(self) -> bytes:
        rest = self._pass_on(bytes(self.kept))
        # The first event's count of output is only where it began.
        self.usage = self.usage if self._is_final else {}
        return rest
