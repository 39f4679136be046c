"""An eBPF array that is mapped into the daemon's memory, and whose entries outlive the daemon."""

import ctypes
import hashlib
import mmap
from collections.abc import Iterator
from pathlib import Path

from quotad.errors import Refused
from quotad.kernel import layout, libbpf


class Slots[Entry: (layout.Account, layout.Activity)]:
    """Each entry starts with its `owner`: a hash of its name, or zero while it is free."""

    def __init__(self, pin: Path, kind: type[Entry]) -> None:
        array = kind * layout.MAX_ACCOUNTS
        self._kind: type[Entry] = kind
        self._entries: ctypes.Array[Entry] = array.from_buffer(mmap.mmap(libbpf.open_pin(pin), ctypes.sizeof(array)))
        self._inherited = {entry.owner: index for index, entry in enumerate(self._entries) if entry.owner}
        self._next = 0

    def claim(self, name: str, **fields: int) -> tuple[int, Entry, bool]:
        """The entry that the last daemon left under this name, or else a new one. The flag says that it is new."""
        owner = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) | 1
        if (index := self._inherited.pop(owner, None)) is not None:
            return index, self._entries[index], False
        # Going round the table leaves a freed entry alone for as long as possible.
        for step in range(layout.MAX_ACCOUNTS):
            index = (self._next + step) % layout.MAX_ACCOUNTS
            if not self._entries[index].owner:
                self._next = index + 1
                # Not by assignment, for which ctypes would keep an object for each index.
                fresh = self._kind(owner=owner, **fields)
                ctypes.memmove(ctypes.byref(self._entries[index]), ctypes.byref(fresh), ctypes.sizeof(fresh))
                return index, self._entries[index], True
        raise Refused(f"this node already holds {layout.MAX_ACCOUNTS} sandboxes; wait for one to end")

    def take_unclaimed(self) -> Iterator[tuple[int, Entry]]:
        while self._inherited:
            index = self._inherited.popitem()[1]
            yield index, self._entries[index]
