"""System calls and shared libraries that Python has no wrapper for."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quotad.errors import Refused

MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_BIND, MS_REC, MS_SLAVE = 2, 4, 8, 0x1000, 0x4000, 0x8_0000
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 1, 4, 24, 38
SO_RCVBUFFORCE = 33
SECCOMP_ALLOW, SECCOMP_FAIL_WITH = 0x7FFF_0000, 0x0005_0000
_PR_SET_SECCOMP, _QUOTACTL_FD, _M_ARENA_MAX = 22, 443, -8

# By soname, the Debian and Ubuntu package that has it.
LIBRARIES = {"libbpf.so.1": "libbpf1", "libnftables.so.1": "libnftables1", "libseccomp.so.2": "libseccomp2"}

_libc = ctypes.CDLL(None, use_errno=True)


def load_library(soname: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(soname, use_errno=True)
    except OSError:
        raise Refused(f"{soname} is missing; apt-get install {LIBRARIES[soname]}") from None


def checked(result: int, what: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
    return result


def prctl(option: int, value: int) -> None:
    checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def mount(source: str, target: str | os.PathLike[str], kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode())
    checked(_libc.mount(*arguments), f"mount {target}")


def quotactl(descriptor: int, command: int, key: int, data: ctypes.Array[ctypes.c_char] | ctypes.Structure) -> None:
    arguments = (_QUOTACTL_FD, descriptor, command, key)
    checked(_libc.syscall(*map(ctypes.c_long, arguments), ctypes.byref(data)), "quotactl")


def refuse_system_call(number: int) -> None:
    """For a call too new for libseccomp to know. Such calls have one number on every architecture."""
    load_number, mask, jump_if_equal, finish = 0x20, 0x54, 0x15, 0x06
    steps = [(load_number, 0, 0, 0), (mask, 0, 0, 0x3FFF_FFFF), (jump_if_equal, 0, 1, number)]
    steps += [(finish, 0, 0, SECCOMP_FAIL_WITH | errno.ENOSYS), (finish, 0, 0, SECCOMP_ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    checked(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(2), program), "seccomp")


def use_one_heap() -> None:
    """glibc would give each thread its own, and none could reuse what another had freed."""
    _libc.mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    _libc.malloc_trim(0)


def peer_credentials(connection: socket.socket) -> tuple[int, int]:
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


@contextmanager
def opened(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def inside_network(namespace: int) -> Iterator[None]:
    """Move this thread into a network namespace. Sockets opened meanwhile stay in it."""
    with opened("/proc/thread-self/ns/net") as home:
        os.setns(namespace, os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(home, os.CLONE_NEWNET)


def drop_privileges(uid: int, gid: int) -> None:
    """Become a user with no capabilities and no way to gain any."""
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        prctl(PR_CAPBSET_DROP, capability)
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
