"""Ways round a guard that kernels have gained since 6.1. Each test runs where the kernel has its feature."""

import ctypes
import os
import re
import socket
import struct

import pytest

from quotad.errors import Refused
from tests.lab.daemon import shared_folder
from tests.lab.traffic import send_frame, settle, udp_packet
from tests.lab.world import PRIVATE, sh

KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
PROGRAM_TYPES = {"xdp": 6, "tcx": 3}
TCX_INGRESS, GENERIC_XDP = 46, 2
FILE_SETATTR = (
    "import ctypes, sys; word = ctypes.c_long; "
    "print(ctypes.CDLL(None).syscall(word(469), word(-100), sys.argv[1].encode(), bytes(24), word(24), word(0)))"
)


def redirect(hook, link, to):
    """Attach `return bpf_redirect(to, 0)`. It goes when the link does."""
    libbpf, link = ctypes.CDLL("libbpf.so.1"), socket.if_nametoindex(link)
    steps = [(0xB7, 1, socket.if_nametoindex(to)), (0xB7, 2, 0), (0x85, 0, 23), (0x95, 0, 0)]
    code = b"".join(struct.pack("=BBxxi", *step) for step in steps)
    program = libbpf.bpf_prog_load(PROGRAM_TYPES[hook], None, b"GPL", code, ctypes.c_size_t(len(steps)), None)
    if hook == "xdp":
        assert libbpf.bpf_xdp_attach(link, program, GENERIC_XDP, None) == 0
    else:
        assert libbpf.bpf_prog_attach(program, link, TCX_INGRESS, 0) == 0
    os.close(program)


@pytest.mark.parametrize("hook", ["xdp", "tcx"] if KERNEL >= (6, 6) else ["xdp"])
def test_a_program_that_runs_before_tc_is_refused_or_pauses(daemon, session, world, new_box, wire, hook):
    early, late = new_box(), new_box()
    redirect(hook, early.link, "uplink")
    uplink_mac = world.internet.sh("ip -br link show eth0").split()[2]
    send_frame(early, uplink_mac, udp_packet(early.address[4], PRIVATE[4], 9, b"round"))
    settle()
    assert wire.saw(b"round")
    with pytest.raises(Refused, match="XDP or tcx program"):
        daemon.attach(session, early)

    daemon.attach(session, late)
    redirect(hook, late.link, "uplink")
    assert "XDP or tcx program" in daemon.wait_for_trip(session)["cause"]
    assert late.frozen


if KERNEL >= (6, 17):

    def test_file_setattr_cannot_change_a_workspaces_files(daemon):
        workspace = shared_folder()
        sh("touch file && chown nobody file", cwd=workspace)
        call = ("--", "/usr/bin/python3", "-c", FILE_SETATTR, workspace / "file")

        assert daemon.cli("run", *call).stdout == "0\n"
        assert daemon.cli("run", "--workspace", workspace, *call).stdout == "-1\n"
