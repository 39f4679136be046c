"""quotad's image, built as the Dockerfile builds it but from debootstrap, and a node's disk that has it loaded.

Usage: python -m tests.lab.image
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.lab.vm import CHECKOUT

CACHE = CHECKOUT / ".cache" / "image"
DISK = CACHE / "containerd.img"
BUILT_FROM = CACHE / "built-from"
# What the Dockerfile copies before its first step, and before its second.
FIRST_LAYER = " ".join(re.findall(r"^COPY (\S\S.*) ", (CHECKOUT / "Dockerfile").read_text(), re.MULTILINE)).split()
SOURCE = re.findall(r"^!(.+)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE)
IMAGE, BUSYBOX = "localhost/quotad:test", "localhost/busybox:test"


def run(*command, **options):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)


def digest(names):
    paths = sorted(path for name in names for path in (CHECKOUT / name, *(CHECKOUT / name).rglob("*")))
    contents = [(path, path.read_bytes()) for path in paths if path.is_file() and path.suffix != ".pyc"]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:12]


def install(root, stage, names):
    shutil.rmtree(source := root / "tmp/source", ignore_errors=True)
    source.mkdir()
    run("cp", "-a", "--parents", *names, source, cwd=CHECKOUT)
    # A container has /proc and /dev/shm, and none of this machine's settings.
    script = f"mount -t proc proc {root}/proc && mount -t tmpfs shm {root}/dev/shm && "
    script += f"chroot {root} /tmp/source/deploy/image/install {stage}"
    env = {key: value for key, value in os.environ.items() if key.lower().endswith("_proxy")}
    env |= {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
    done = subprocess.run(["unshare", "-m", "sh", "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def system_root():
    root = CACHE / digest(FIRST_LAYER)
    if not root.exists():
        shutil.rmtree(CACHE, ignore_errors=True)
        (staging := CACHE / "staging").mkdir(parents=True)
        run("/usr/sbin/debootstrap", "--variant=minbase", "trixie", staging)
        # A network that inspects TLS has its CA here.
        shutil.copytree("/usr/local/share/ca-certificates", staging / "usr/local/share/ca-certificates")
        shutil.copy("/etc/hosts", staging / "etc")
        (staging / "etc/dpkg/dpkg.cfg.d/no-fsync").write_text("force-unsafe-io\n")
        install(staging, "system", FIRST_LAYER)
        staging.rename(root)
    return root


def busybox_root(folder):
    (folder / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", folder / "bin")
    for applet in set(subprocess.check_output(["/bin/busybox", "--list"], text=True).split()) - {"busybox"}:
        (folder / "bin" / applet).symlink_to("busybox")
    return folder


def load(root, name, entrypoint, folder, ctr):
    """As `docker save` would write it."""
    run("tar", "-C", root, "--exclude=./dev/*", "-cf", folder / "layer.tar", ".")
    with (folder / "layer.tar").open("rb") as layer:
        layers = {"type": "layers", "diff_ids": ["sha256:" + hashlib.file_digest(layer, "sha256").hexdigest()]}
    config = {"Entrypoint": entrypoint, "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"]}
    image = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": layers}
    (folder / "config.json").write_text(json.dumps(image))
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    run("tar", "--remove-files", "-cf", "image.tar", "manifest.json", "config.json", "layer.tar", cwd=folder)
    run(*ctr, "images", "import", folder / "image.tar")


def build_disk():
    """Unpacking takes minutes under emulation, so a containerd that runs no container does it here."""
    root = system_root()
    install(root, "quotad", SOURCE)
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        folder = Path(name)
        unused = [f"io.containerd.{each}" for each in ("grpc.v1.cri", "internal.v1.opt", "monitor.v1.cgroups")]
        (folder / "config.toml").write_text(f"version = 2\ndisabled_plugins = {json.dumps(unused)}\n")
        options = [f"--{key}={folder}/{key}" for key in ("root", "state", "address")]
        command = ["unshare", "-mn", "containerd", f"--config={folder}/config.toml", *options]
        containerd = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            while containerd.poll() is None and not (folder / "address").exists():
                time.sleep(0.05)
            ctr = ["ctr", options[2], "--namespace=k8s.io"]
            load(root, IMAGE, ["quotad"], folder, ctr)
            load(busybox_root(folder / "busybox"), BUSYBOX, ["/bin/sleep", "86400"], folder, ctr)
        finally:
            containerd.terminate()
            containerd.wait()
        DISK.unlink(missing_ok=True)
        run("/sbin/mkfs.ext4", "-q", "-O", "^has_journal", "-d", folder / "root", DISK, "4G")


if __name__ == "__main__":
    wanted = digest([*SOURCE, "tests/lab/image.py"])
    if not (BUILT_FROM.exists() and BUILT_FROM.read_text() == wanted):
        BUILT_FROM.unlink(missing_ok=True)
        build_disk()
        BUILT_FROM.write_text(wanted)
