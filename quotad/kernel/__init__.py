"""cgroups, nftables, links and eBPF."""

import importlib.util
import sys

# pyroute2's __init__ loads every protocol and database that it has: 6 MB and 50 ms. quotad uses only its message
# formats, so the package is registered without being run.
if "pyroute2" not in sys.modules and (_spec := importlib.util.find_spec("pyroute2")):
    sys.modules["pyroute2"] = importlib.util.module_from_spec(_spec)
