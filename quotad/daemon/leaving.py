"""Taking everything off a node when the chart is uninstalled. An upgrade, or any other stop, takes nothing."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from pathlib import Path

from quotad.daemon import leftovers, pod_status
from quotad.daemon.settings import Settings
from quotad.kubernetes.api import Api
from quotad.kubernetes.pods import Pod
from quotad.kubernetes.release import Release
from quotad.outbound.retrying import Unavailable
from quotad.store.database import Store

# A folder that is mounted into this container can be removed only as the node sees it.
_NODE_ROOT = Path("/proc/1/root")


def _ask[Result](question: Callable[[Api], Awaitable[Result]]) -> Result | None:
    async def ask() -> Result:
        async with aclosing(Api()) as api:
            return await question(api)

    with suppress(Unavailable):
        return asyncio.run(ask())
    return None


def leave_if_uninstalled(settings: Settings) -> None:
    """Call once the daemon has stopped."""
    if not (settings.kubernetes and (name := settings.kubernetes.release)):
        return
    if not _ask(lambda api: Release(api, name).is_being_uninstalled()):
        return
    leftovers.uninstall(settings, Store(settings.state_dir))
    for folder in (settings.socket.parent, *([] if settings.kubernetes.keep_state else [settings.state_dir])):
        if (on_node := _NODE_ROOT / folder.relative_to("/")).exists() and on_node.samefile(folder):
            shutil.rmtree(on_node)

    async def say_so(api: Api) -> None:
        await Release(api, name).list_node(settings.node_name, guarded=False)
        for pod in (await api.pods_on(settings.node_name))[0]:
            with suppress(Unavailable):
                await pod_status.withdraw(api, Pod.model_validate(pod))

    _ask(say_so)
