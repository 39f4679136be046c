"""Where the daemon is found. Clients read this without loading the settings machinery."""

import os

RUN_DIR = "/run/quotad"


def admin_socket() -> str:
    return os.environ.get("QUOTAD_SOCKET") or f"{RUN_DIR}/quotad.sock"
