"""Usage: python -m bench [NAME...]. Exits 1 if a figure misses its target."""

import importlib
import sys
from contextlib import ExitStack, closing

from tests.lab.daemon import Daemon
from tests.lab.vm import inside_vm, run_in_vm, unpacked_kernel
from tests.lab.world import World

ON_THE_HOST = ("budgets", "commands", "network", "containment", "probes", "gateway", "approvals", "scale", "churn")
IN_THE_VM = ("runexec", "probes_vm")
# It waits out the signals' real windows, which takes a quarter of an hour.
ONLY_BY_NAME = ("signals",)


def main(names):
    known = ON_THE_HOST + IN_THE_VM + ONLY_BY_NAME
    if unknown := set(names) - set(known):
        sys.exit(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(known)}")
    names = list(dict.fromkeys([*names, *["churn"] * ("scale" in names)])) or [*ON_THE_HOST, *IN_THE_VM]
    elsewhere = [name for name in names if name in IN_THE_VM and not inside_vm()]
    # First, because fetching the VM's kernel needs the network that the lab then leaves.
    missed = bool(elsewhere and run_in_vm([sys.executable, "-m", "bench", *elsewhere], real_time=True))
    unpacked_kernel()
    world = World()
    for name in (name for name in names if name not in elsewhere):
        with ExitStack() as stack:

            def keep(thing, stack=stack):
                return stack.enter_context(closing(thing))

            for figure in importlib.import_module(f"bench.{name}").measure(world, keep(Daemon()), keep):
                print(figure, flush=True)
                missed |= figure.missed
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
