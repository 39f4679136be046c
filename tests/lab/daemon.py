"""A real `quotad serve`, with state of its own."""

import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from quotad.client import Client
from quotad.errors import NoDaemon
from tests.lab.traffic import send_datagram
from tests.lab.world import METADATA, PRIVATE, RESOLVER, eventually, patient

QUOTAD = str(Path(sys.executable).with_name("quotad"))
# A profile that `provoke` trips.
HAIR_TRIGGER = {"budgets": {"connections": 0}}
_edge_uids = itertools.count(61000)


def provoke(box):
    send_datagram(box, PRIVATE[4], 9, b"one flow too many")


def shared_folder():
    """A folder that unprivileged workloads can use."""
    folder = Path(tempfile.mkdtemp(prefix="quotad-test-"))
    folder.chmod(0o777)
    return folder


class Daemon:
    def __init__(self, **settings):
        self.folder = shared_folder()
        self.policy = self.folder / "policy.yaml"
        self.log = self.folder / "log"
        settings = {
            "state_dir": self.folder / "state",
            "socket": self.folder / "quotad.sock",
            "metrics_listen": "off",
            "drill_every": "off",
            "node_name": "node-1",
            "resolvers": RESOLVER,
            # Daemons that share a node must not share it.
            "edge_uid": next(_edge_uids),
            "extra_metadata_addresses": ",".join(METADATA.values()),
            **settings,
        }
        self.env = os.environ | {
            f"QUOTAD_{key.upper()}": json.dumps(value) if isinstance(value, dict) else str(value)
            for key, value in settings.items()
        }
        self.edge_uid = settings["edge_uid"]
        self.state_dir = Path(settings["state_dir"])
        self.instance = hashlib.sha256(bytes(self.state_dir)).hexdigest()[:8]
        self.table = f"quotad_{self.instance}"
        self.client = Client(str(settings["socket"]), timeout=patient(60))
        self.profiles, self.label_budgets = {}, []
        self.process = None
        self.write_policy()

    def policy_text(self):
        named = [{"name": name, "match": {"profile": name}, **body} for name, body in self.profiles.items()]
        shared = {"label_budgets": self.label_budgets} if self.label_budgets else {}
        return json.dumps({"version": 1, "profiles": [*named, {"name": "default"}], **shared}, indent=1)

    def write_policy(self):
        staged = self.policy.with_suffix(".new")
        staged.write_text(self.policy_text())
        staged.replace(self.policy)

    def start(self, command=(QUOTAD,)):
        with self.log.open("a") as log:
            self.process = subprocess.Popen([*command, "serve", "--policy", self.policy], env=self.env, stderr=log)
        eventually(self._answers, 30)
        return self

    def start_edge(self):
        """As a service of its own, for a daemon with start_edge off."""
        edge = subprocess.Popen([QUOTAD, "edge"], env=self.env)
        edge.close = lambda: (edge.kill(), edge.wait())
        return edge

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.client.call("GET", "/healthz")
        except NoDaemon:
            return False

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(patient(20))

    def has_loaded(self, content):
        return self.client.sessions()["daemon"]["policy_sha256"] == hashlib.sha256(content.encode()).hexdigest()

    def reload(self):
        loads = self.count("policy_loaded") + self.count("policy_rejected")
        self.write_policy()
        if not self.has_loaded(self.policy_text()):
            self.process.send_signal(signal.SIGHUP)
            eventually(lambda: self.count("policy_loaded") + self.count("policy_rejected") > loads)
            assert self.has_loaded(self.policy_text()), self.client.sessions()["daemon"]["policy_error"]

    def count(self, kind):
        return self.log.read_text().count(f'"event": "{kind}"')

    def define(self, name, **profile):
        self.profiles[name] = profile
        self.reload()
        return name

    def attach(self, session, box, **profile):
        """Hold a box in a session whose profile has the session's name."""
        if profile or session not in self.profiles:
            self.define(session, **profile)
        return self.client.attach(session, labels={"profile": session}, **box.target)

    def cli(self, *arguments, **options):
        options = {"capture_output": True, "text": True, "timeout": patient(60), "env": self.env, **options}
        return subprocess.run([QUOTAD, *map(str, arguments)], **options)

    def run(self, session, script, **profile):
        """`quotad run` a shell script, and wait for it."""
        self.define(session, **profile)
        return self.cli("run", "--session", session, "--profile", session, "--", "sh", "-c", script)

    def events(self, session, kind):
        return [event for event in self.client.events(session, 5000) if event["kind"] == kind]

    def wait_for_trip(self, session, seconds=10):
        def trip():
            found = self.client.status(session)["trip"]
            return found if found and found["steps"] else None

        return eventually(trip, seconds)

    def trip(self, session, box):
        provoke(box)
        return self.wait_for_trip(session)

    def settle(self, session):
        """As on-call would, after a hair-trigger trip."""
        self.client.override(session, "budgets.connections", "1000", ttl="1h", reason="a test")
        return self.client.command(session, "resume", "a test")

    def credential_states(self, session):
        return [credential["state"] for credential in self.client.status(session)["credentials"]]

    def everything_kept(self):
        """All that the daemon has written or would show."""
        files = [path.read_bytes() for path in (self.log, *self.state_dir.rglob("*")) if path.is_file()]
        shown = [self.client.call("GET", path) for path in ("/metrics", "/v1/events", "/v1/sessions?all=true")]
        return b"".join(files) + json.dumps(shown).encode()

    def failures(self):
        """Lines of the log that show a fault in the daemon itself."""
        lines = self.log.read_text().splitlines()
        return [line for line in lines if not line.startswith("{") or '"level": "error"' in line or '"logger"' in line]

    def close(self):
        if self.process and self.process.poll() is None:
            self.kill(signal.SIGTERM)
        removed = self.cli("uninstall", "--yes")
        assert removed.returncode == 0, removed.stderr
        shutil.rmtree(self.folder)
