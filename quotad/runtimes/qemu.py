"""QEMU, through QMP. It serves one client at a time, so quotad connects only for as long as it is asking."""

import asyncio
import json
from contextlib import closing
from typing import Any

from quotad.runtimes.vmm import Vmm, VmmFailure


class Qemu(Vmm):
    overhead = 64 << 20

    async def _execute(self, *commands: str) -> Any:
        """Returns the last command's result."""
        reader, writer = await asyncio.open_unix_connection(self.socket_path)
        with closing(writer):
            while "QMP" not in json.loads(await reader.readuntil()):
                await asyncio.sleep(0)
            for command in ("qmp_capabilities", *commands):
                writer.write(json.dumps({"execute": command, "id": command}).encode() + b"\r\n")
                # Events come between the replies.
                while (reply := json.loads(await reader.readuntil())).get("id") != command:
                    await asyncio.sleep(0)
                if "error" in reply:
                    raise VmmFailure(f"{command}: {reply['error']['desc']}")
            return reply["return"]

    async def set_running(self, running: bool) -> bool:
        return (await self._execute("cont" if running else "stop", "query-status"))["running"] is not False

    async def is_running(self) -> bool:
        return (await self._execute("query-status"))["running"] is not False

    async def guest_memory(self) -> int:
        summary = await self._execute("query-memory-size-summary")
        return int(summary["base-memory"]) + int(summary.get("plugged-memory", 0))

    async def quit(self) -> bool:
        try:
            await self._execute("quit")
        except asyncio.IncompleteReadError:
            # It may exit before it has replied.
            return True
        return True
