"""Compile the eBPF programs with bcc, pin them, and exit, so that LLVM does not stay resident.

The system's Python runs this file, as only it can import bcc. It must import nothing else of quotad's.
Usage: loader.py SOURCE PIN_DIR PROGRAM,... [CFLAG...]
"""

import os
import re
import sys
from pathlib import Path

from bcc import BPF
from bcc.libbcc import lib


def main(source: str, pin_dir: str, programs: str, *cflags: str) -> None:
    # bcc rewrites map calls only in the main file, so the program's own headers are pasted into it.
    path = Path(source)
    text = re.sub(r'#include "(.+)"', lambda found: (path.parent / found[1]).read_text(), path.read_text())
    module = BPF(text=text, cflags=list(cflags))
    descriptors = {"bells": module["bells"].map_fd}
    descriptors |= {name: module.load_func(name, BPF.SCHED_CLS).fd for name in programs.split(",")}
    for name, descriptor in descriptors.items():
        if lib.bpf_obj_pin(descriptor, os.fsencode(f"{pin_dir}/{name}")):
            sys.exit(f"cannot pin {name} under {pin_dir}")


if __name__ == "__main__":
    main(*sys.argv[1:])
