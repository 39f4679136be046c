"""Firecracker, through its API socket. It has no call that ends it."""

from contextlib import suppress

from quotad.runtimes.vmm import HttpVmm, VmmFailure


class Firecracker(HttpVmm):
    overhead = 16 << 20

    async def set_running(self, running: bool) -> bool:
        await self.call("PATCH", "/vm", {"state": "Resumed" if running else "Paused"})
        return await self.is_running()

    async def is_running(self) -> bool:
        return bool((await self.call("GET", "/"))["state"] != "Paused")

    async def guest_memory(self) -> int:
        mebibytes = int((await self.call("GET", "/machine-config"))["mem_size_mib"])
        # It is an error if the guest has no such device.
        with suppress(VmmFailure):
            mebibytes += int((await self.call("GET", "/hotplug/memory"))["plugged_size_mib"])
        return mebibytes << 20
