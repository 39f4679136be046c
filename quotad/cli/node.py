"""Commands about the node itself: the daemon, its edge, and setting up and tearing down."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from quotad import paths
from quotad.cli.output import AsJson, show, table
from quotad.errors import Refused
lazy from quotad.daemon import leftovers
lazy from quotad.daemon import serve as daemon
lazy from quotad.daemon.doctor import examine
lazy from quotad.daemon.settings import load_settings
lazy from quotad.edge import process
lazy from quotad.policy.loading import load_policy
lazy from quotad.store.database import Store

app = typer.Typer()


@app.command()
def serve(
    policy: Annotated[Path, typer.Option(help="Reloaded whenever it changes.")],
    check: Annotated[bool, typer.Option("--check", help="Only check the policy and the node settings.")] = False,
) -> None:
    """Run the daemon. When it stops, every limit, rule and pause stays in force."""
    settings = load_settings()
    if check:
        loaded = load_policy(policy).policy
        for namespace in settings.kubernetes.namespaces if settings.kubernetes else ():
            namespace.check_against(loaded)
        print(f"{policy} and the node settings are valid")
        return
    daemon.serve(settings, policy)


@app.command()
def edge(
    uid: Annotated[int, typer.Option(envvar="QUOTAD_EDGE_UID", min=1, help="As the daemon's edge_uid.")] = 60901,
) -> None:
    """Run the edge as a service of its own, for a daemon with start_edge off."""
    process.serve(paths.admin_socket(), uid)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Say what this node can enforce, with a fix for what it cannot. Exits 1 if quotad cannot run."""
    findings = [vars(finding) for finding in examine(load_settings())]
    show(
        findings,
        as_json,
        lambda found: table((each["result"], each["check"], each["fix"] or "") for each in found),
    )
    raise typer.Exit(any(finding["result"] == "failed" for finding in findings))


@app.command()
def uninstall(
    yes: Annotated[bool, typer.Option("--yes", help="Do it. Without this, only say what would happen.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove every limit, rule and pause of a stopped daemon. The audit trail stays."""
    if os.geteuid() != 0:
        raise Refused("`quotad uninstall` needs root; run it with sudo")
    settings = load_settings()
    leftovers.lock_state(settings.state_dir)
    store = Store(settings.state_dir)
    sandboxes = [
        {
            "sandbox": record.id,
            "session": record.session,
            "fate": "killed" if record.launched else "left running, unheld",
        }
        for record in store.held_sandboxes()
    ]
    if yes:
        leftovers.uninstall(settings, store)

    def render(_: dict[str, Any]) -> Iterator[str]:
        for each in sandboxes:
            fate = f"{'was' if yes else 'would be'} {each['fate']}"
            yield f"sandbox {each['sandbox']} of session {each['session']} {fate}"
        yield (
            f"Released everything; {store.path} is kept."
            if yes
            else "Nothing was changed. Add --yes to release everything."
        )

    show({"done": yes, "sandboxes": sandboxes}, as_json, render)
    raise typer.Exit(0 if yes else 1)
