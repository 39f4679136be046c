"""Starting and ending the daemon behind `quotad run --policy`."""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from quotad import paths
from quotad.errors import BadInput, Refused

# One byte more than a policy may have, so that the daemon can refuse it.
_MOST_READ = 256 * 1024 + 1


class PrivateDaemon:
    def __init__(self, policy: Path) -> None:
        try:
            with policy.open("rb") as file:
                content = file.read(_MOST_READ)
        except OSError as error:
            raise BadInput(f"{policy}: cannot read the file: {error.strerror}") from None
        folder = Path(paths.RUN_DIR)
        folder.mkdir(mode=0o755, exist_ok=True)
        (folder / "standalone").mkdir(mode=0o711, exist_ok=True)
        self._state_dir = folder / "standalone" / secrets.token_hex(6)
        self.socket_path = f"{self._state_dir}.sock"
        self._environment = os.environ | {
            "QUOTAD_STATE_DIR": str(self._state_dir),
            "QUOTAD_SOCKET": self.socket_path,
            "QUOTAD_METRICS_LISTEN": "off",
            "QUOTAD_LOG_LEVEL": "error",
            "QUOTAD_START_EDGE": "true",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-m", "quotad.daemon.standalone", str(policy)],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n%s" % (len(content), content))
            self._process.stdin.flush()

    def wait_until_ready(self) -> None:
        assert self._process.stdout
        if failure := json.loads(self._process.stdout.readline() or '"the private daemon crashed"'):
            raise Refused(failure)

    @property
    def died(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()
        if self._state_dir.exists():
            # It was killed before it could clean up.
            subprocess.run([sys.executable, "-I", "-m", "quotad.daemon.standalone"], env=self._environment)
