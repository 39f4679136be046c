"""The chained CNI plugin. A selected pod's network is set up only once the daemon holds the pod.

It runs on the node, from the copy that `cni_runtime` makes of what importing this file loads. So it imports nothing
later, and no library but the standard one.
"""

import json
import os
import sys

from quotad.client import Client
from quotad.errors import NoDaemon, QuotadError

_VERSIONS = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]
_TRY_AGAIN_LATER = 11
# Kubelet gives a sandbox two minutes and more.
_SECONDS = 100


def _hold(socket_path: str, arguments: dict[str, str]) -> str | None:
    """Why the pod must not start, if it must not."""
    # The daemon has other mounts, but sees this process.
    network = f"/proc/{os.getpid()}/fd/{os.open(os.environ['CNI_NETNS'], os.O_RDONLY)}"
    pod = {key: arguments.get(f"K8S_POD_{key.upper()}") for key in ("namespace", "name", "uid")}
    try:
        Client(socket_path, _SECONDS).call("POST", "/v1/pods", pod | {"network": network})
    except NoDaemon:
        return "quotad is not running on this node, so the pod waits for it"
    except QuotadError as error:
        return f"quotad refuses the pod: {error}"
    return None


def main() -> None:
    command, config = os.environ["CNI_COMMAND"], json.loads(sys.stdin.read() or "{}")
    answer = {"cniVersion": config.get("cniVersion", _VERSIONS[-1])}
    if command == "VERSION":
        print(json.dumps(answer | {"supportedVersions": _VERSIONS}))
    elif command == "ADD":
        arguments = dict(pair.partition("=")[::2] for pair in os.environ.get("CNI_ARGS", "").split(";"))
        if arguments.get("K8S_POD_NAMESPACE") in config["namespaces"] and (cause := _hold(config["socket"], arguments)):
            print(json.dumps(answer | {"code": _TRY_AGAIN_LATER, "msg": cause}))
            sys.exit(1)
        print(json.dumps(config.get("prevResult", answer)))
