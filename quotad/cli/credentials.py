"""`quotad credentials ...`."""

import getpass
import sys
from typing import Annotated

import typer

from quotad.cli import render
from quotad.cli.output import AsJson, LabelOptions, ProfileOption, parse_labels, show
from quotad.cli.sessions import Reason, SessionId
from quotad.client import Client
from quotad.wording import credential_text

app = typer.Typer(help="Tell quotad what to revoke when a session trips or closes.", no_args_is_help=True)

_MOST_READ = 1 << 16


@app.command()
def add(
    session: SessionId,
    issuer: Annotated[str, typer.Argument(help="As named in the node settings.")],
    kind: Annotated[str | None, typer.Option("--type", help="Where the issuer has several, such as accessor.")] = None,
    name: Annotated[str | None, typer.Option(help="What to call it in status and in alerts.")] = None,
    label: LabelOptions = None,
    profile: ProfileOption = None,
    as_json: AsJson = False,
) -> None:
    """Register the credential on standard input. Arguments are no place for one: every user can read them.

    A session that does not exist yet is opened, so give the labels that its sandboxes will have.
    """
    if sys.stdin.isatty():
        value = getpass.getpass("Credential: ")
    else:
        value = sys.stdin.buffer.read(_MOST_READ).decode(errors="replace")
    added = Client().add_credential(
        session, issuer, value, type=kind, name=name, labels=parse_labels(label), profile=profile
    )
    show(added, as_json, lambda _: [credential_text(added)])


@app.command()
def forget(
    session: SessionId,
    credential: Annotated[str, typer.Argument(help="Its id, from `quotad status ID`.")],
    reason: Reason,
    as_json: AsJson = False,
) -> None:
    """Stop tracking a credential that has expired, or that you have revoked by hand."""
    show(Client().forget_credential(session, credential, reason), as_json, render.session)
