"""Calls through the gateway since the purses were last saved, one to a line.

A line is one system call, and outlives the process that wrote it. The store says which journal the saved purses
lead up to; older ones are deleted once it does.
"""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson


class Journal:
    def __init__(self, state_dir: Path, first: int) -> None:
        self._folder = state_dir / "calls"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._first = first
        self.number = max([first, *self._numbers()])
        self._file = self._open()

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.iterdir() if path.name.isdecimal())

    def _open(self) -> int:
        return os.open(self._folder / str(self.number), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def replay(self) -> Iterator[Any]:
        for number in self._numbers():
            for line in (self._folder / str(number)).read_bytes().split(b"\n") if number >= self._first else ():
                # One that was cut short, by a full disk or a power cut, was never acted on.
                with suppress(ValueError):
                    yield json.loads(line)

    def append(self, *entries: Any) -> None:
        lines = b"".join(b"\n" + orjson.dumps(entry, default=str) for entry in entries)
        if os.write(self._file, lines) < len(lines):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def start_next(self, carried_over: list[Any]) -> None:
        previous, self.number = self._file, self.number + 1
        try:
            self._file = self._open()
            self.append(*carried_over)
        except OSError:
            if self._file != previous:
                os.close(self._file)
                (self._folder / str(self.number)).unlink()
            self._file, self.number = previous, self.number - 1
            raise
        os.close(previous)

    def delete_before(self, number: int) -> None:
        for old in self._numbers():
            if old < number:
                (self._folder / str(old)).unlink()
