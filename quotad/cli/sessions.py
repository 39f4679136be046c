"""Commands that ask the daemon about sessions, or tell it what to do with one."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from quotad.cli import render
from quotad.cli.output import AsJson, GpusOption, LabelOptions, ProfileOption, WorkspaceOption, parse_labels, show
from quotad.client import Client, Status
from quotad.wording import credential_text, step_text

app = typer.Typer()

SessionId = Annotated[str, typer.Argument(metavar="ID", help="The session.")]
Reason = Annotated[str, typer.Option(help="Why, for the audit trail.")]


@app.command()
def attach(
    session: Annotated[str, typer.Option(help="Sandboxes of one session share its budgets.")],
    pid: Annotated[int | None, typer.Option(help="Any process in the sandbox.")] = None,
    cgroup: Annotated[Path | None, typer.Option(help="The sandbox's cgroup, instead of --pid.")] = None,
    link: Annotated[str | None, typer.Option(help="A VM's tap. A container's links are found without it.")] = None,
    address: Annotated[
        list[str] | None, typer.Option(help="The sandbox's address, where the node cannot see it.")
    ] = None,
    mac: Annotated[str | None, typer.Option(help="The guest's MAC address, with a tap.")] = None,
    runtime: Annotated[str | None, typer.Option(help="process, gvisor or vm. Found without it, usually.")] = None,
    vmm: Annotated[str | None, typer.Option(help="qemu, firecracker or cloud-hypervisor.")] = None,
    vmm_socket: Annotated[str | None, typer.Option(help="Its QMP or API socket, by which it is paused.")] = None,
    workspace: WorkspaceOption = None,
    gpus: GpusOption = None,
    label: LabelOptions = None,
    profile: ProfileOption = None,
    as_json: AsJson = False,
) -> None:
    """Take hold of a sandbox that something else started. Doing it twice changes nothing."""
    status = Client().attach(
        session,
        pid=pid,
        cgroup=str(cgroup) if cgroup else None,
        link=link,
        addresses=address or (),
        mac=mac,
        runtime=runtime,
        vmm=vmm,
        vmm_socket=vmm_socket,
        workspace=workspace,
        gpus=gpus,
        labels=parse_labels(label),
        profile=profile,
    )
    show(status, as_json, render.session)


@app.command()
def status(
    session: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    include_idle: Annotated[bool, typer.Option("--all", help="List idle and closed sessions too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what is in force and what is used, for one session or for all."""
    if session is None:
        show(Client().sessions(include_idle), as_json, render.overview)
    else:
        show(Client().status(session), as_json, render.session)


@app.command()
def events(
    session: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    limit: Annotated[int, typer.Option(help="How many of the latest events, and of the latest denials.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Show the audit trail, with denied destinations counted."""
    show(Client().events(session, limit), as_json, render.events)


@app.command()
def spend(
    label: Annotated[str | None, typer.Argument(metavar="[LABEL[=VALUE]]", help="Only these.")] = None,
    period: Annotated[str | None, typer.Option(help="Such as 2027-01 or 2027-01-31. Default: now.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what each label value has spent through the gateway, against its budget."""
    rows = [row for row in Client().spend(period) if label in (None, row["label"], f"{row['label']}={row['value']}")]
    show(rows, as_json, render.spend)


def _outcome(status: Status) -> list[str]:
    steps = [f"  {step_text(step)}" for step in status["steps"]]
    reissue = [f"  issue again: {credential_text(credential)}" for credential in status.get("reissue", ())]
    return [f"session {status['session']}: {render.state_of(status)}", *steps, *reissue]


def _by_hand(name: Literal["pause", "resume", "terminate", "close"], description: str) -> Callable[..., None]:
    def command(session: SessionId, reason: Reason, as_json: AsJson = False) -> None:
        status = Client().command(session, name, reason)
        show(status, as_json, _outcome)
        if any(step["result"] == "failed" for step in status["steps"]):
            raise typer.Exit(1)

    return app.command(name, help=description)(command)


_by_hand("pause", "Cut a session's network and freeze its sandboxes. Its credentials stay.")
_by_hand("resume", "Reopen a paused or tripped session. Refused while a budget is exhausted.")
_by_hand("terminate", "Kill a session's sandboxes and revoke its credentials. Files stay, and it can be resumed.")
_by_hand("close", "End a session for good, killing its sandboxes and revoking its credentials.")


@app.command()
def override(
    session: SessionId,
    rule: Annotated[str, typer.Argument(help="Such as budgets.cpu_time, limits.memory or network.allow.")],
    value: Annotated[
        str, typer.Argument(help="As in the policy: the new total or limit, one destination, or off for a signal.")
    ],
    ttl: Annotated[str, typer.Option(help="How long it lasts, such as 2h.")],
    reason: Reason,
    as_json: AsJson = False,
) -> None:
    """Make an exception: one session, one rule, for a while."""
    show(Client().override(session, rule, value, ttl=ttl, reason=reason), as_json, render.session)


@app.command()
def withdraw(
    session: SessionId,
    rule: Annotated[str, typer.Argument(help="As it was given to `override`.")],
    reason: Reason,
    value: Annotated[str | None, typer.Argument(help="Only this destination. Default: all of the rule's.")] = None,
    as_json: AsJson = False,
) -> None:
    """End an override before its time. A session that is then in breach is paused."""
    show(Client().withdraw(session, rule, value, reason=reason), as_json, render.session)
