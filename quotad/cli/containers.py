"""Holding a container before its first instruction: as an OCI hook, or as a wrapper round the runtime."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from quotad.cli.output import GpusOption, LabelOptions, ProfileOption, parse_labels
from quotad.client import Client
from quotad.errors import BadInput, QuotadError, Refused
from quotad.runtimes.gpus import count_among

app = typer.Typer()

_SESSION = "quotad.session"
_LABEL = "quotad.label."
# The global options of runc, crun and runsc that take their value as a separate word.
_TAKES_VALUE = {"--root", "--log", "--log-format", "--log-level", "--criu", "--rootless", "--cgroup-manager"}


def _attach(state_json: str | bytes, labels: list[str] | None, profile: str | None, gpus: int | None) -> None:
    """The operator's own labels win over the container's annotations."""
    try:
        state = json.loads(state_json)
        pid, annotations = state["pid"], state.get("annotations") or {}
        claimed = {key.removeprefix(_LABEL): value for key, value in annotations.items() if key.startswith(_LABEL)}
        session = annotations.get(_SESSION) or state["id"]
        config = json.loads(Path(state["bundle"], "config.json").read_bytes())
        rootfs = Path(state["bundle"], config["root"]["path"])
        listed_gpus = count_among(device["path"] for device in config.get("linux", {}).get("devices") or ())
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        raise BadInput("expected a container's OCI state, with `id`, `pid` and `bundle`") from None
    labels_given, gpus = claimed | parse_labels(labels), listed_gpus or gpus
    Client().attach(session, pid=pid, rootfs=str(rootfs), gpus=gpus, labels=labels_given, profile=profile)


@app.command("oci-hook")
def oci_hook(label: LabelOptions = None, profile: ProfileOption = None, gpus: GpusOption = None) -> None:
    """Hold the container whose state is on standard input. Any failure fails its start."""
    _attach(sys.stdin.read(), label, profile, gpus)


def _subcommand_index(arguments: list[str]) -> int:
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index] in _TAKES_VALUE else 1
    return index


def _tell_engine(global_options: list[str], error: QuotadError) -> None:
    """containerd shows the user the last error in the runtime's log, not its standard error."""
    if "--log" in global_options:
        with Path(global_options[global_options.index("--log") + 1]).open("a") as log:
            print(json.dumps({"level": "error", "msg": f"quotad: {error}"}), file=log)


@app.command("oci-runtime", context_settings={"allow_interspersed_args": False})
def oci_runtime(
    command: Annotated[list[str], typer.Argument(metavar="RUNTIME [ARG]...")],
    label: LabelOptions = None,
    profile: ProfileOption = None,
    gpus: GpusOption = None,
) -> None:
    """Stand in for runc or runsc, for Docker: hold each container between its `create` and its `start`."""
    runtime, *arguments = command
    index = _subcommand_index(arguments)
    global_options, subcommand = arguments[:index], arguments[index : index + 1]
    try:
        if subcommand in (["run"], ["restore"]):
            raise Refused(f"`{subcommand[0]}` would start the container unheld; use `create` and `start`")
        if subcommand == ["start"]:
            state = subprocess.run([runtime, *global_options, "state", arguments[-1]], stdout=subprocess.PIPE)
            _attach(state.stdout, label, profile, gpus)
    except QuotadError as error:
        _tell_engine(global_options, error)
        raise
    os.execvp(runtime, command)
