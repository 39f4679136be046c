"""For processes that must not import later: a trip cannot wait for the disk, and the edge loses access to it."""

import importlib
import sys
from contextlib import suppress


def finish_lazy_imports() -> None:
    """Load what the standard library has put off with `lazy import`, and turn the keyword off from here on."""
    sys.set_lazy_imports_filter(lambda *_: False)
    for name in list(sys.lazy_modules):
        if name.partition(".")[0] in sys.stdlib_module_names:
            # For `lazy from a import b` the set has both a and a.b, which need not be a module.
            with suppress(ModuleNotFoundError):
                importlib.import_module(name)
