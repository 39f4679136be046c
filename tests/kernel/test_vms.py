"""Pausing, resuming and terminating through a VMM: a real QEMU, and stand-ins for the other two."""

import signal
import socket
import sys
from pathlib import Path

import pytest

from quotad.errors import Refused
from tests.lab.boxes import SPIN
from tests.lab.guests import Guest
from tests.lab.traffic import stops_growing
from tests.lab.world import PRIVATE, PUBLIC, eventually

ANYWHERE = {"allow": ["public"]}
each_stand_in = pytest.mark.parametrize("kind", ["firecracker", "cloud-hypervisor"])


@pytest.fixture
def guest(world, closing, tmp_path_factory):
    return closing(Guest(world, tmp_path_factory.mktemp("guest")))


def last_step(status):
    return status["steps"][-1]["result"], status["steps"][-1]["detail"]


def test_a_guest_that_mines_or_uploads_is_paused_and_resumes_with_its_connections(daemon, session, guest, receiver):
    probe, qmp = f"nc {PRIVATE[4]} {receiver.port} -e true 2>/dev/null; echo $?", guest.monitor()
    assert guest.sh(probe) == "0"
    daemon.attach(session, guest, network=ANYWHERE, budgets={"cpu_time": "1s", "network_sent": "2MB"})
    assert guest.sh(probe) == "1"
    guest.sh(f"({SPIN}) & echo started")

    trip = daemon.wait_for_trip(session)

    assert (trip["rule"], *last_step(trip)) == ("budgets.cpu_time", "done", "through qemu")
    assert qmp("query-status")["status"] == "paused"
    assert stops_growing(guest.progress)
    (sandbox,) = daemon.client.status(session)["sandboxes"]
    assert (sandbox["state"], sandbox["controls"]["signals.process_burst"]["state"]) == ("paused", "unavailable")

    daemon.client.override(session, "budgets.cpu_time", "1h", ttl="1h", reason="a test")
    daemon.client.command(session, "resume", "a test")
    guest.sh(f"kill $!; dd if=/dev/zero bs=1k count=4000 2>/dev/null | nc {PUBLIC[4]} {receiver.port} & echo started")
    assert daemon.wait_for_trip(session)["rule"] == "budgets.network_sent"
    assert stops_growing(lambda: (guest.progress(), receiver.bytes))
    assert receiver.bytes < 2_000_000

    daemon.client.override(session, "budgets.network_sent", "1GB", ttl="1h", reason="a test")
    daemon.client.command(session, "resume", "a test")
    eventually(lambda: receiver.bytes == 4000 * 1024, 20)
    assert guest.sh("echo alive") == "alive"
    assert last_step(daemon.client.command(session, "terminate", "a test")) == ("done", "through qemu")
    assert guest.process.wait(5) == 0


def test_nothing_about_qemu_prevents_containment(own_daemon, guest, new_box):
    daemon = own_daemon().start()
    with pytest.raises(Refused, match=r"the guest and qemu need 256\.8MiB"):
        daemon.attach("job", guest, limits={"memory": "200Mi"})
    with pytest.raises(Refused, match="attach the cgroup that holds it"):
        daemon.client.attach("job", **guest.target | {"pid": new_box().pid})
    daemon.attach("job", guest, network=ANYWHERE)

    with socket.socket(socket.AF_UNIX) as hog:
        hog.connect(guest.target["vmm_socket"])
        assert "no answer in 0.2 s" in last_step(daemon.client.command("job", "pause", "a test"))[1]
        assert guest.frozen
    daemon.client.command("job", "resume", "a test")
    assert not stops_growing(guest.progress)

    daemon.client.command("job", "pause", "a test")
    daemon.kill()
    assert stops_growing(guest.progress)
    daemon.start()
    guest.monitor()("cont")
    eventually(lambda: guest.frozen)
    daemon.client.command("job", "resume", "a test")
    assert guest.sh("echo alive") == "alive"

    guest.process.send_signal(signal.SIGSTOP)
    assert last_step(daemon.client.command("job", "terminate", "a test"))[0] == "done"
    assert guest.process.wait(5) == -9


@pytest.fixture
def vmm(daemon, session, box, kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vmm")
    box.process_of_vmm = box.spawn(f"exec {sys.executable} -B tests/lab/vmm_stand_in.py {kind} {folder} 2>/dev/null")
    eventually((folder / "progress").exists)
    attached = daemon.cli(
        "attach", "--session", session, "--pid", box.pid, "--vmm", kind, "--vmm-socket", folder / "api.sock"
    )
    assert attached.returncode == 0, attached.stderr
    return folder


def is_still(vmm):
    return stops_growing(lambda: Path(vmm, "progress").stat().st_size, 0.1)


@each_stand_in
def test_pause_and_resume_go_through_the_api_and_can_be_repeated(daemon, session, box, vmm, kind):
    assert not is_still(vmm)
    for _ in range(2):
        assert last_step(daemon.client.command(session, "pause", "a test")) == ("done", f"through {kind}")
    assert is_still(vmm)
    assert not box.frozen

    assert [last_step(daemon.client.command(session, "resume", "a test"))[0] for _ in range(2)] == ["done", "done"]
    assert not is_still(vmm)
    daemon.client.command(session, "terminate", "a test")
    assert box.empty
    assert box.process_of_vmm.wait() == (-9 if kind == "firecracker" else 0)


@each_stand_in
@pytest.mark.parametrize("fault", ["hang", "fail", "garble", "lie", "swap"])
def test_a_vmm_that_misbehaves_is_frozen(daemon, session, box, vmm, fault):
    (vmm / "fault").write_text(fault)
    if fault == "swap":
        (vmm / "api.sock").rename(vmm / "moved.sock")
        (vmm / "api.sock").symlink_to(daemon.client.socket_path)

    result, detail = last_step(daemon.client.command(session, "pause", "a test"))

    assert (result, "by the kernel" in detail) == ("done", fault != "lie")
    eventually(lambda: box.frozen)
    assert is_still(vmm)
    daemon.client.command(session, "terminate", "a test")
    assert box.empty


@each_stand_in
def test_a_resume_that_the_vmm_refuses_is_reported_as_failed(daemon, session, vmm):
    daemon.client.command(session, "pause", "a test")
    (vmm / "fault").write_text("fail")
    assert daemon.cli("resume", session, "--reason", "a test").returncode == 1
    assert daemon.client.status(session)["sandboxes"][0]["state"] == "paused"

    (vmm / "fault").unlink()
    assert daemon.cli("resume", session, "--reason", "again").returncode == 0
    assert not is_still(vmm)
