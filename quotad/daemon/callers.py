"""Who is at the other end of a unix socket."""

import pwd
import socket
from dataclasses import dataclass
from pathlib import Path

from quotad.kernel.cgroup import cgroup_of
from quotad.syscalls import peer_credentials

_NO_LOGIN = 2**32 - 1


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


@dataclass(frozen=True)
class Caller:
    uid: int
    login_uid: int
    """Who logged in, which sudo does not change."""
    cgroup: Path
    on_behalf_of: str = ""
    """As the caller says, who is trusted."""

    @property
    def name(self) -> str:
        user = _user_name(self.uid)
        user = user if self.login_uid in (self.uid, _NO_LOGIN) else f"{_user_name(self.login_uid)} as {user}"
        return f"{self.on_behalf_of} through {user}" if self.on_behalf_of else user


def identify(connection: socket.socket, cgroup_root: Path) -> Caller | None:
    """Call on accepting, before the pid can pass to another process. None if the caller has gone or is hidden."""
    pid, uid = peer_credentials(connection)
    login = Path(f"/proc/{pid}/loginuid")
    try:
        cgroup = cgroup_of(pid, cgroup_root)
        # A dead process that nobody has reaped still has a cgroup file, but it may no longer be true.
        Path(f"/proc/{pid}/ns/net").stat()
        return Caller(uid, int(login.read_text()) if login.exists() else _NO_LOGIN, cgroup)
    except OSError:
        return None
