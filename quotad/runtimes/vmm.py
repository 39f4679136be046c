"""What quotad asks of a virtual machine monitor."""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import aiohttp

_MOST_READ = 1 << 20


class VmmFailure(Exception):
    def __init__(self, cause: str) -> None:
        # It may quote the VMM, and is stored and sent on.
        super().__init__(ascii(cause[:300])[1:-1])


class Vmm(ABC):
    """A guest may have taken its monitor over, so give each call a deadline, and trust no answer too far."""

    overhead: ClassVar[int]
    """The memory that it needs beside the guest's, page tables aside."""

    def __init__(self, socket_path: str) -> None:
        self.socket_path = socket_path

    @abstractmethod
    async def set_running(self, running: bool) -> bool:
        """Pause or resume the guest. Returns whether it runs, as read back."""

    @abstractmethod
    async def is_running(self) -> bool: ...

    @abstractmethod
    async def guest_memory(self) -> int: ...

    async def quit(self) -> bool:
        """False if it has no way to be asked."""
        return False


class HttpVmm(Vmm):
    async def call(self, method: str, path: str, body: Any = None) -> Any:
        connector = aiohttp.UnixConnector(self.socket_path)
        async with (
            aiohttp.ClientSession(connector=connector, auto_decompress=False) as client,
            client.request(method, f"http://localhost{path}", json=body, allow_redirects=False) as response,
        ):
            # They keep the connection open after a reply that has no length, and so no body.
            content = await response.read() if 0 < (response.content_length or 0) < _MOST_READ else b""
        if response.status >= 300:
            raise VmmFailure(f"{method} {path}: HTTP {response.status}: {content[:200].decode(errors='replace')}")
        return json.loads(content or "null")
