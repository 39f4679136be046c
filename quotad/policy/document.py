"""A YAML file as plain data, with the line of every value.

Every scalar stays text, so YAML's own guesses (`no`, `010`, `1:30`) never change what a value means.
"""

import difflib
import inspect
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from quotad.errors import BadInput

MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000
MAX_DEPTH = 16
_MAX_PROBLEMS_SHOWN = 20
_QUOTE_HINT = 'put quotes round a value that starts with * or [, as in "*.example.com" or "[2001:db8::1]:443"'
_FIXES = {"'\\t'": "replace tabs with spaces", "'`'": "remove the ``` lines that were pasted with it"}
_NO_BREAK_SPACE = "\u00a0".encode()

KeyPath = tuple[str | int, ...]


class _Fault(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class _Node:
    line: int
    value: str | list[_Node] | dict[str, _Node] | None
    size: int = 1


class _Builder:
    """Builds nodes from parser events, which stops a hostile file at the first value past a limit."""

    def __init__(self, stream: Iterator[Any]) -> None:
        self._stream = stream
        self._anchors: dict[str, _Node] = {}

    def document(self) -> _Node:
        found: list[_Node] = []
        for event in self._stream:
            if isinstance(event, events.DocumentStartEvent):
                node = self._node(next(self._stream), 0)
                found += [node] if node.value is not None else []
        if not found:
            raise _Fault(1, "the file is empty")
        if len(found) > 1:
            raise _Fault(found[1].line, "a second YAML document starts here; keep one to a file")
        return found[0]

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise _Fault(line, f"nested more than {MAX_DEPTH} deep; check the brackets and indentation")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Fault(line, f"no anchor is named {event.anchor!r}; {_QUOTE_HINT}")
            return self._anchors[event.anchor]
        if event.tag is not None and not str(event.tag).startswith("tag:yaml.org,2002:"):
            raise _Fault(line, "YAML tags are not read; remove the ! and what follows it")
        if isinstance(event, events.ScalarEvent):
            empty = not event.value.strip() or (not event.style and event.value.lower() in {"~", "null"})
            node = _Node(line, None if empty else event.value)
        else:
            children = []
            while not isinstance(child := next(self._stream), events.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            size = 1 + sum(child.size for child in children)
            if size > MAX_VALUES:
                raise _Fault(line, f"aliases expand this to over {MAX_VALUES} values; use fewer")
            is_list = isinstance(event, events.SequenceStartEvent)
            node = _Node(line, children if is_list else _pair_up(children), size)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node


def _pair_up(children: list[_Node]) -> dict[str, _Node]:
    own: dict[str, _Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise _Fault(key.line, f"a key must be plain text; {_QUOTE_HINT}")
        _add(own, key.value, _Node(key.line, value.value, value.size))
    if merge := own.pop("<<", None):
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise _Fault(merge.line, "<< takes the alias of a mapping")
            own = source.value | own
    return own


def _add(mapping: dict[str, _Node], key: str, node: _Node) -> None:
    if key in mapping:
        raise _Fault(node.line, f"{key!r} is already set on line {mapping[key].line}; keep one of the two")
    mapping[key] = node


def _flatten(node: _Node, path: KeyPath, lines: dict[KeyPath, int]) -> Any:
    lines[path] = node.line
    if len(path) > MAX_DEPTH:
        raise _Fault(node.line, f"aliases nest this more than {MAX_DEPTH} deep; use fewer")
    if node.value is None:
        raise _Fault(node.line, f"{dotted(path)} is empty; give it a value or remove it")
    if isinstance(node.value, list):
        return [_flatten(item, (*path, index), lines) for index, item in enumerate(node.value)]
    if isinstance(node.value, dict):
        folded: dict[str, _Node] = {}
        for key, child in node.value.items():
            # The case of a label is the user's own.
            _add(folded, key if path[-1:] in {("match",), ("labels",)} else key.strip().lower(), child)
        return {key: _flatten(child, (*path, key), lines) for key, child in folded.items()}
    return node.value


def dotted(path: KeyPath) -> str:
    parts = (
        f"[{part}]" if isinstance(part, int) else f".{part if part.isprintable() else ascii(part)}" for part in path
    )
    return "".join(parts).removeprefix(".")


def _keys_at(annotation: Any, path: KeyPath) -> list[str]:
    """The keys that a model takes at a path."""
    if get_origin(annotation) is dict:
        return _keys_at(get_args(annotation)[1], path[1:])
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [*_keys_at(inner, path) for inner in get_args(annotation)]
    models = annotation.__subclasses__() if inspect.isabstract(annotation) else [annotation]
    fields = {field.alias or name: field.annotation for each in models for name, field in each.model_fields.items()}
    keys = [part for part in path if isinstance(part, str)]
    return _keys_at(fields.get(keys[0]), tuple(keys[1:])) if keys else list(fields)


def explain_problem(problem: ErrorDetails, model: type[BaseModel]) -> tuple[KeyPath, str]:
    """Where one of pydantic's findings is, and its cause and fix in the user's terms."""
    path = problem["loc"]
    match problem["type"]:
        case "value_error":
            error = problem["ctx"]["error"]
            return path + getattr(error, "path", ()), str(error)
        case "extra_forbidden":
            known = [key for key in _keys_at(model, path[:-1]) if key != path[-1]]
            close = difflib.get_close_matches(str(path[-1]), known, n=1, cutoff=0.8)
            fix = f"did you mean {close[0]}?" if close else f"remove it, or use one of {', '.join(known)}"
            return path, f"this version of quotad has no such key; {fix}"
        case "missing":
            return path, "this key is required; add it"
        case "model_type" | "dict_type":
            return path, "expected `key: value` pairs here; check the indentation"
        case "tuple_type" | "list_type":
            return path, "expected a list here; start each item with `- `"
    return path, problem["msg"].replace("Input should", "should")


def _findings(error: ValidationError, model: type[BaseModel]) -> list[tuple[KeyPath, str]]:
    # A list whose only item is bad is also reported as too short, which is no news.
    problems = [problem for problem in error.errors() if problem["type"] != "too_short"] or error.errors()
    return [explain_problem(problem, model) for problem in problems[:_MAX_PROBLEMS_SHOWN]]


def explain_error(error: ValidationError, model: type[BaseModel]) -> str:
    """The same for input that has no lines, such as a request or the environment."""
    return "\n".join(f"{dotted(path)}: {cause}".removeprefix(": ") for path, cause in _findings(error, model))


@dataclass(frozen=True)
class Document:
    name: str
    data: Any
    lines: dict[KeyPath, int]

    def line_of(self, path: KeyPath) -> int:
        """The line of a path, or of as much of it as the file has."""
        return next(self.lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in self.lines)

    def explain(self, error: ValidationError, model: type[BaseModel]) -> str:
        return "\n".join(
            f"{self.name}:{self.line_of(path)}: {dotted(path) or 'top level'}: {cause}"
            for path, cause in _findings(error, model)
        )

    def validate[Model: BaseModel](self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            raise BadInput(self.explain(error, model)) from None


def read_bounded(path: Path) -> bytes:
    try:
        # Without O_NONBLOCK, opening a named pipe that has no writer would hang.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            os.set_blocking(file.fileno(), not stat.S_ISCHR(os.fstat(file.fileno()).st_mode))
            return file.read(MAX_BYTES + 1) or b""
    except OSError as error:
        raise BadInput(f"{path}: cannot read the file: {error.strerror}") from None


def parse_document(content: bytes, name: str) -> Document:
    lines: dict[KeyPath, int] = {}
    try:
        if len(content) > MAX_BYTES:
            raise _Fault(1, f"the file is over {MAX_BYTES // 1024} KiB; shorten it with CIDRs and wildcards")
        root = _Builder(YAML(typ="safe", pure=True).parse(content)).document()
        return Document(name, _flatten(root, (), lines), lines)
    except _Fault as fault:
        line, cause = fault.line, str(fault)
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        cause = "there is a character here that YAML does not allow; remove it, and save the file as UTF-8"
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        fix = next((fix for sign, fix in _FIXES.items() if sign in error.problem), None)
        if fix is None and (position := content.find(_NO_BREAK_SPACE)) >= 0:
            line, fix = content.count(b"\n", 0, position) + 1, "replace the no-break space on this line with a space"
        fix = fix or f"check the indentation, and {_QUOTE_HINT}"
        cause = f"not valid YAML ({error.problem}); {fix}"
    raise BadInput(f"{name}:{line}: {cause}")
