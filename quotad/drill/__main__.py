"""How the daemon runs a drill. Usage: python -m quotad.drill SOCKET CGROUP FOLDER POOL_IPV4 POOL_IPV6"""

import json
import os
import signal
import sys
from contextlib import closing
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from quotad import syscalls
from quotad.client import Client
from quotad.drill.canary import Canary, Range, Sink
from quotad.drill.guards import GUARDS, Guard
from quotad.errors import QuotadError, Unenforceable
from quotad.kernel.pool import Pool


def fire(guard: Guard, site: Range, sink: Sink) -> tuple[str, str | None]:
    """The same canary does the same thing twice: on its own, and then held."""
    with closing(Canary(site)) as canary:
        if not guard.gets_through(canary, sink):
            return "unproven", f"the canary could not {guard.action} even without the guard; {guard.hint}"
        try:
            canary.hold(guard.profile(sink))
        except QuotadError as error:
            return "unavailable" if isinstance(error, Unenforceable) else "failed", str(error)
        if guard.gets_through(canary, sink):
            return "failed", f"the canary could still {guard.action}"
        if guard.also and (fault := guard.also(canary, sink)):
            return "failed", fault
    return "fired", None


def main(socket_path: str, cgroup: str, folder: str, pool_ipv4: str, pool_ipv6: str) -> None:
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    # Not the daemon's priority, at which a spinning canary would crowd out real work.
    os.setpriority(os.PRIO_PROCESS, 0, 0)
    site = Range(Client(socket_path), Path(cgroup), Path(folder), Pool(IPv4Network(pool_ipv4), IPv6Network(pool_ipv6)))
    with closing(Sink(site)) as sink:
        outcomes = {guard.key: fire(guard, site, sink) for guard in GUARDS}
    print(
        json.dumps([{"guard": key, "result": result, "detail": detail} for key, (result, detail) in outcomes.items()])
    )


main(*sys.argv[1:])
