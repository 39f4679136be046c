"""`budgets.gpu_time`, with device nodes that have no driver behind them."""

import subprocess
import time

import pytest

from quotad.errors import Refused
from tests.lab.world import eventually

NODES = {"nvidia0": "195 0", "nvidia3": "195 3", "nvidiactl": "195 255", "dri/renderD128": "226 128"}


def given_two_gpus(box):
    nodes = "; ".join(f"mknod /dev/{name} c {numbers}" for name, numbers in NODES.items())
    script = f"mount -t tmpfs dev /dev; mkdir /dev/dri; {nodes}; touch /dev/nvidia7; echo ready; exec sleep 100"
    process = box.spawn(f"exec unshare -m sh -c '{script}'", stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process.pid


def test_gpu_time_is_running_time_times_the_gpus(daemon, session, new_box):
    box, without = new_box(), new_box()
    daemon.define(session, budgets={"gpu_time": "1s"})
    daemon.client.attach(f"{session}-none", profile=session, gpus=0, **without.target)
    pid, started = given_two_gpus(box), time.monotonic()

    assert daemon.client.attach(session, pid=pid, profile=session)["sandboxes"][0]["gpus"] == 2

    eventually(lambda: box.frozen)
    assert 0.5 <= time.monotonic() - started < 0.8
    time.sleep(0.3)
    status = daemon.client.status(session)
    assert (status["trip"]["rule"], status["used"]["gpu_time"]) == ("budgets.gpu_time", pytest.approx(1, abs=0.1))
    assert not without.frozen


def test_a_guests_gpus_must_be_declared(daemon, session, new_box):
    vm = new_box("tap")
    assert daemon.attach(f"{session}-free", new_box("tap"))["used"]["gpu_time"] is None
    with pytest.raises(Refused, match="--gpus"):
        daemon.attach(session, vm, budgets={"gpu_time": "800ms"})

    daemon.client.attach(session, profile=session, gpus=8, **vm.target)

    assert daemon.wait_for_trip(session)["rule"] == "budgets.gpu_time"
    assert daemon.client.status(session)["used"]["wall_time"] < 0.2
