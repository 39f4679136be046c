"""Firecracker, through its API socket. It has no call that ends it."""

from quotad.runtimes.vmm import HttpVmm


class Firecracker(HttpVmm):
    overhead = 16 << 20

    async def set_running(self, running: bool) -> bool:
        await self.call("PATCH", "/vm", {"state": "Resumed" if running else "Paused"})
        return await self.is_running()

    async def is_running(self) -> bool:
        return bool((await self.call("GET", "/"))["state"] != "Paused")

    async def guest_memory(self) -> int:
        return int((await self.call("GET", "/machine-config"))["mem_size_mib"]) << 20
