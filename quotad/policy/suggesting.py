"""From a session's denials to an allowlist that a person can review."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ValidationError

from quotad.policy.network import WEB_PORTS, NetworkPolicy

_LISTS = {"network.allow": "allow", "network.allow_private": "allow_private"}


def _entry(denial: dict[str, Any], key: str) -> Any:
    """The narrowest entry that would have let it through; None if there is none."""
    host, port, protocol = denial["host"], denial["port"], denial["protocol"]
    if protocol == "dns" and key == "allow_private":
        return None
    written: dict[str, Any] = {"to": host}
    written |= {"ports": [port]} if port else {}
    written |= {} if protocol in {"tcp", "dns"} else {"protocol": protocol}
    try:
        (rule,) = getattr(NetworkPolicy.model_validate({key: [written]}), key)
    except ValidationError:
        return None
    if rule.host == "public":
        return None
    return rule.host if rule.is_name and (port, port) in WEB_PORTS else rule.as_written()


def suggest(events: Iterable[dict[str, Any]]) -> dict[str, Any]:
    denials = [event for event in events if event["kind"] in {"denied", "would_deny"}]
    # A name's connections say which ports it needs, which its look-ups cannot.
    connected_to = {denial["host"] for denial in denials if denial["protocol"] == "tcp"}
    counts: dict[str, Counter[str]] = {"allow": Counter(), "allow_private": Counter()}
    left_out: Counter[str] = Counter()
    for denial in denials:
        if denial["protocol"] == "dns" and denial["host"] in connected_to:
            continue
        key = _LISTS.get(denial["rule"])
        if key and (entry := _entry(denial, key)):
            counts[key][json.dumps(entry)] += denial["count"]
        else:
            left_out[f"{denial['destination']} [{denial['rule']}]"] += denial["count"]
    lists = {
        key: [{"entry": json.loads(entry), "count": count} for entry, count in sorted(found.items())]
        for key, found in counts.items()
    }
    return {**lists, "left_out": dict(left_out)}


def as_yaml(suggestion: dict[str, Any]) -> Iterator[str]:
    yield "# The workload chose these destinations. Review each before you allow it."
    yield "network:" if suggestion["allow"] or suggestion["allow_private"] else "network: {}"
    for key in ("allow", "allow_private"):
        if suggestion[key]:
            yield f"  {key}:"
        for item in suggestion[key]:
            yield f"    - {json.dumps(item['entry'])}  # tries: {item['count']}"
    for destination, count in suggestion["left_out"].items():
        yield f"# Not suggested: {destination}, tries: {count}"
