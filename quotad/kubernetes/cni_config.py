"""Putting the plugin in the node's CNI chain.

The runtime uses the first file in the folder. quotad adds one that sorts first: a copy of the CNI's own, with the
plugin at its end. An entry in the CNI's own file would be lost whenever the CNI rewrote it, as most do at each boot.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from quotad.errors import Refused
from quotad.kubernetes import cni_runtime
from quotad.kubernetes.settings import Kubernetes

FILE = "00-00-quotad.conflist"


def _chain_of(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        chain = config if "plugins" in config else {key: config[key] for key in ("cniVersion", "name")}
        chain.setdefault("plugins", [config])
        kinds, version = [each["type"] for each in chain["plugins"]], chain["cniVersion"]
    except ValueError, KeyError, TypeError:
        raise Refused(f"{path} is not a CNI configuration; mend or remove it") from None
    if any("multus" in kind for kind in kinds):
        raise Refused(f"{path} uses Multus, which would call quotad's chain in a loop; use a node without it")
    if "cilium-cni" in kinds:
        raise Refused(f"{path} uses Cilium, which skips netfilter and removes quotad's chain; use a node without it")
    if version in {"0.1.0", "0.2.0"}:
        raise Refused(f"{path} has CNI version {version}, which cannot chain plugins; use 0.3.0 or later")
    return dict(chain)


def keep(settings: Kubernetes, admin_socket: Path) -> bool:
    """Bring quotad's file up to date. False while the node has no CNI. A copy stays, as the CNI may return."""
    own = settings.cni_conf_dir / FILE
    others = [each for each in own.parent.glob("*") if each.suffix in {".conf", ".conflist", ".json"} and each != own]
    if (first := min(others, default=None)) is None:
        return False
    if first < own:
        raise Refused(f"{first} comes before {FILE}, so pods would start unheld; rename it")
    chain = _chain_of(first)
    entry = {
        "type": cni_runtime.NAME,
        "socket": str(admin_socket),
        "namespaces": [namespace.name for namespace in settings.namespaces],
        "copy_of": f"{first.name} {hashlib.sha256(json.dumps(chain).encode()).hexdigest()[:16]}",
    }
    # Another tool may have chained a plugin of its own to the copy, and it stays.
    if not (own.exists() and json.dumps(entry) in json.dumps(_read(own))):
        with (staged := own.with_suffix(".new")).open("w") as file:
            json.dump(chain | {"plugins": [*chain["plugins"], entry]}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(own)
    return True


def _read(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        return None


def remove(settings: Kubernetes) -> None:
    """The file goes first: a chain that names a missing plugin would stop every pod."""
    (settings.cni_conf_dir / FILE).unlink(missing_ok=True)
    cni_runtime.remove(settings.cni_bin_dir)
