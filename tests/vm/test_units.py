"""The systemd units, under the VM's real systemd."""

import json
import shutil
import sys
from pathlib import Path

from quotad.client import Client
from tests.lab.traffic import try_connect
from tests.lab.world import OTHER_PUBLIC, PUBLIC, eventually, sh

UNITS = "quotad.service quotad-edge.service"
POLICY = {"name": "a", "limits": {"memory": "64Mi"}, "network": {"allow": [PUBLIC[4], "allowed.test"]}}


def test_the_hardened_units_hold_a_sandbox_and_pass_the_drill(world, box, receiver, site):
    Path("/opt/quotad").symlink_to(sys.prefix)
    Path("/etc/quotad").mkdir()
    Path("/etc/quotad/policy.yaml").write_text(json.dumps({"version": 1, "profiles": [POLICY]}))
    for unit in UNITS.split():
        shutil.copy(f"deploy/systemd/{unit}", "/etc/systemd/system")
    assert sh(f"systemd-analyze verify {UNITS} 2>&1", cwd="/etc/systemd/system") == ""
    client, fetch = Client(timeout=300), "curl -s --noproxy '*' http://allowed.test/"

    try:
        # The rest of a boot would change the lab's network.
        sh("systemctl daemon-reload; systemctl start systemd-journald")
        sh(f"systemctl start --job-mode=ignore-dependencies {UNITS}")
        (drill,) = eventually(lambda: [each for each in client.events() if each["kind"].startswith("drill")], 30)
        assert drill["kind"] == "drill_passed", drill
        assert not {"limits.memory", "network.allow", "breaker.action: pause"} & set(drill.get("unavailable", ()))
        assert try_connect(box, OTHER_PUBLIC[4], receiver.port) == "open"
        client.attach("job", **box.target)
        assert [try_connect(box, each[4], receiver.port) for each in (PUBLIC, OTHER_PUBLIC)] == ["open", "refused"]
        assert box.read("memory.max") == str(64 << 20)

        sh("systemctl stop quotad")
        assert try_connect(box, OTHER_PUBLIC[4], receiver.port) == "refused"
        assert box.run(fetch) == (0, "hello\n")
    finally:
        print(sh("journalctl -u quotad -u quotad-edge -n 30 --no-pager"))
        sh(f"systemctl stop {UNITS}; /opt/quotad/bin/quotad uninstall --yes")
