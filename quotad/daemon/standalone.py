"""The private daemon behind `quotad run --policy`.

It is a process of its own so that it can clean up even after `run` is killed: it lives until its standard
input closes. The policy comes first on that input, after its length. Its one line of output is empty once it
is ready, and otherwise the reason why it could not start. With no argument it only cleans up.
"""

import asyncio
import dataclasses
import json
import os
import shutil
import sys
import time
from contextlib import suppress

import uvloop

from quotad.daemon import leftovers
from quotad.daemon.serve import Daemon, prepare_process, stop_signal
from quotad.daemon.settings import Settings, load_settings
from quotad.errors import QuotadError
from quotad.policy.loading import LoadedPolicy, parse_policy
from quotad.store.database import Store

# A folder younger than this may belong to a daemon that has not locked it yet.
_ABANDONED_AFTER = 2
_STANDING_ALONE: dict[str, object] = {
    "receivers": {},
    "issuers": {},
    "drill_every": None,
    "kubernetes": None,
    "page": None,
    # Each daemon's rules confine its edge by user, and would otherwise confine the node's own edge too.
    "edge_uid": 0x7100_0000 + os.getpid(),
}
_TERMINATE = {"action": "terminate"}


def _always_terminating(loaded: LoadedPolicy) -> LoadedPolicy:
    """Nobody can resume a session whose daemon is private."""
    profiles = []
    for profile in loaded.policy.profiles:
        acting = {
            rule.removeprefix("signals."): each.model_copy(update=_TERMINATE)
            for rule, each in profile.signals.enabled.items()
            if each.action
        }
        sections = {"breaker": profile.breaker.model_copy(update=_TERMINATE)}
        profiles.append(profile.model_copy(update={**sections, "signals": profile.signals.model_copy(update=acting)}))
    return dataclasses.replace(loaded, policy=loaded.policy.model_copy(update={"profiles": tuple(profiles)}))


def _remove(settings: Settings) -> None:
    leftovers.uninstall(settings, Store(settings.state_dir))
    for socket in settings.state_dir.parent.glob(f"{settings.state_dir.name}.sock*"):
        socket.unlink()
    shutil.rmtree(settings.state_dir)


def _remove_abandoned(settings: Settings) -> None:
    """Clean up after earlier runs that were killed together with their daemons."""
    for folder in settings.state_dir.parent.glob("*/"):
        with suppress(QuotadError, FileNotFoundError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER:
                leftovers.lock_state(folder)
                _remove(Settings.model_construct(state_dir=folder, bpffs=settings.bpffs))


async def _serve(settings: Settings, policy: LoadedPolicy) -> None:
    daemon, stop = Daemon(settings, keeps_state=False), stop_signal()
    try:
        await daemon.start(policy)
        asyncio.get_running_loop().add_reader(sys.stdin, stop.set)
        print(json.dumps(""), flush=True)
        await stop.wait()
        asyncio.get_running_loop().remove_reader(sys.stdin)
        await daemon.enforcer.changing.acquire()
        await daemon.economy.stop()
        await daemon.enforcer.network.stale_flows.clear_all()
    finally:
        daemon.edge.stop()


def main(policy_name: str) -> None:
    try:
        content = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
        policy = _always_terminating(parse_policy(content, policy_name))
        # Whoever ran the command sees how it ended, and no state is left from which to resolve an alert.
        settings = load_settings().model_copy(update=_STANDING_ALONE)
        prepare_process(settings)
        leftovers.lock_state(settings.state_dir)
        try:
            _remove_abandoned(settings)
            uvloop.run(_serve(settings, policy))
        finally:
            _remove(settings)
    except QuotadError as error:
        print(json.dumps(str(error)), flush=True)
    except BrokenPipeError:
        pass


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        _remove(load_settings().model_copy(update=_STANDING_ALONE))
