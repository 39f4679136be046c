"""The files that run on a Python that is not quotad's, under the oldest that they state.

tests/kubernetes/test_node.py runs kubectl.py so too.
"""

from pathlib import Path

import pytest

import quotad
from quotad import hook
from tests.kernel.test_hook import RULES, blocked, event
from tests.lab.daemon import QUOTAD
from tests.lab.traffic import try_connect
from tests.lab.vm import OLDEST_PYTHON
from tests.lab.world import OTHER_PUBLIC, PUBLIC, sh


@pytest.mark.parametrize("name", ["hook.py", "kernel/loader.py", "kubernetes/kubectl.py"])
def test_the_stated_version_is_the_tested_one(name):
    tested = sh(f"{OLDEST_PYTHON} --version").strip().rpartition(".")[0]
    assert f"runs on {tested} or later" in (Path(quotad.__file__).parent / name).read_text()


def test_the_hook_allows_and_blocks(daemon, session, box):
    daemon.attach(session, box, tools={"rules": RULES})
    command = f"{OLDEST_PYTHON} -I -S {hook.__file__}"
    assert blocked(box, event(command="ls"), command) == ""
    for refused in (event(command="curl a"), event("apply_patch", command="*** Update File: app/.env")):
        assert "the policy blocks this" in blocked(box, refused, command)


def test_the_loader_loads_programs_that_hold_a_sandbox(own_daemon, box, receiver, tmp_path):
    # Its first argument is -I, which would hide the system's bcc from this Python.
    run = f'PYTHONPATH=/usr/lib/python3/dist-packages exec {OLDEST_PYTHON} -B "$@"'
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nshift; : > {tmp_path}/ran; {run}\n")
    python.chmod(0o755)
    as_system_python = f'mount --bind {python} /usr/bin/python3 && exec {QUOTAD} "$@"'
    daemon = own_daemon().start(["unshare", "-m", "sh", "-c", as_system_python, "sh"])
    assert (tmp_path / "ran").exists()
    assert try_connect(box, OTHER_PUBLIC[4], receiver.port) == "open"

    daemon.attach("job", box, network={"allow": [PUBLIC[4]]})

    assert [try_connect(box, each[4], receiver.port) for each in (PUBLIC, OTHER_PUBLIC)] == ["open", "refused"]
