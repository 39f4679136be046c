"""What happens in the workload's process between fork and exec."""

import ctypes
import errno
import os
import pwd
import shutil
import signal
import socket
import stat
import termios
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from quotad import syscalls
from quotad.errors import BadInput

_MASKED_EQUAL = 7
# System call, argument index and value; None refuses the call whatever its arguments.
_REFUSED = (
    # Typing into the terminal that it shares with root's shell.
    ("ioctl", 1, termios.TIOCSTI),
    ("ioctl", 1, termios.TIOCLINUX),
    # vsock ignores network namespaces, and io_uring could open one unseen.
    ("socket", 0, socket.AF_VSOCK),
    ("io_uring_setup", 0, None),
)
# With any of these, a file's owner could take it out of the workspace's project quota: FS_IOC_FSSETXATTR,
# FS_IOC_SETFLAGS in its two widths, and the system call file_setattr.
_REFUSED_WITH_WORKSPACE = tuple(("ioctl", 1, request) for request in (0x401C_5820, 0x4008_6602, 0x4004_6602))
_FILE_SETATTR = 469


@dataclass(frozen=True)
class Identity:
    user: pwd.struct_passwd
    blocked_signals: Iterable[int]
    has_workspace: bool


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def find_user(text: str) -> pwd.struct_passwd:
    try:
        user = pwd.getpwuid(int(text)) if text.isdecimal() else pwd.getpwnam(text)
    except KeyError, OverflowError:
        raise BadInput(f"there is no user {text!r}; give --user an existing one") from None
    if 0 in (user.pw_uid, user.pw_gid):
        raise BadInput("root could leave the sandbox's cgroup; give --user an unprivileged user")
    return user


def _environment(user: pwd.struct_passwd, gateway: dict[str, str]) -> dict[bytes, bytes]:
    """The caller's, as it was before Python adjusted its locale, less quotad's own settings."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    inherited = {key: value for key, _, value in (entry.partition(b"=") for entry in entries) if key}
    identity = {b"HOME": user.pw_dir, b"USER": user.pw_name, b"LOGNAME": user.pw_name}
    kept = {key: value for key, value in inherited.items() if not key.upper().startswith(b"QUOTAD_")}
    if "ANTHROPIC_BASE_URL" in gateway:
        kept.pop(b"ANTHROPIC_AUTH_TOKEN", None)
    for name in (b"no_proxy", b"NO_PROXY") if any(key.lower().endswith(b"_proxy") for key in kept) else ():
        kept[name] = b",".join(filter(None, [kept.get(name) or kept.get(name.swapcase()), b"quotad.internal"]))
    kept |= {key.encode(): value.encode() for key, value in gateway.items()}
    return kept | {key: os.fsencode(value) for key, value in identity.items()}


def _arrange_mounts(resolver: str) -> None:
    syscalls.mount("none", "/", flags=syscalls.MS_REC | syscalls.MS_SLAVE)
    restricted = syscalls.MS_NOSUID | syscalls.MS_NODEV
    syscalls.mount("proc", "/proc", "proc", restricted | syscalls.MS_NOEXEC, "hidepid=2")
    # Behind the sockets in /run are services that would resolve names or start processes outside the sandbox.
    syscalls.mount("tmpfs", "/run", "tmpfs", restricted, "mode=755,size=1m")
    system_file = Path("/etc/resolv.conf").resolve()
    own_file = system_file if system_file.is_relative_to("/run") else Path("/run/resolv.conf")
    umask = os.umask(0o022)
    own_file.parent.mkdir(parents=True, exist_ok=True)
    own_file.write_text(f"nameserver {resolver}\n")
    os.umask(umask)
    if own_file != system_file and system_file.exists():
        syscalls.mount(str(own_file), system_file, flags=syscalls.MS_BIND)


def _share_pipes(user: pwd.struct_passwd) -> None:
    """Opening /dev/stdout checks who owns the pipe behind it."""
    for descriptor in range(3):
        path = Path(f"/proc/self/fd/{descriptor}")
        if path.exists() and stat.S_ISFIFO(os.fstat(descriptor).st_mode) and str(path.readlink()).startswith("pipe:"):
            os.fchown(descriptor, user.pw_uid, -1)


def _filter_system_calls(has_workspace: bool) -> None:
    if has_workspace:
        syscalls.refuse_system_call(_FILE_SETATTR)
    seccomp = syscalls.load_library("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(syscalls.SECCOMP_ALLOW))
    if os.uname().machine == "x86_64":
        seccomp.seccomp_arch_add(context, seccomp.seccomp_arch_resolve_name(b"x86"))
    results = []
    for call, argument, value in _REFUSED + _REFUSED_WITH_WORKSPACE * has_workspace:
        # The kernel reads only the low half of these arguments.
        comparison = _Comparison(argument, _MASKED_EQUAL, 0xFFFF_FFFF, value or 0)
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        count = int(value is not None)
        results.append(
            seccomp.seccomp_rule_add_array(
                context, syscalls.SECCOMP_FAIL_WITH | errno.EPERM, number, count, ctypes.byref(comparison)
            )
        )
    if failure := min(*results, seccomp.seccomp_load(context)):
        raise OSError(-failure, f"seccomp: {os.strerror(-failure)}")


def become(command: Sequence[str], identity: Identity, resolver: str, gateway: dict[str, str]) -> NoReturn:
    """Raises if the process cannot be confined, and exits as a shell would if the command cannot be run."""
    user = identity.user
    environment = _environment(user, gateway)
    _arrange_mounts(resolver)
    _share_pipes(user)
    _filter_system_calls(identity.has_workspace)
    syscalls.drop_privileges(user.pw_uid, user.pw_gid)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, identity.blocked_signals)

    program = command[0] if "/" in command[0] else shutil.which(command[0])
    try:
        if program is None:
            raise FileNotFoundError(errno.ENOENT, "command not found")
        try:
            os.execve(program, list(command), environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["sh", program, *command[1:]], environment)
    except OSError as error:
        os.write(2, f"quotad: {command[0]!r}: {error.strerror} (as user {user.pw_name})\n".encode())
        os._exit(127 if error.errno == errno.ENOENT else 126)
