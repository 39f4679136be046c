"""Running the drill: at start, on a schedule, and when asked."""

import asyncio
import json
import sys
import time
from contextlib import suppress
from typing import Any

from quotad.daemon import status
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.launching import Launcher
from quotad.daemon.metrics import Metrics
from quotad.daemon.settings import Settings
from quotad.daemon.tasks import Shared, spawn

LONGEST_DRILL = 300
_EDGE_WAITED_FOR = 120
_HELD = "held sandboxes"


class Drills:
    def __init__(self, settings: Settings, enforcer: Enforcer, launcher: Launcher, metrics: Metrics) -> None:
        self.run = Shared(self._run)
        self._settings = settings
        self._enforcer = enforcer
        self.launcher = launcher
        self._metrics = metrics

    async def keep_schedule(self) -> None:
        # An edge that runs as its own service may still be starting.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._enforcer.network.edge.ready.wait(), _EDGE_WAITED_FOR)
        while interval := self._settings.drill_every:
            # A drill that raises is logged, and its due time passes, which alerts.
            await asyncio.wait([spawn(self.run())])
            await asyncio.sleep(interval)

    async def _run(self) -> list[dict[str, Any]]:
        settings, store = self._settings, self._enforcer.store
        passed_at = float(store.meta("drill_passed_at") or time.time())
        self._metrics.drill_due.set(passed_at + settings.drill_every if settings.drill_every else 0)
        results = [*await self._fire_at_canaries(), await self._inspect_held()]
        self._keep_unproven_failures(results)
        await self.launcher.remove_orphans("drill-*/")

        self._metrics.drill_guards.clear()
        for each in results:
            self._metrics.drill_guards.labels(each["guard"], each["result"]).set(1)
        if failed := [f"{each['guard']}: {each['detail']}" for each in results if each["result"] == "failed"]:
            store.set_meta("drill_passed_at", b"%f" % passed_at)
            self._enforcer.audit.record("drill_failed", cause="\n".join(failed))
        else:
            store.set_meta("drill_passed_at", b"%f" % time.time())
            self._metrics.drill_due.set(time.time() + settings.drill_every if settings.drill_every else 0)
            unavailable = [each["guard"] for each in results if each["result"] == "unavailable"]
            self._enforcer.audit.record("drill_passed", unavailable=unavailable or None)
        return results

    def _keep_unproven_failures(self, results: list[dict[str, Any]]) -> None:
        """A guard that failed is not cleared by a drill whose positive control did not work."""
        store = self._enforcer.store
        failed_before = json.loads(store.meta("drill_failures") or "[]")
        for each in results:
            if each["result"] == "unproven":
                each["result"] = "failed" if each["guard"] in failed_before else "unavailable"
        failed = [each["guard"] for each in results if each["result"] == "failed"]
        store.set_meta("drill_failures", json.dumps(failed).encode())

    async def _fire_at_canaries(self) -> list[dict[str, Any]]:
        """In a process of its own, which judges the daemon from outside as a test would."""
        settings = self._settings
        places = (settings.socket, self.launcher.parent, settings.drill_folder or settings.state_dir)
        arguments = map(str, (*places, settings.pool_ipv4, settings.pool_ipv6))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-m", "quotad.drill", *arguments),
            env={},
            cwd="/",
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            printed, complaint = await asyncio.wait_for(process.communicate(), LONGEST_DRILL)
        except TimeoutError:
            printed, complaint = b"", b"it did not finish in %d s" % LONGEST_DRILL
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        if await process.wait() == 0:
            return list(json.loads(printed))
        cause = complaint.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
        return [{"guard": "drill", "result": "failed", "detail": cause}]

    async def _inspect_held(self) -> dict[str, Any]:
        """A canary is new, so it cannot show what was done to an older sandbox. Those are read back."""
        faults = []
        for held in self._enforcer.sessions():
            await status.inspect(self._enforcer, held)
            for sandbox in held.sandboxes.values() if not held.session.effective.observes else ():
                faults += [
                    f"{rule} of session {held.session.id}: {control.cause}"
                    for rule, control in sandbox.record.controls.items()
                    if control.state == "unavailable" and sandbox.state != "exited" and not sandbox.is_exempt(rule)
                ]
        return {"guard": _HELD, "result": "failed" if faults else "read back", "detail": "; ".join(faults[:5]) or None}
