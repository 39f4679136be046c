"""Printing. Labels, names and reasons come from users and sandboxes, so nothing reaches a terminal unescaped."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

import typer

from quotad.errors import BadInput
from quotad.wording import inert

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with seconds and bytes as plain numbers.")]
LabelOptions = Annotated[
    list[str] | None, typer.Option("--label", metavar="K=V", help="Chooses the profile. Repeatable.")
]
ProfileOption = Annotated[str | None, typer.Option("--profile", help="Use this profile, whatever the labels.")]
WorkspaceOption = Annotated[str | None, typer.Option("--workspace", help="The folder that limits.disk_space caps.")]
GpusOption = Annotated[int | None, typer.Option("--gpus", help="How many it has, where the node cannot see them.")]


def say(lines: Iterable[str]) -> None:
    sys.stdout.writelines(inert(line) + "\n" for line in lines)


def complain(message: object) -> None:
    print("quotad: " + "\n".join(map(inert, str(message).split("\n"))), file=sys.stderr)


def show[Shown](data: Shown, as_json: bool, render: Callable[[Shown], Iterable[str]]) -> None:
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        say(render(data))


def table(rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [[inert(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths, strict=True))).rstrip() for row in cells]


def parse_labels(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or labels.setdefault(key, value) != value:
            raise BadInput(f"--label {pair!r}: write each label once, as KEY=VALUE")
    return labels
