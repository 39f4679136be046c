"""Phrases that the commands and the alerts share. They take what the admin API sends."""

from collections.abc import Mapping
from typing import Any


def inert(value: object) -> str:
    """With whatever is not printable spelled out."""
    text = str(value)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _aside(detail: str | None) -> str:
    return f" ({detail})" if detail else ""


def step_text(step: Mapping[str, Any]) -> str:
    what = " ".join(filter(None, (step["step"], step.get("sandbox"))))
    return f"{what}: {step['result']} after {step['seconds'] * 1000:.1f} ms{_aside(step.get('detail'))}"


def credential_text(credential: Mapping[str, Any]) -> str:
    what = f"credential {credential['id']}, {credential['name']} at {credential['issuer']}"
    return f"{what}: {credential['state']}{_aside(credential['detail'])}"
