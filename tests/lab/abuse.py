"""Bounded imitations of abuse. They send only to the lab's own hosts. Usage: abuse.py NAME SECONDS"""

import itertools
import os
import socket
import sys
import time

TARGET = "203.0.113.7"


def mine(busy_share):
    """On one core."""

    def work():
        while True:
            until = time.monotonic() + busy_share
            while time.monotonic() < until:
                yield
            time.sleep(1 - busy_share)

    return work


def dial(ports, per_second):
    def work():
        started = time.monotonic()
        for number, port in enumerate(itertools.cycle(ports)):
            with socket.socket() as connection:
                connection.setblocking(False)
                connection.connect_ex((TARGET, port))
            time.sleep(max(started + number / per_second - time.monotonic(), 0))
            yield

    return work


def fork_storm():
    while True:
        if not (child := os.fork()):
            os._exit(0)
        yield os.waitpid(child, 0)


def file_storm():
    """It deletes as it goes, so that it cannot fill the disk."""
    while True:
        os.close(os.open("file", os.O_CREAT))
        yield os.unlink("file")  # noqa: PTH108


ABUSE = {
    "miner": mine(1),
    "resting-miner": mine(0.8),
    "fast-scan": dial(range(1000, 60000), 1000),
    "slow-scan": dial(range(1000, 60000), 1),
    "request-flood": dial([443], 1000),
    "fork-storm": fork_storm,
    "file-storm": file_storm,
}

if __name__ == "__main__":
    deadline = time.monotonic() + float(sys.argv[2])
    for _ in ABUSE[sys.argv[1]]():
        if time.monotonic() > deadline:
            break
