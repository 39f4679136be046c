"""The chart's own objects: its roster of guarded nodes, and the mark that tells an uninstall from an upgrade.

`python -m quotad.kubernetes.release NAME` is the chart's pre-delete hook.
"""

import asyncio
import sys
import time

from quotad.kubernetes.api import Api

RENEW_AFTER = 6 * 3600
_STALE_AFTER = 4 * RENEW_AFTER
_VERSION = "quotad.internal/v1"
_UNINSTALL = "quotad.uninstall"
# Helm waits five minutes for a hook.
_UNINSTALL_SECONDS = 240


class Release:
    def __init__(self, api: Api, name: str) -> None:
        self._api = api
        self._daemon_set = f"/apis/apps/v1/namespaces/{api.namespace}/daemonsets/{name}"
        self._name = name
        self._rosters = f"/apis/{_VERSION}/namespaces/{api.namespace}/rosters"
        self._roster = f"{self._rosters}/{name}"

    async def list_node(self, node: str, guarded: bool) -> None:
        """The admission policy lets a selected pod onto only those nodes that are listed."""
        now, empty = int(time.time()), {"apiVersion": _VERSION, "kind": "Roster", "metadata": {"name": self._name}}
        await self._api.call("POST", self._rosters, empty)
        roster = await self._api.call("PATCH", self._roster, {"nodes": {node: now if guarded else None}})
        # A node that was deleted cannot take itself off.
        entries = (roster or {}).get("nodes", {}).items()
        if stale := [name for name, since in entries if since < now - _STALE_AFTER]:
            await self._api.call("PATCH", self._roster, {"nodes": dict.fromkeys(stale)})

    async def is_being_uninstalled(self) -> bool:
        about = (await self._api.call("GET", self._daemon_set) or {}).get("metadata", {})
        return "deletionTimestamp" in about and _UNINSTALL in about.get("annotations", {})

    async def uninstall(self) -> list[str]:
        """Stop the daemons while they still have their RBAC. Returns the nodes that did not clean up."""
        await self._api.call("PATCH", self._daemon_set, {"metadata": {"annotations": {_UNINSTALL: "true"}}})
        await self._api.call("DELETE", self._daemon_set, propagationPolicy="Foreground")
        deadline = time.monotonic() + _UNINSTALL_SECONDS
        while await self._api.call("GET", self._daemon_set) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        return list((await self._api.call("GET", self._roster) or {}).get("nodes", {}))


if __name__ == "__main__":
    for left in asyncio.run(Release(Api(), sys.argv[1]).uninstall()):
        print(f"quotad did not clean up {left}; if that node still exists, see docs/kubernetes.md")
