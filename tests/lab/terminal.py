import os
import pty
import select
import subprocess


class Terminal:
    """An interactive shell on a pseudo-terminal."""

    def __init__(self, env):
        self._master, slave = pty.openpty()
        command = ["setsid", "--ctty", "bash", "--norc", "-i"]
        self._shell = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env | {"TERM": "dumb"})
        os.close(slave)
        self.screen = ""

    def type(self, keys, until):
        self.screen = ""
        os.write(self._master, keys.encode())
        while until not in self.screen:
            assert select.select([self._master], [], [], 10)[0], self.screen
            self.screen += os.read(self._master, 4096).decode(errors="replace")

    def close(self):
        os.close(self._master)
        self._shell.wait()
