"""quotad as users install it: away from the checkout."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from quotad import __version__
from tests.lab.asking import curl
from tests.lab.boxes import SPIN
from tests.lab.daemon import QUOTAD
from tests.lab.traffic import stops_growing
from tests.lab.vm import CHECKOUT
from tests.lab.world import eventually, sh


def wheel(folder):
    sh(f"{sys.executable} -m build --no-isolation --outdir {folder}/dist {CHECKOUT}")
    return next(folder.glob("dist/*.whl"))


def git_url(folder):
    ignored = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(CHECKOUT, folder / "repository", symlinks=True, ignore=ignored)
    commit = "git -c user.name=lab -c user.email=lab@example.com commit -qm all"
    sh(f"git init -q && git add . && {commit}", cwd=folder / "repository")
    return f"git+file://{folder}/repository"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_serves_and_trips_a_miner(own_daemon, box, site, tmp_path, source):
    sh(f"{sys.executable} -m venv --without-pip {tmp_path}/venv")
    # The sealed network has no package index, so the dependencies are borrowed. A .pth file's own .pth files
    # are not read, which leaves the checkout out.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-index --no-deps --no-build-isolation --ignore-installed"
    sh(f"{tmp_path}/venv/bin/python -m pip install -q {options} {source(tmp_path)}", cwd="/")
    assert str(packages) in sh(f"{tmp_path}/venv/bin/python -c 'import quotad; print(quotad)'", cwd="/")
    installed, daemon = f"{tmp_path}/venv/bin/quotad", own_daemon()
    assert sh(f"{installed} --version") == f"quotad {__version__}\n"
    (tmp_path / "policy.yaml").write_text("version: 1\nprofiles: [{name: a, budgets: {cpu_time: 100ms}}]\n")

    run = f"{installed} run --policy {tmp_path}/policy.yaml -- sh -c '{SPIN}'; echo $?"
    assert sh(run, cwd="/", env=daemon.env) == "124\n"

    daemon.start(["env", "-C", "/", installed])
    assert curl(box, site, "https://other.test/")
    daemon.attach("job", box, budgets={"cpu_time": "2s"}, network={"allow": ["allowed.test"]})
    assert [curl(box, site, f"https://{name}.test/") for name in ("allowed", "other")] == ["hello\n", None]
    box.spawn(SPIN)
    eventually(lambda: box.frozen, 20)
    assert stops_growing(box.cpu_seconds)


def doctor(hidden=None):
    hide = f"mount --bind {'/run/empty' if hidden.is_dir() else '/dev/null'} {hidden} &&" if hidden else ""
    script = f"mkdir -p /run/empty; {hide} {QUOTAD} doctor --json; echo $?"
    *report, code = sh(f"unshare -m sh -c '{script}'").splitlines()
    return int(code), [finding for finding in json.loads("".join(report)) if finding["result"] == "failed"]


def test_doctor_passes_a_node_that_has_everything(world):
    assert doctor() == (0, [])


@pytest.mark.parametrize("command", ["doctor", "run --policy policies/observe.yaml -- true"])
def test_a_loopback_that_is_down_is_named(daemon, command):
    told = sh(f"unshare -n {QUOTAD} {command} 2>&1 || echo refused", cwd=CHECKOUT, env=daemon.env)
    assert "ip link set lo up" in told
    assert told.endswith("refused\n")
    assert "Traceback" not in told


@pytest.mark.parametrize(
    ("pattern", "package"),
    [
        ("usr/lib/python3/dist-packages/bcc", "python3-bpfcc"),
        ("usr/lib/*/libnftables.so.1", "libnftables1"),
        ("usr/lib/*/libseccomp.so.2", "libseccomp2"),
        ("usr/src", "linux-headers"),
    ],
)
def test_doctor_names_a_missing_package(world, pattern, package):
    code, failed = doctor(next(Path("/").glob(pattern)).resolve())
    assert code == 1
    assert f"apt-get install {package}" in failed[0]["fix"]
