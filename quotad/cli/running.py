"""`quotad run`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from quotad.cli import render
from quotad.cli.output import LabelOptions, ProfileOption, WorkspaceOption, complain, parse_labels
from quotad.client import Status
from quotad.errors import BadInput, QuotadError
lazy from quotad.run import supervisor
lazy from quotad.run.workload import REFUSED

app = typer.Typer()


def _tell_what_stopped_it(status: Status) -> None:
    if status["trip"]:
        complain(f"session {status['session']} tripped by {render.trip_cause(status['trip'])}")
    for sandbox in status["sandboxes"][-1:]:
        for rule, count in sandbox["limit_hits"].items():
            complain(f"{rule} was hit: {render.hits(rule, count)}")


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD [ARG]...")],
    policy: Annotated[
        Path | None, typer.Option(help="Stand alone under this policy, with no daemon. A trip terminates.")
    ] = None,
    profile: ProfileOption = None,
    session: Annotated[str | None, typer.Option(help="Continue this session's totals. Default: a new one.")] = None,
    label: LabelOptions = None,
    user: Annotated[str, typer.Option(help="Run as this user, who must not be root.")] = "nobody",
    workspace: WorkspaceOption = None,
    report: Annotated[Path | None, typer.Option(help="Write the final status here, as JSON.")] = None,
) -> None:
    """Run a command unprivileged, in a new cgroup and network namespace, held from its first instruction.

    This holds resources and network, not files: the command can read and write whatever its user can.

    Exit status: the command's own; 124 if the breaker terminated it; 125 if quotad refused it;
    126, 127 and 128+signal as in a shell.
    """

    def on_pause(session_id: str) -> None:
        complain(f"paused; see `quotad explain {session_id}`. Ctrl-C kills it")

    try:
        # Opened before the command runs, which could otherwise put a symlink there for root to follow.
        try:
            report_file = report.open("w") if report else None
        except OSError as error:
            raise BadInput(f"--report {report}: {error.strerror}") from None
        folder = str(Path(workspace).absolute()) if workspace else None
        job = supervisor.Job(command, user, policy, session, profile, parse_labels(label), folder)
        outcome = supervisor.run(job, on_pause)
    except (QuotadError, OSError) as error:
        complain(error)
        raise typer.Exit(REFUSED) from None
    if outcome.status is None:
        complain("the daemon is away, so there is no final status")
    else:
        _tell_what_stopped_it(outcome.status)
        if report_file:
            with report_file:
                print(json.dumps(outcome.status, indent=2), file=report_file)
    raise typer.Exit(outcome.exit_code)
