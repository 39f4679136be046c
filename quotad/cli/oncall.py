"""Commands for whoever is on call: what happened, what is happening, and whether the guards and pagers work."""

import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer
lazy from rich.live import Live
lazy from rich.text import Text

from quotad.cli import render
from quotad.cli.output import AsJson, say, show, table
from quotad.cli.sessions import SessionId
from quotad.client import Client, Status
from quotad.policy.units import describe
from quotad.wording import inert
lazy from quotad.core.evidence import Evidence

app = typer.Typer()
alerts = typer.Typer(help="Try out the alert receivers.", no_args_is_help=True)

_BAR_WIDTH = 12
_COLOURS = {"^SESSION.*": "bold", "█+": "green", "█{10,}": "yellow", "█{12}|  tripped": "red", "░+": "dim"}
_DRILL_SECONDS = 660
# Their content is shown under the trip or the signal.
_LEFT_OUT = {"evidence", "read_back"}


def _story(found: dict[str, Any]) -> Iterator[str]:
    status: Any = found
    yield from render.session(status)
    for each in filter(None, (found["trip"], *found["signals"])):
        if each["evidence"]:
            yield from ("", f"Evidence for {each['rule']}:")
            yield from (f"  {line}" for line in Evidence(**each["evidence"]).lines())
    yield from ("", "Timeline:")
    timeline = [event for event in found["timeline"] if event["kind"] not in _LEFT_OUT]
    yield from table(((render.moment(each["at"]), each["kind"], render.event_details(each)) for each in timeline), "  ")
    if found["next_commands"]:
        yield from ("", "To let it go on, or else to end it:")
        yield from (f"  {command}" for command in found["next_commands"])


@app.command()
def explain(session: SessionId, as_json: AsJson = False) -> None:
    """Tell a session's story: why it tripped, the evidence, and what to type next."""
    show(Client().explain(session), as_json, _story)


def _urgency(status: Status) -> tuple[bool, int, float]:
    return status["state"] == "tripped", len(status["signals"]), (render.fullest_budget(status) or ("", 0))[1]


def _board(listing: dict[str, Any], most_rows: int | None = None) -> list[str]:
    sessions: list[Status] = sorted(listing["sessions"], key=_urgency, reverse=True)
    rows = [("SESSION", "STATE", "BUDGET", "", "USED", "TRIP OR SIGNALS")]
    for status in sessions[:most_rows]:
        name, share = render.fullest_budget(status) or ("", 0)
        bar = name and ("█" * round(min(share, 1) * _BAR_WIDTH)).ljust(_BAR_WIDTH, "░")
        used = name and f"{describe(name, status['used'][name] or 0)} of {describe(name, status['budgets'][name])}"
        rows.append((status["session"], render.state_of(status), name, bar, used, render.trip_or_signals(status)))
    return [
        *table(rows),
        f"{len(rows) - 1} of {len(sessions)} sessions",
        *map(inert, render.warnings(listing["daemon"])),
    ]


def _in_colour(lines: list[str]) -> Text:
    text = Text("\n".join(lines), no_wrap=True, overflow="ellipsis")
    for pattern, style in _COLOURS.items():
        text.highlight_regex(pattern, style)
    return text


@app.command()
def top(
    once: Annotated[bool, typer.Option("--once", help="Print one table, as it does into a pipe.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show sessions live, the most urgent first, each with its fullest budget. Ctrl-C leaves."""
    listing = Client().sessions()
    if as_json:
        return show(listing, as_json, render.overview)
    if once or not sys.stdout.isatty():
        return say(_board(listing))
    try:
        with Live(screen=True, auto_refresh=False) as live:
            while True:
                live.update(_in_colour(_board(listing, max(live.console.height - 4, 1))), refresh=True)
                time.sleep(1)
                listing = Client().sessions()
    except KeyboardInterrupt:
        return None


def _show_results(results: list[dict[str, Any]], key: str, as_json: bool) -> None:
    show(results, as_json, lambda _: table((each["result"], each[key], each["detail"] or "") for each in results))
    raise typer.Exit(any(each["result"] == "failed" for each in results))


@app.command()
def drill(as_json: AsJson = False) -> None:
    """Fire each guard at a canary on the live daemon. No packet leaves the node. Exits 1 if a guard failed."""
    _show_results(Client(timeout=_DRILL_SECONDS).call("POST", "/v1/drills")["guards"], "guard", as_json)


@alerts.command()
def test(receiver: Annotated[str | None, typer.Option(help="Only this one.")] = None, as_json: AsJson = False) -> None:
    """Send a real alert through each receiver. It pages, and resolves by itself two minutes later."""
    _show_results(Client().call("POST", "/v1/alerts/tests", {"receiver": receiver})["receivers"], "receiver", as_json)
