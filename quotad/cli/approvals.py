"""Commands for whoever approves proposals, and the hook's own."""

import json
import shlex
import sys
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import quote

import typer

from quotad import hook as tool_hook
from quotad.cli import render
from quotad.cli.output import AsJson, show, table
from quotad.cli.sessions import Reason
from quotad.client import Client

app = typer.Typer()

ProposalId = Annotated[str, typer.Argument(metavar="ID", help="The proposal.")]


def _path(proposal: str) -> str:
    return f"/v1/proposals/{quote(proposal.strip() or '-', safe='', errors='replace')}"


def _card(found: dict[str, Any]) -> Iterator[str]:
    yield f"proposal {found['id']}: {found['state']}" + (f" ({found['outcome']})" if found["outcome"] else "")
    rows = [("does", found["sentence"]), ("target", found["target"])]
    rows += [("look twice at", f"{name}: {text}") for name, text in found["risky"].items()]
    rows += [("data that leaves", f"{name}: {text}") for name, text in found["data_sent"].items()]
    rows += [("cost", found["cost"]), ("can be undone", "yes" if found["reversible"] else "NO")]
    rows += [("session", found["session"]), (found["verdict"], found["ruling"])]
    rows += [(name, found[key]) for name, key in (("the agent says", "reason"), ("led to it", "source")) if found[key]]
    yield from table(rows, "  ")


def _listing(found: list[dict[str, Any]]) -> list[str]:
    rows = [
        (each["id"], each["state"], render.moment(each["created_at"]), each["session"], each["sentence"][:100])
        for each in found
    ]
    return table([("ID", "STATE", "ASKED", "SESSION", "DOES"), *rows]) if rows else ["No proposal is waiting."]


@app.command()
def proposals(
    proposal: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    include_decided: Annotated[bool, typer.Option("--all", help="List the latest decided ones too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the proposals that wait for a person, or show one in full."""
    if proposal is None:
        show(Client().call("GET", "/v1/proposals" + "?all=true" * include_decided)["proposals"], as_json, _listing)
    else:
        show(Client().call("GET", _path(proposal)), as_json, _card)


@app.command()
def approve(proposal: ProposalId, as_json: AsJson = False) -> None:
    """Approve a proposal, once. Exits 1 if it then fails, or nobody knows whether it happened."""
    found = Client().call("POST", f"{_path(proposal)}/approve")
    show(found, as_json, _card)
    raise typer.Exit(found["state"] not in {"done", "granted", "executing"})


@app.command()
def deny(
    proposal: ProposalId,
    reason: Annotated[str | None, typer.Option(help="Why. The agent is told.")] = None,
    as_json: AsJson = False,
) -> None:
    """Deny a proposal."""
    show(Client().call("POST", f"{_path(proposal)}/deny", {"reason": reason}), as_json, _card)


@app.command()
def settle(
    proposal: ProposalId,
    outcome: Annotated[str, typer.Argument(metavar="done|failed")],
    reason: Reason,
    as_json: AsJson = False,
) -> None:
    """Say what became of a proposal whose outcome is unknown, having looked it up at the service."""
    show(
        Client().call("POST", f"{_path(proposal)}/settle", {"state": outcome.lower(), "reason": reason}), as_json, _card
    )


@app.command()
def hook(
    print_config: Annotated[bool, typer.Option("--print-config", help="Print the settings to paste.")] = False,
) -> None:
    """Decide on an agent's tool call, as a PreToolUse hook inside a sandbox. Exits 2 to block it."""
    if not print_config:
        return tool_hook.main()
    # An agent runs the tool if its hook is missing or is killed, so the shell turns those into a block too.
    run = shlex.join([sys.executable, "-I", "-S", tool_hook.__file__])
    command = f"{run} || {{ echo 'quotad: the tool is blocked' >&2; exit 2; }}"
    entry = {"matcher": "*", "hooks": [{"type": "command", "command": command, "timeout": 3 * tool_hook.SECONDS}]}
    return print(json.dumps({"hooks": {"PreToolUse": [entry]}}, indent=2))
