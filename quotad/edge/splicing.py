"""Moving bytes between sockets inside the kernel."""

import asyncio
import fcntl
import os
import socket
from collections.abc import Callable

_PIPE_SIZE = 1 << 20
_SPARE_PIPES = 8
_PIPES_PER_SANDBOX = 4
_COPIED_AT_ONCE = 1 << 16
_FLAGS = os.SPLICE_F_NONBLOCK | os.SPLICE_F_MOVE

# A relay holds a pipe only while bytes wait in it: one user gets just 64 pipes of this size.
_spare: list[tuple[int, int]] = []


def _take_pipe() -> tuple[int, int] | None:
    if _spare:
        return _spare.pop()
    pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    except PermissionError:
        _return_pipe(pipe, reusable=False)
        return None
    return pipe


def _return_pipe(pipe: tuple[int, int], reusable: bool) -> None:
    if reusable and len(_spare) < _SPARE_PIPES:
        _spare.append(pipe)
    else:
        os.close(pipe[0])
        os.close(pipe[1])


async def _ready(descriptor: int, watch: Callable[..., None], unwatch: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)


async def readable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _ready(connection.fileno(), loop.add_reader, loop.remove_reader)


async def writable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _ready(connection.fileno(), loop.add_writer, loop.remove_writer)


async def receive(connection: socket.socket, most: int, flags: int = 0) -> bytes:
    while True:
        try:
            return connection.recv(most, flags)
        except BlockingIOError:
            await readable(connection)


async def send(connection: socket.socket, data: bytes) -> None:
    unsent = memoryview(data)
    while unsent:
        try:
            unsent = unsent[connection.send(unsent) :]
        except BlockingIOError:
            await writable(connection)


class Pipes:
    """One sandbox's use of them. Past its share, or when none is left, its bytes are copied instead."""

    def __init__(self) -> None:
        self._held = 0

    async def _move_once(self, source: socket.socket, sink: socket.socket) -> bool:
        """False at the end of the stream."""
        if self._held >= _PIPES_PER_SANDBOX or (pipe := _take_pipe()) is None:
            await send(sink, data := source.recv(_COPIED_AT_ONCE))
            return bool(data)
        self._held, waiting = self._held + 1, 0
        try:
            moved = waiting = os.splice(source.fileno(), pipe[1], _PIPE_SIZE, flags=_FLAGS)
            while waiting:
                try:
                    waiting -= os.splice(pipe[0], sink.fileno(), waiting, flags=_FLAGS)
                except BlockingIOError:
                    await writable(sink)
            return moved > 0
        finally:
            self._held -= 1
            _return_pipe(pipe, reusable=not waiting)

    async def move_to_end(self, source: socket.socket, sink: socket.socket) -> None:
        while True:
            try:
                if not await self._move_once(source, sink):
                    sink.shutdown(socket.SHUT_WR)
                    return
                # Let other relays have a turn.
                await asyncio.sleep(0)
            except BlockingIOError:
                await readable(source)
