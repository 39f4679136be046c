"""A busybox image, built here, and the bundles and hooks that runtimes need."""

import json
import shutil

from tests.lab.daemon import QUOTAD
from tests.lab.world import sh


def build_rootfs(folder):
    for name in ("bin", "proc", "dev", "sys", "tmp", "etc"):
        (folder / name).mkdir(parents=True)
    shutil.copy("/bin/busybox", folder / "bin")
    for applet in ("sh", "nc", "sleep", "dd", "seq", "echo"):
        (folder / "bin" / applet).symlink_to("busybox")
    return folder


def build_image(folder):
    sh(f"tar -C {build_rootfs(folder / 'rootfs')} -cf {folder}/image.tar .")
    return folder / "image.tar"


def hook(socket_path):
    return {"path": QUOTAD, "args": ["quotad", "oci-hook"], "env": [f"QUOTAD_SOCKET={socket_path}", "PATH=/usr/bin"]}


def build_bundle(folder, script, host, **changes):
    """A container that joins the network of a lab host."""
    build_rootfs(folder / "rootfs")
    sh("runc spec", cwd=folder)
    config = json.loads((folder / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": ["sh", "-c", script]}
    config["linux"]["cgroupsPath"] = f"/container-{host.pid}"
    for namespace in config["linux"]["namespaces"]:
        if namespace["type"] == "network":
            namespace["path"] = f"/proc/{host.pid}/ns/net"
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder
