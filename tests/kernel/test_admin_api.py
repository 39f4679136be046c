"""The admin API under bad input and short resources."""

import json
import resource
import socket
import subprocess
import time

import pytest

from quotad.core.breaker import Position
from quotad.errors import BadInput, NotFound
from quotad.store.database import Store
from tests.unit.test_breaker import new_session

LONG = "/" + "a" * 5000


def curl(daemon, path, *options, body=None):
    command = ["curl", "-s", "--unix-socket", daemon.client.socket_path, "-w", "\n%{http_code}", *options]
    command += ["--data-binary", "@-"] if body else []
    answer, _, status = subprocess.check_output([*command, f"http://quotad{path}"], input=body).rpartition(b"\n")
    return int(status), json.loads(answer)


@pytest.mark.parametrize(
    "path", [LONG, LONG[:300], "/proc/self/mem/a", "/\n"], ids=["long", "long-name", "file", "line"]
)
@pytest.mark.parametrize("key", ["cgroup", "workspace", "rootfs", "vmm_socket"])
def test_a_path_that_cannot_be_one_is_never_a_server_error(daemon, session, box, key, path):
    target = {"cgroup": path} if key == "cgroup" else {"pid": box.pid, key: path}
    target |= {"vmm": "qemu"} if key == "vmm_socket" else {}
    status, answer = curl(daemon, "/v1/sandboxes", body=json.dumps({"session": session, **target}).encode())
    assert status in (400, 409) or (key, status) == ("rootfs", 200), answer


@pytest.mark.parametrize("period", ["2027-13", "2027-00", "2027-02-30", "27-01"])
def test_a_period_must_be_on_the_calendar(daemon, period):
    assert daemon.client.spend("2027-02-28") == daemon.client.spend("2027-12") == []
    with pytest.raises(BadInput, match="2027-01"):
        daemon.client.spend(period)


def test_every_failure_is_json(daemon):
    answers = [
        curl(daemon, "/v1/nothing"),
        curl(daemon, "/v1/sessions", "-XDELETE"),
        curl(daemon, "/v1/plans", body=b" " * (3 << 20)),
    ]
    assert [(status, list(answer)) for status, answer in answers] == [(each, ["error"]) for each in (404, 405, 413)]
    with pytest.raises(NotFound):
        daemon.client.call("GET", "/v1/nothing")


def test_it_answers_again_once_descriptors_are_free(own_daemon):
    daemon = own_daemon().start()
    usual = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    # Only this is short of descriptors, for a moment: the daemon's timers are 250 ms apart or more.
    with socket.socket(socket.AF_UNIX) as caller:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
        caller.connect(daemon.client.socket_path)
        time.sleep(0.05)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, usual)
    assert daemon.cli("status", timeout=10).returncode == 0
    daemon.log.write_text("")


def test_status_says_when_it_leaves_sessions_out(own_daemon):
    daemon = own_daemon()
    daemon.state_dir.mkdir()
    store = Store(daemon.state_dir)
    for number in range(600):
        store.save_session(new_session().model_copy(update={"id": f"job-{number}", "position": Position.CLOSED}))
    assert store.commit()
    store.connection.close()

    listing = daemon.start().client.sessions(include_idle=True)

    assert (len(listing["sessions"]), listing["left_out"]) == (500, 100)
    assert "100 older sessions are not shown" in daemon.cli("status", "--all").stdout
    assert daemon.client.sessions()["left_out"] == 0
