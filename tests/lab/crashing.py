"""quotad, but it kills itself just after one of its functions returns.

Usage: python -m tests.lab.crashing MODULE.FUNCTION COMMAND [ARG...]
"""

import inspect
import os
import pkgutil
import signal
import sys

from quotad.cli.main import main

place, _, name = sys.argv.pop(1).rpartition(".")
owner = pkgutil.resolve_name(place)
original = getattr(owner, name)


def then_die(*arguments, **keywords):
    original(*arguments, **keywords)
    os.kill(os.getpid(), signal.SIGKILL)


async def await_then_die(*arguments, **keywords):
    await original(*arguments, **keywords)
    os.kill(os.getpid(), signal.SIGKILL)


# Only once it is told to, so that it can start up and attach as usual.
replacement = await_then_die if inspect.iscoroutinefunction(original) else then_die
signal.signal(
    signal.SIGUSR1, lambda *_: (setattr(owner, name, replacement), print('{"event": "armed"}', file=sys.stderr))
)
main()
