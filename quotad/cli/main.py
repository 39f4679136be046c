"""The `quotad` command."""

import json
import sys

import typer

from quotad.cli import approvals, audit, containers, credentials, node, oncall, policies, running, sessions
from quotad.cli.output import complain
from quotad.errors import QuotadError

_GROUPS = {"policy": policies.app, "credentials": credentials.app, "alerts": oncall.alerts, "audit": audit.app}


def _build_app(asked: str) -> typer.Typer:
    """With only the command that is asked for, if there is one: Typer spends milliseconds on each that it has."""
    app = typer.Typer(
        help="Hard limits, budgets, network policy and a circuit breaker for AI agent sandboxes.\n\n"
        "Exit status: 1 a negative answer, 2 bad input, 3 no daemon.",
        callback=lambda: None,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    modules = (running, sessions, oncall, approvals, node, containers)
    commands = [command for module in modules for command in module.app.registered_commands]
    chosen = [command for command in commands if asked == (command.name or getattr(command.callback, "__name__", ""))]
    is_known = bool(chosen) or asked in _GROUPS
    app.registered_commands += chosen if is_known else commands
    for name, group in _GROUPS.items():
        if name == asked or not is_known:
            app.add_typer(group, name=name)
    return app


def main() -> None:
    try:
        _build_app("".join(sys.argv[1:2]))(prog_name="quotad")
    except QuotadError as error:
        complain(error)
        if "--json" in sys.argv:
            print(json.dumps(error.fields()))
        sys.exit(error.exit_code)
