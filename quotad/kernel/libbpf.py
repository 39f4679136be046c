"""The few calls of libbpf that the daemon needs once the programs are pinned."""

import ctypes
import errno
import functools
import os
from collections.abc import Callable, Iterator
from ctypes import POINTER, Structure, byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from quotad.kernel.layout import Bell
from quotad.syscalls import checked, load_library

INGRESS, EGRESS = 1, 2
_TCX_INGRESS = 46
_REPLACE = 1
_FIRST = 1
# What the kernel says when the link, its qdisc or the filter is not there.
_ABSENT = (-errno.ENODEV, -errno.EINVAL, -errno.ENOENT)

_OnBell = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(Bell), c_size_t)


class _Hook(Structure):
    _fields_ = (("size", c_size_t), ("ifindex", c_int), ("attach_point", c_int), ("parent", c_uint32))


class _Filter(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("program", c_int),
        ("flags", c_uint32),
        ("program_id", c_uint32),
        ("handle", c_uint32),
        ("priority", c_uint32),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = load_library("libbpf.so.1")
    library.libbpf_set_print(None)
    library.ring_buffer__new.restype = c_void_p
    return library


def open_pin(path: Path) -> int:
    return checked(_library().bpf_obj_get(os.fsencode(path)), f"open {path}")


def describe(descriptor: int) -> dict[str, str]:
    lines = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def update(table: int, key: c_uint32 | c_uint64, value: Structure | c_uint32) -> None:
    if (result := _library().bpf_map_update_elem(table, byref(key), byref(value), c_uint64(0))) == -errno.E2BIG:
        raise OSError("quotad's eBPF map of sandboxes or of links is full; wait for a sandbox to end")
    checked(result, "map update")


def dump(table: int, keys: ctypes.Array[Any], values: ctypes.Array[Any]) -> int:
    """Read a whole hash table into arrays of its capacity. Returns how many entries it has."""
    count, position = c_uint32(len(keys)), c_uint64()
    result = _library().bpf_map_lookup_batch(table, None, byref(position), keys, values, byref(count), None)
    checked(0 if result == -errno.ENOENT else result, "map dump")
    return count.value


def lookup(table: int, key: int, into: Structure) -> bool:
    return bool(_library().bpf_map_lookup_elem(table, byref(c_uint32(key)), byref(into)) == 0)


def delete(table: int, key: c_uint32 | c_uint64) -> None:
    if (result := _library().bpf_map_delete_elem(table, byref(key))) != -errno.ENOENT:
        checked(result, "map delete")


def keys(table: int, kind: type[c_uint32] | type[c_uint64]) -> Iterator[int]:
    key, previous = kind(), None
    while _library().bpf_map_get_next_key(table, previous, byref(key)) == 0:
        yield key.value
        previous = byref(kind(key.value))


def _hook(ifindex: int, direction: int) -> ctypes._CArgObject:
    return byref(_Hook(ctypes.sizeof(_Hook), ifindex, direction))


def _filter(handle: int, program: int = 0, flags: int = 0) -> _Filter:
    return _Filter(ctypes.sizeof(_Filter), program, flags, 0, handle, _FIRST)


def attach_filter(ifindex: int, direction: int, handle: int, program: int) -> None:
    """Add the filter, or swap its program with no gap."""
    if (result := _library().bpf_tc_hook_create(_hook(ifindex, direction))) != -errno.EEXIST:
        checked(result, "add a clsact qdisc")
    options = _filter(handle, program, _REPLACE)
    checked(_library().bpf_tc_attach(_hook(ifindex, direction), byref(options)), "add a tc filter at priority 1")


def filter_program_id(ifindex: int, direction: int, handle: int) -> int | None:
    options = _filter(handle)
    if (result := _library().bpf_tc_query(_hook(ifindex, direction), byref(options))) in _ABSENT:
        return None
    checked(result, "read a tc filter")
    return int(options.program_id)


def has_tcx_programs(ifindex: int) -> bool:
    """They see what comes in on a link before any tc filter does."""
    tcx_count = c_uint32()
    # A kernel with no tcx refuses the question, and leaves the count at zero.
    _library().bpf_prog_query(ifindex, _TCX_INGRESS, 0, None, None, byref(tcx_count))
    return bool(tcx_count.value)


def detach_filter(ifindex: int, direction: int, handle: int) -> None:
    if (result := _library().bpf_tc_detach(_hook(ifindex, direction), byref(_filter(handle)))) not in _ABSENT:
        checked(result, "remove a tc filter")


class RingBuffer:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._rung: dict[int, float] = {}
        # Kept here so that it lives as long as libbpf's pointer to it.
        self._callback: Callable[..., int] = _OnBell(self._note)
        self._ring = c_void_p(_library().ring_buffer__new(descriptor, self._callback, None, None))
        checked(0 if self._ring else -1, "open the ring buffer")

    def _note(self, _context: object, bell: ctypes._Pointer[Bell], _size: int) -> int:
        self._rung.setdefault(bell.contents.account, bell.contents.at / 1e9)
        return 0

    def drain(self) -> dict[int, float]:
        """The accounts that rang, each with the monotonic time of its first ring."""
        checked(_library().ring_buffer__consume(self._ring), "read the ring buffer")
        rung, self._rung = self._rung, {}
        return rung
