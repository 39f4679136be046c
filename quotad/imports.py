"""For processes that must not import later: a trip cannot wait for the disk, and the edge loses access to it."""

import importlib
import sys
from contextlib import suppress


def finish_lazy_imports() -> None:
    """Load what the standard library has put off with `lazy import`, and what that puts off in turn."""
    tried: set[str] = set()
    while waiting := sys.lazy_modules - tried:
        tried |= waiting
        for name in waiting:
            if name.partition(".")[0] in sys.stdlib_module_names:
                # `lazy from a import b` lists a.b too, which need not be a module.
                with suppress(ImportError):
                    importlib.import_module(name)
