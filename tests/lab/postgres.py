"""A real PostgreSQL, on the sealed node's loopback."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.lab.daemon import shared_folder
from tests.lab.services import free_port
from tests.lab.world import eventually

PASSWORD = "a-database-password"
AS_NOBODY = {"user": "nobody", "group": "nogroup", "cwd": "/", "stdout": subprocess.DEVNULL}


class Postgres:
    def __init__(self):
        self._folder, self._port = shared_folder(), free_port()
        self._programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
        self.url = f"postgresql://quotad:{PASSWORD}@127.0.0.1:{self._port}/postgres"
        (self._folder / "password").write_text(PASSWORD)
        options = ["--no-sync", "--username=quotad", f"--pwfile={self._folder}/password", "--auth=scram-sha-256"]
        subprocess.run(
            [self._programs / "initdb", *options, "--no-locale", "-EUTF8", self._folder / "data"],
            check=True,
            **AS_NOBODY,
        )
        self.start()

    def start(self):
        options = ["-D", self._folder / "data", "-p", str(self._port), "-k", "", "-h", "127.0.0.1"]
        self._process = subprocess.Popen(
            [self._programs / "postgres", *options], stderr=subprocess.DEVNULL, **AS_NOBODY
        )
        eventually(self._answers, 30)

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True
        return False

    def stop(self):
        """As in a crash: it recovers from its log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def frozen(self):
        pids = [self._process.pid, *(child.pid for child in psutil.Process(self._process.pid).children())]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)
