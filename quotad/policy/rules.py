"""The `proposals` and `tools` sections: which single actions are allowed, need a person, or are blocked."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from quotad.policy.base import AnyCase, Count, Dollars, Duration, OneOrMany, Section

Verdict = Literal["allow", "escalate", "block"]
_STRICTNESS = ("allow", "escalate", "block")
Patterns = Annotated[tuple[Annotated[str, Field(pattern=r"\S")], ...], OneOrMany]
_BETWEEN_NAMES = re.compile(r"[\s,;<>()\"']+")
_WORD = re.compile(r"[<>]+|[^\s<>]+")
MOST_COMMANDS = 5000
_BETWEEN_COMMANDS = re.compile(r"[;|\n()`]|(?<![<>])&(?!>)")


class Ruling(NamedTuple):
    verdict: Verdict
    reason: str


class _Rule(Section):
    verdict: Annotated[Verdict, AnyCase]
    """`allow`, `escalate` to a person, or `block`."""
    reason: Annotated[str, Field(max_length=500)] | None = None
    """Told to the agent and the approver."""

    def ruling(self, where: str) -> Ruling:
        return Ruling(self.verdict, self.reason or f"by {where}")


def _fits(name: str, patterns: Iterable[str], verdict: Verdict) -> bool:
    """To allow, a * stays within one name, so that `*@example.com` cannot take in another address or a URL."""
    anything = r"[\w.+-]*" if verdict == "allow" else ".*"
    shapes = (re.escape(pattern.casefold().rstrip(".")).replace(r"\*", anything) for pattern in patterns)
    return any(re.fullmatch(shape, name.casefold().rstrip(".")) for shape in shapes)


class ProposalRule(_Rule):
    """It applies to a proposal that meets all of its conditions."""

    action: Patterns = ()
    """Names of actions."""
    amount_above: Dollars | None = None
    """The parameter `amount`, whatever its sign, is more than this."""
    amount_up_to: Dollars | None = None
    """It is at most this."""
    recipient: Patterns = ()
    """Such as `*@example.com`. To allow, every recipient must fit; otherwise any."""
    zone: Patterns = ()
    """Such as `*.dev.example.com`."""

    def applies(self, action: str, fields: Mapping[str, object]) -> bool:
        for patterns, given in (
            (self.action, action),
            (self.recipient, fields.get("recipient")),
            (self.zone, fields.get("zone")),
        ):
            values = given if isinstance(given, list) else [] if given is None else [given]
            names = {name for value in values for name in _BETWEEN_NAMES.split(str(value)) if name}
            fit = [_fits(name, patterns, self.verdict) for name in names] if patterns else []
            if patterns and not (fit and (all(fit) if self.verdict == "allow" else any(fit))):
                return False
        if self.amount_above is None and self.amount_up_to is None:
            return True
        if not isinstance(amount := fields.get("amount"), int | float):
            return False
        size = abs(Decimal(str(amount)))
        is_above = self.amount_above is None or size > self.amount_above
        return is_above and (self.amount_up_to is None or size <= self.amount_up_to)


class Proposals(Section):
    """What becomes of the actions that a sandbox proposes."""

    rules: Annotated[tuple[ProposalRule, ...], OneOrMany] = ()
    """The first that applies decides. If none does, a reversible action is allowed and any other escalates."""
    per_hour: Count = 30
    """How many a session may make. Zero allows none."""
    expire_after: Duration = 3600.0
    """How long one waits for a person."""

    def judge(self, action: str, fields: Mapping[str, object], reversible: bool) -> Ruling:
        for index, rule in enumerate(self.rules):
            if rule.applies(action, fields):
                return rule.ruling(f"proposals.rules[{index}]")
        return Ruling("allow", "it can be undone") if reversible else Ruling("escalate", "it cannot be undone")


def simple_commands(line: str) -> Iterator[tuple[str, ...]]:
    """Quotes are dropped, not obeyed, so that the words inside `bash -c '...'` are seen too."""
    for command in dict.fromkeys(_BETWEEN_COMMANDS.split(line.replace("\\\n", ""))):
        if words := _WORD.findall(re.sub(r"[\"'\\]", "", command)):
            yield tuple(words)


class ToolRule(_Rule):
    """It applies to a tool call that meets all of its conditions."""

    tool: Patterns = ()
    """Names of tools, such as `Bash` or `mcp__*`."""
    path: Patterns = ()
    """A pattern with no slash fits a file's name, and any other the end of its path. * crosses slashes."""
    command: Patterns = ()
    """Words, such as `git push`. To allow, a command must start with them; otherwise have them in that order."""

    def _has_path(self, path: str) -> bool:
        # A search of a folder reads what is in it.
        forms = (path,) if self.verdict == "allow" else (path, f"{path}/")
        return any(
            fnmatchcase(form, each if each.startswith("/") else "*/" + each.removeprefix("~/").removeprefix("**/"))
            for each in self.path
            for form in forms
        )

    def _has_words(self, words: Sequence[str]) -> bool:
        for wanted in map(_WORD.findall, self.command):
            if self.verdict == "allow":
                found = len(words) >= len(wanted) and all(map(fnmatchcase, words, wanted, strict=False))
            else:
                rest = iter(words)
                found = all(
                    any(fnmatchcase(word, each) or fnmatchcase(word.rpartition("/")[2], each) for word in rest)
                    for each in wanted
                )
            if found:
                return True
        return False

    def fits_tool(self, tool: str) -> bool:
        return not self.tool or any(fnmatchcase(tool.casefold(), each.casefold()) for each in self.tool)

    def fits_path(self, path: str | None) -> bool:
        return not self.path or (path is not None and self._has_path(path))

    def fits_words(self, words: Sequence[str]) -> bool:
        return not self.command or self._has_words(words)


class Tools(Section):
    """What `quotad hook` says to an agent's tool calls."""

    rules: Annotated[tuple[ToolRule, ...], OneOrMany] = ()
    """Each path and each command in a call gets the first that applies, and the strictest verdict stands."""
    default: Annotated[Verdict, AnyCase] = "allow"
    """Where none applies."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    def judge(self, tool: str, paths: Sequence[str], command: str) -> Ruling:
        rules = {index: rule for index, rule in enumerate(self.rules) if rule.fits_tool(tool)}
        commands = list(simple_commands(command)) if rules else []
        if len(commands) > MOST_COMMANDS:
            return Ruling("block", f"it has over {MOST_COMMANDS} commands; put them in a file")
        named: Sequence[str | None] = paths or [None]
        by_path = [{index for index, rule in rules.items() if rule.fits_path(each)} for each in named]
        by_words = [{index for index, rule in rules.items() if rule.fits_words(each)} for each in commands or [()]]
        parts = [each & by_words[0] for each in by_path] + [each & by_path[0] for each in by_words]
        rulings = [
            rules[min(part)].ruling(f"tools.rules[{min(part)}]") if part else Ruling(self.default, "by tools.default")
            for part in parts
        ]
        return max(rulings, key=lambda ruling: _STRICTNESS.index(ruling.verdict))
