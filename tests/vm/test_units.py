"""The systemd units, under the VM's real systemd."""

import json
import shutil
import sys
import sysconfig
import time
from pathlib import Path

from quotad.client import Client
from tests.lab.daemon import QUOTAD, shared_folder
from tests.lab.traffic import try_connect
from tests.lab.vm import CHECKOUT
from tests.lab.world import OTHER_PUBLIC, PUBLIC, eventually, sh

PREFIX = Path("/opt/quotad")
UNITS = "quotad.service quotad-edge.service"
POLICY = {"name": "a", "limits": {"memory": "64Mi"}, "network": {"allow": [PUBLIC[4], "allowed.test"]}}


def install():
    """The units hide /home and the temporary folders, where the checkout and its Python may be."""
    python = Path(sys.executable).resolve()
    sh(f"mkdir -p {PREFIX}-python; mount --bind {python.parents[1]} {PREFIX}-python")
    sh(f"{PREFIX}-python/bin/{python.name} -m venv --clear --without-pip {PREFIX}; mkdir {PREFIX}/code {PREFIX}/needs")
    sh(f"mount --bind {CHECKOUT} {PREFIX}/code; mount --bind {sysconfig.get_path('purelib')} {PREFIX}/needs")
    (next(PREFIX.glob("lib/*/site-packages")) / "quotad.pth").write_text(f"{PREFIX}/code\n{PREFIX}/needs\n")
    (PREFIX / "bin/quotad").write_text(f"#!{PREFIX}/bin/python\n" + Path(QUOTAD).read_text())
    (PREFIX / "bin/quotad").chmod(0o755)


def test_the_hardened_units_hold_a_sandbox_and_fire_every_guard(world, box, receiver, site):
    install()
    folder = shared_folder()
    sh("mkfs.ext4 -q -O project,quota image 64M && mkdir disk", cwd=folder)
    # Through the page cache, the image's writes would be charged to whoever first wrote to it.
    sh("mount -o prjquota $(losetup --find --show --direct-io=on image) disk", cwd=folder)
    Path("/etc/quotad").mkdir()
    Path("/etc/quotad/settings.yaml").write_text(f"drill_every: off\ndrill_folder: {folder}/disk\n")
    Path("/etc/quotad/policy.yaml").write_text(json.dumps({"version": 1, "profiles": [POLICY]}))
    for unit in UNITS.split():
        shutil.copy(f"deploy/systemd/{unit}", "/etc/systemd/system")
    assert sh(f"systemd-analyze verify {UNITS} 2>&1", cwd="/etc/systemd/system") == ""
    client, fetch = Client(timeout=300), "curl -s --noproxy '*' http://allowed.test/"

    try:
        # The rest of a boot would change the lab's network.
        sh("systemctl daemon-reload; systemctl start systemd-journald")
        sh(f"systemctl start --job-mode=ignore-dependencies {UNITS}")
        eventually(lambda: time.sleep(0.5) or not client.sessions()["daemon"]["faults"], 10)
        guards = client.call("POST", "/v1/drills")["guards"]
        assert not [each for each in guards if each["result"] not in {"fired", "read back"}]
        assert {"limits.memory", "limits.disk_space", "network.allow"} <= {each["guard"] for each in guards}
        assert try_connect(box, OTHER_PUBLIC[4], receiver.port) == "open"
        client.attach("job", **box.target)
        assert [try_connect(box, each[4], receiver.port) for each in (PUBLIC, OTHER_PUBLIC)] == ["open", "refused"]
        assert box.read("memory.max") == str(64 << 20)

        sh("systemctl stop quotad")
        assert try_connect(box, OTHER_PUBLIC[4], receiver.port) == "refused"
        assert box.run(fetch) == (0, "hello\n")
    finally:
        print(sh("journalctl -u quotad -u quotad-edge -n 30 --no-pager"))
        sh(f"systemctl stop {UNITS}; {PREFIX}/bin/quotad uninstall --yes; umount -l {folder}/disk")
