"""The `quotad` command. Each module imports lazily what only some of its commands need."""

import json
import sys
from typing import Annotated

import typer

from quotad import __version__
from quotad.cli import approvals, audit, containers, credentials, node, oncall, policies, running, sessions
from quotad.cli.output import complain
from quotad.errors import QuotadError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in (running, sessions, oncall, approvals, node, containers):
    app.add_typer(module.app)
app.add_typer(policies.app, name="policy")
app.add_typer(credentials.app, name="credentials")
app.add_typer(oncall.alerts, name="alerts")
app.add_typer(audit.app, name="audit")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"quotad {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Hard limits, budgets, network policy and a circuit breaker for AI agent sandboxes.

    Exit status: 1 a negative answer, 2 bad input, 3 no daemon.
    """


def main() -> None:
    try:
        app(prog_name="quotad")
    except QuotadError as error:
        complain(error)
        if "--json" in sys.argv:
            print(json.dumps(error.fields()))
        sys.exit(error.exit_code)
