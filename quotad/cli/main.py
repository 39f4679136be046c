"""The `quotad` command."""

import json
import sys

import typer

from quotad.cli import audit, containers, credentials, node, oncall, policies, running, sessions
from quotad.cli.output import complain
from quotad.errors import QuotadError

app = typer.Typer(
    help="Hard limits, budgets, network policy and a circuit breaker for AI agent sandboxes.\n\n"
    "Exit status: 1 a negative answer, 2 bad input, 3 no daemon.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (running, sessions, oncall, node, containers):
    app.add_typer(group.app)
app.add_typer(policies.app, name="policy")
app.add_typer(credentials.app, name="credentials")
app.add_typer(oncall.alerts, name="alerts")
app.add_typer(audit.app, name="audit")


def main() -> None:
    try:
        app(prog_name="quotad")
    except QuotadError as error:
        complain(error)
        if "--json" in sys.argv:
            print(json.dumps({"error": str(error)}))
        sys.exit(error.exit_code)
