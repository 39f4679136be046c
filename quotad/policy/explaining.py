"""A verdict in words, for `policy explain`."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from quotad.errors import BadInput, Refused
from quotad.policy import verdicts
from quotad.policy.document import explain_problem
from quotad.policy.loading import LoadedPolicy
from quotad.policy.network import PUBLIC, Destination

_WHY_DENIED = {
    "network.allow": "no entry of network.allow covers it",
    "network.allow_private": "it is private, and no entry of network.allow_private covers it",
    "network.metadata": "it is a cloud metadata address, which only an exact entry of network.allow_private opens",
}


def _parse(text: str, protocol: str) -> tuple[Destination, int | None]:
    if protocol not in {"tcp", "udp", "icmp"}:
        raise BadInput(f"--protocol {protocol!r}: use tcp, udp or icmp")
    try:
        target = Destination.model_validate(text)
    except ValidationError as error:
        raise BadInput(explain_problem(error.errors()[0], Destination)[1]) from None
    one_host = target.host != PUBLIC and not set(target.host) & set("*/")
    low, high = target.ports[0] if target.ports else (None, None)
    if not one_host or low != high or (low is None) != (protocol == "icmp"):
        raise BadInput(
            f"{text!r}: give one host and one port (none for ICMP), such as pypi.org:443 or [2001:db8::1]:443"
        )
    return target, low


def explain_destination(
    loaded: LoadedPolicy, labels: Mapping[str, str], profile_name: str | None, text: str, protocol: str
) -> dict[str, Any]:
    protocol = protocol.lower()
    target, port = _parse(text, protocol)
    try:
        profile = loaded.policy.select(labels, profile_name)
    except Refused as error:
        raise BadInput(str(error)) from None
    if target.network:
        verdict = verdicts.judge_address(
            profile.network, verdicts.Node(), target.network.network_address, protocol, port
        )
    else:
        verdict = verdicts.judge_name(profile.network, target.host, protocol, port)

    allowed, line, reason = verdict.allowed, None, _WHY_DENIED.get(verdict.ground)
    rule = verdict.ground.replace("metadata", "allow_private") if verdict.entry else verdict.ground
    if verdict.entry:
        key = rule.partition(".")[2]
        line = loaded.line_of(profile.name, "network", key, getattr(profile.network, key).index(verdict.entry))
        reason = f"{rule} has {verdict.entry} at {loaded.document.name}:{line}"
        reason += "" if target.network else ", as long as the name leads to a public address"
    elif profile.observes and verdict.ground != "network.metadata":
        allowed, reason = True, f"the profile only observes; if enforced it would be denied, as {reason}"
    entry = str(verdict.entry) if verdict.entry else None
    return {
        "allowed": allowed,
        "profile": profile.name,
        "rule": rule,
        "entry": entry,
        "line": line,
        "reason": reason,
    }
