"""`limits.disk_space` on ext4 and XFS, judged by what the writer is told and by the file system's own count."""

import json
import os

import pytest

from quotad.errors import Refused
from tests.lab.containers import build_bundle, hook
from tests.lab.daemon import shared_folder
from tests.lab.world import eventually, sh

LIMIT = {"limits": {"disk_space": "4Mi"}}
MAKE = {"ext4": "mkfs.ext4 -q -O project,quota", "xfs": "mkfs.xfs -q"}
WRITE = "dd if=/dev/zero of=large bs=1M count=8 conv=fsync"
# Each prints its name if it got past the limit.
TRICKS = f"""cd "$1"
{WRITE} && echo plain; rm large
fallocate -l 8M large && echo allocated; rm large
truncate -s 1G large; {WRITE},notrunc && echo sparse; rm large
(exec 3> hidden; rm hidden; head -c 3M /dev/zero >&3; head -c 3M /dev/zero > large && echo deleted); rm large
mkdir many; (cd many; touch $(seq 600)) && echo tiny; rm -r many
mkdir free; chattr -p 0 free; chattr -P free; (cd free; {WRITE}) && echo unprojected; rm -r free
echo done"""
ALL_TRICKS = ["plain", "allocated", "sparse", "deleted", "tiny", "unprojected", "done"]


@pytest.fixture(scope="module", params=MAKE)
def disk(request, world):
    folder = shared_folder()
    sh(f"truncate -s 400M image && {MAKE[request.param]} image && mkdir disk", cwd=folder)
    sh("mount -o loop,prjquota image disk", cwd=folder)
    yield folder / "disk"
    sh("umount -l disk", cwd=folder)


def workspace_on(disk, name):
    (disk / name).mkdir()
    os.chown(disk / name, 65534, 65534)
    return disk / name


def test_no_trick_gets_past_the_cap_and_a_neighbour_goes_on_writing(daemon, session, disk):
    workspace, neighbour = workspace_on(disk, "job"), workspace_on(disk, "neighbour")
    assert sh(f"setpriv --reuid 65534 sh -s {workspace} 2>/dev/null", input=TRICKS).split() == ALL_TRICKS
    daemon.define(session, **LIMIT)
    options = ("--profile", session, "--workspace", workspace)

    # For longer than the daemon takes to look the quota over again.
    go_on = f"for n in $(seq 10); do sleep 0.5; {WRITE} && echo later; done"

    done = daemon.cli("run", *options, "--", "sh", "-s", workspace, input=f"{TRICKS}; {go_on}")

    assert done.stdout.split() == ["done"]
    assert "quota exceeded" in done.stderr or "No space left" in done.stderr
    assert 3 << 20 < (workspace / "large").stat().st_blocks * 512 <= 4 << 20
    sh(f"setpriv --reuid 65534 {WRITE}", cwd=neighbour)


def test_what_was_there_counts_and_the_quota_is_repaired_raised_and_lifted(daemon, session, disk, box):
    workspace = workspace_on(disk, "attached")
    sh("mkdir old; head -c 3M /dev/zero > old/file", cwd=workspace)
    daemon.define(session, **LIMIT)
    with pytest.raises(Refused, match="user namespace"):
        daemon.client.attach(session, profile=session, workspace=str(workspace), **box.target)
    inside = box.spawn("exec unshare -U sleep 600")
    eventually(lambda: not os.path.samefile(f"/proc/{inside.pid}/ns/user", "/proc/self/ns/user"))  # noqa: PTH121
    status = daemon.client.attach(session, profile=session, workspace=str(workspace), pid=inside.pid)
    assert status["sandboxes"][0]["controls"]["limits.disk_space"]["state"] == "enforced"

    def writes():
        return box.run("setpriv --reuid 65534 dd if=/dev/zero of=new bs=1M count=2 conv=fsync", cwd=workspace)[0] == 0

    assert not writes()
    project = sh(f"lsattr -pd {workspace}").split()[0]
    sh(f"xfs_quota -f -x -c 'limit -p bhard=0 ihard=0 {project}' {disk}")
    eventually(lambda: daemon.events(session, "repaired"))
    assert not writes()
    sh(f"chattr -R -p 0 {workspace}")
    eventually(lambda: len(daemon.events(session, "repaired")) == 2)
    assert not writes()
    daemon.client.override(session, "limits.disk_space", "6Mi", ttl="1h", reason="a test")
    assert writes()
    daemon.client.command(session, "close", "a test")
    sh(f"setpriv --reuid 65534 {WRITE}", cwd=workspace)


def test_a_containers_writable_layer_is_its_workspace(daemon, session, disk, box, tmp_path):
    daemon.define(session, **LIMIT)
    marks = {"quotad.session": session, "quotad.label.profile": session}
    script = f"echo changed >> /etc/file && echo copied up; {WRITE} || echo refused"
    bundle = build_bundle(disk / "bundle", script, box, annotations=marks)
    config = json.loads((bundle / "config.json").read_text())
    same_ids = [{"containerID": 0, "hostID": 0, "size": 65536}]
    config["linux"] |= {"uidMappings": same_ids, "gidMappings": same_ids}
    config["linux"]["namespaces"] = [{"type": kind} for kind in ("user", "pid", "mount", "ipc", "uts", "network")]
    config |= {"root": {"path": "merged"}, "hooks": {"createRuntime": [hook(daemon.client.socket_path)]}}
    (bundle / "config.json").write_text(json.dumps(config))
    layers = f"lowerdir={bundle}/rootfs,upperdir={bundle}/upper,workdir={bundle}/work"
    sh(f"touch rootfs/etc/file; mkdir upper work merged; mount -t overlay -o {layers} layers merged", cwd=bundle)

    assert sh(f"runc run --bundle {bundle} layered").splitlines() == ["copied up", "refused"]

    assert (bundle / "upper/large").stat().st_size <= 4 << 20
    sh(f"umount {bundle}/merged")


def test_a_fixed_size_volume_is_a_cap_and_a_plain_folder_is_refused(daemon, session, new_box, tmp_path):
    daemon.define(session, **LIMIT)
    for workspace, fix in ((None, "--workspace"), (str(tmp_path), "prjquota")):
        with pytest.raises(Refused, match=fix):
            daemon.client.attach(session, profile=session, workspace=workspace, **new_box().target)
    box = new_box()
    assert box.run(WRITE, cwd=tmp_path)[0] == 0
    sh("mkfs.ext4 -q image 4M && mkdir volume && mount -o loop image volume", cwd=tmp_path)

    daemon.client.attach(session, profile=session, workspace=str(tmp_path / "volume"), **box.target)

    assert "No space left" in box.run(WRITE, cwd=tmp_path / "volume")[1]
    daemon.define(session, limits={"disk_space": "1Mi"})
    eventually(lambda: box.frozen)
    sh("umount -l volume", cwd=tmp_path)
