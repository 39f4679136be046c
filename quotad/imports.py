"""For processes that must not import later: a trip cannot wait for the disk, and the edge loses access to it."""

import importlib
import sys
from contextlib import suppress

# asyncio and sockets import these inside functions, on first use.
_ON_FIRST_USE = {"concurrent.futures.thread", "encodings.idna"}


def finish_lazy_imports() -> None:
    """Load what the standard library has put off importing, and what that puts off in turn."""
    tried: set[str] = set()
    while waiting := (sys.lazy_modules | _ON_FIRST_USE) - tried:
        tried |= waiting
        for name in waiting:
            if name.partition(".")[0] in sys.stdlib_module_names:
                # `lazy from a import b` lists a.b too, which need not be a module.
                with suppress(ImportError):
                    importlib.import_module(name)
