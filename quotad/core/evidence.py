"""What a sandbox was doing at a trip or a signal."""

import re
from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from quotad.policy.units import describe

MASK = "***"
_LONGEST_ARGUMENT = 1000
_MOST_ARGUMENTS = 40
_LONGEST_COMMAND = 300

_SECRET_WORD = (
    r"(?:pass(?:w(?:or)?d|phrase)?|pwd|secret|token|key|auth(?:orization)?|credentials?|cookie|sig(?:nature)?)"
)
_VALUE = r"""(?:"[^"]*"?|'[^']*'?|[^\s&"']+)"""
_SECRET_OPTION = rf"(?:--?[\w.-]{{0,40}}{_SECRET_WORD}[\w-]{{0,20}}|-[upa]|--(?:proxy-)?user)"
# Each keeps its first group, and masks the rest.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^/\s]+(?=@)",
        r"\b((?:authorization|cookie): *)[^\n\"']+",
        r"\b((?:bearer|basic) +)[^\s\"']+",
        rf"""({_SECRET_WORD}[\w-]{{0,20}}["']? *[=:] *){_VALUE}""",
        rf"((?:^|\s){_SECRET_OPTION}[ =]+)(?!-){_VALUE}",
        r"((?:^|\s)-[pu])[^\s-]\S*",
        r"\b(sk-|gh[pousr]_|github_pat_|hv[sb]\.|xox[a-z]-|glpat-|whsec_|npm_|pypi-|eyJ|A[KS]IA)[\w.+/=-]{8,}",
        # A long run of letters and digits is more likely a key than a word.
        r"()(?<![\w+=-])(?=[\w+=-]*\d)(?=[\w+=-]*[a-z])[\w+=-]{24,}",
    )
]


def masked_command(arguments: Sequence[str]) -> str:
    """Masking comes before cutting, which could leave half a secret that no pattern knows."""
    shown, hide_next = [], False
    for argument in arguments[:_MOST_ARGUMENTS]:
        text = argument[:_LONGEST_ARGUMENT].encode(errors="replace").decode()
        is_value = hide_next and not text.startswith("-")
        hide_next = bool(re.fullmatch(_SECRET_OPTION, text, re.IGNORECASE))
        for pattern in _SECRETS:
            text = pattern.sub(rf"\g<1>{MASK}", text)
        shown.append(MASK if is_value else text)
    printable = "".join(char if char.isprintable() else " " for char in " ".join(shown))
    return printable[:_LONGEST_COMMAND]


class Process(BaseModel):
    pid: int
    cpu_time: float
    memory: int
    command: str


class Destination(BaseModel):
    destination: str
    connections: int
    sent: int


class Refusal(BaseModel):
    destination: str
    rule: str
    count: int


class Evidence(BaseModel):
    process_count: int | None = None
    """None where the guest's processes cannot be seen, or had gone."""
    processes: list[Process] = []
    destinations: list[Destination] = []
    denials: list[Refusal] = []

    def lines(self) -> Iterator[str]:
        yield f"processes: {'unavailable' if self.process_count is None else self.process_count}"
        for each in self.processes:
            used = f"{describe('cpu_time', each.cpu_time)} of CPU, {describe('memory', each.memory)}"
            yield f"process {each.pid}: {used}: {each.command}"
        for to in self.destinations:
            yield f"to {to.destination}: {describe('network_sent', to.sent)} sent, connections: {to.connections}"
        for denial in self.denials:
            yield f"denied {denial.destination} by {denial.rule}, tries: {denial.count}"
