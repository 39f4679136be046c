"""Ordinary work for a coding agent, against the lab's own registries."""

import sys

from tests.lab import registries
from tests.lab.registries import NPM, PIP
from tests.lab.vm import CHECKOUT
from tests.lab.world import sh

UNIT = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int part{number}(int n) {{
    char *text = malloc(64);
    for (int i = 0; i < n; i++) snprintf(text, 64, "%d %zu", i * {number}, strlen(text));
    return atoi(text);
}}
"""
MAKEFILE = "library.a: $(patsubst %.c,%.o,$(wildcard *.c))\n\tar rcs $@ $^\n"
BUILD = "make -s -B -j8 CFLAGS=-O2"


def write_c_project(folder, units):
    (folder / "Makefile").write_text(MAKEFILE)
    for number in range(units):
        (folder / f"part{number}.c").write_text(UNIT.format(number=number))


def prepare(site, home):
    """By name, the command of each workload, to be run in `home`."""
    write_c_project(home, 1000)
    wheels, modules = [f"wheel{number}" for number in range(150)], [f"module{number}" for number in range(800)]
    for name in wheels:
        registries.publish_wheel(site.folder, name, modules=150)
    registries.publish_wheel(site.folder, "everything", requires=wheels)
    for name in modules:
        registries.publish_npm_package(site.folder, name, modules=40)
    registries.publish_npm_package(site.folder, "everything", requires=modules)
    registries.publish_repository(site.folder, "large", files=80_000)
    sh(f"git -C {site.folder}/large.git archive HEAD > {home}/large.tar")
    return {
        "parallel C build, 1,000 files": BUILD,
        "pip install, 150 packages": f"{PIP} everything",
        "npm install, 800 packages": f"{NPM} everything",
        "a test suite (quotad's unit tests)": f"cd {CHECKOUT}; {sys.executable} -B -m pytest -q -p no:cacheprovider",
        "git clone, 80,000 files": "git clone -q https://github.com/large.git",
        "unpacking 80,000 files": "mkdir unpacked; tar -xf large.tar -C unpacked",
    }
