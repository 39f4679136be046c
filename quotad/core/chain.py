"""The audit trail's hash chain. Each event's hash covers its number, its content and the hash before it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from quotad.errors import Refused

START = "0" * 64


def link(seq: int, previous: str, event: Mapping[str, Any]) -> str:
    content = json.dumps(event, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(f"{seq} {previous} {content}".encode()).hexdigest()


def verify(records: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Where an unbroken chain starts and ends."""
    first, last, head = None, 0, START
    for record in records:
        seq, previous = record["seq"], record["previous"]
        if first is not None and (seq != last + 1 or previous != head):
            raise Refused(f"the trail is broken after event {last}: what follows it was removed or replaced")
        if link(seq, previous, record["event"]) != record["hash"]:
            raise Refused(f"the trail is broken at event {seq}: it was changed")
        first, last, head = first or seq, seq, record["hash"]
    return {"first": first, "last": last, "head": head}
