"""Host names in the one spelling that rules, DNS questions, SNI and Host headers are compared in."""

import re

import idna

_LABELS = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# Resolvers read these as IPv4 addresses: 2130706433, 0x7f.1, 010.0.0.1.
_NUMERIC_ENDING = re.compile(r"(^|\.)(\d+|0x[0-9a-f]*)$")


def wire_name(text: str) -> str | None:
    """A name as a sandbox sent it, lower-cased and without its final dot; None if it is no host name."""
    name = text.lower().removesuffix(".")
    if not text.isascii() or len(name) > 253:
        return None
    return name if _LABELS.fullmatch(name) and not _NUMERIC_ENDING.search(name) else None


def typed_name(text: str) -> str | None:
    """A name as a person typed it, which may be in any script."""
    if not text.isascii():
        try:
            text = idna.encode(text, uts46=True).decode()
        except idna.IDNAError:
            return None
    return wire_name(text)


def patterns_matching(name: str) -> list[str]:
    """a.b.example → a.b.example, *.b.example, *.example."""
    labels = name.split(".")
    return [name, *("*." + ".".join(labels[start:]) for start in range(1, len(labels)))]
