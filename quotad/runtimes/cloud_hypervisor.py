"""Cloud Hypervisor, through its API socket."""

from quotad.runtimes.vmm import HttpVmm, VmmFailure


class CloudHypervisor(HttpVmm):
    overhead = 32 << 20

    async def set_running(self, running: bool) -> bool:
        try:
            await self.call("PUT", f"/api/v1/vm.{'resume' if running else 'pause'}")
        except VmmFailure:
            # Asking for the state that it is already in is an error.
            if await self.is_running() != running:
                raise
        return await self.is_running()

    async def is_running(self) -> bool:
        return bool((await self.call("GET", "/api/v1/vm.info"))["state"] != "Paused")

    async def guest_memory(self) -> int:
        info = await self.call("GET", "/api/v1/vm.info")
        # The actual size leaves out what a balloon holds, which the guest can take back.
        return max(int(info["config"]["memory"]["size"]), int(info["memory_actual_size"]))

    async def quit(self) -> bool:
        await self.call("PUT", "/api/v1/vmm.shutdown")
        return True
