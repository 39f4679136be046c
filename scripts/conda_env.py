"""Programs from conda-forge, for what Debian and Ubuntu lack. `scripts/install-conda` runs this.

The system's Python runs it, 3.11 or later, as it may be the one that brings Python 3.15.
Usage: conda_env.py install NAME FOLDER, or conda_env.py lock
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import rattler

CHECKOUT = Path(__file__).parents[1]
LOCK = CHECKOUT / "locks/conda.json"
PLATFORM = str(rattler.Subdir.current())
KUBERNETES = ["etcd", "coredns", "kubernetes-server", "kubernetes-client", "kubernetes-helm"]
ENVIRONMENTS = {
    "python": [f"python={(CHECKOUT / '.python-version').read_text().strip()}"],
    "rust": ["rust"],
    "counterparts": [*KUBERNETES, "vault", "nodejs=26"],
    # For the files that run on a Python that is not quotad's.
    "oldest-python": ["python=3.9"],
}


async def solve(specs: list[str]) -> list[rattler.RepoDataRecord]:
    return await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())


def exact_spec(package: rattler.RepoDataRecord) -> str:
    return f"{package.name.normalized}=={package.version}[sha256={package.sha256.hex()}]"


async def lock() -> None:
    """Record the latest release of every package, for this machine's platform."""
    locks = json.loads(LOCK.read_text()) if LOCK.exists() else {}
    locks[PLATFORM] = {name: sorted(map(exact_spec, await solve(specs))) for name, specs in ENVIRONMENTS.items()}
    LOCK.write_text(json.dumps(locks, indent=1) + "\n")


async def install(name: str, folder: str) -> None:
    """A platform that has no lock gets the latest releases."""
    specs = json.loads(LOCK.read_text()).get(PLATFORM, ENVIRONMENTS)[name]
    print(f"Installing {name} from conda-forge into {folder}", flush=True)
    await rattler.install(await solve(specs), Path(folder).absolute(), show_progress=False)


if __name__ == "__main__":
    asyncio.run({"lock": lock, "install": install}[sys.argv[1]](*sys.argv[2:]))
    # py-rattler's threads can abort the interpreter while it shuts down.
    os._exit(0)
