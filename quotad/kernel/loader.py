"""Compile the eBPF programs with bcc, pin them, and exit, so that LLVM does not stay resident.

The system's Python runs this file, as only it can import bcc. So it runs on Python 3.9 or later, and imports
nothing of quotad's.
Usage: loader.py SOURCE PIN_DIR PROGRAM,... [CFLAG...]
"""

import os
import re
import sys
from pathlib import Path

from bcc import BPF
from bcc.libbcc import lib

# By what each counts. A kernel that refuses one leaves its signal unavailable, and nothing else.
PROBES = {
    "processes": (
        "count_process",
        BPF.RAW_TRACEPOINT,
        lambda fd: lib.bpf_attach_raw_tracepoint(fd, b"task_newtask"),
    ),
    "files": ("security_inode_init_security", BPF.TRACING, lib.bpf_attach_kfunc),
}


class Module(BPF):  # type: ignore[misc]
    def _trace_autoload(self) -> None:
        """bcc would attach the probes itself, fail if one is refused, and detach them on exit."""


def main(source: str, pin_dir: str, programs: str, *cflags: str) -> None:
    # bcc rewrites map calls only in the main file, so the program's own headers are pasted into it.
    path = Path(source)
    text = re.sub(r'#include "(.+)"', lambda found: (path.parent / found[1]).read_text(), path.read_text())
    module = Module(text=text, cflags=list(cflags))
    descriptors = {"bells": module["bells"].map_fd}
    descriptors |= {name: module.load_func(name, BPF.SCHED_CLS).fd for name in programs.split(",")}
    functions = [lib.bpf_function_name(module.module, index) for index in range(lib.bpf_num_functions(module.module))]
    for name, (ending, kind, attach) in PROBES.items():
        # Each version of bcc has its own prefix for an fentry program's name.
        function = next(each for each in functions if each.endswith(ending.encode()))
        try:
            descriptors[name] = attach(module.load_func(function, kind).fd)
        except Exception as error:  # noqa: BLE001 (bcc raises nothing narrower)
            print(f"{name}: {error}", file=sys.stderr)
    for name, descriptor in descriptors.items():
        if descriptor >= 0 and lib.bpf_obj_pin(descriptor, os.fsencode(f"{pin_dir}/{name}")):
            sys.exit(f"cannot pin {name} under {pin_dir}")


if __name__ == "__main__":
    main(*sys.argv[1:])
