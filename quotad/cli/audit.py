"""`quotad audit ...`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from quotad.cli.output import AsJson, show
from quotad.client import Client
from quotad.errors import BadInput, Refused
lazy from quotad.core import chain

app = typer.Typer(help="Export and verify the hash-chained audit trail.", no_args_is_help=True)

_LONGEST_LINE = 16 << 20
_FIELDS = {"seq": int, "previous": str, "hash": str, "event": dict}


def _from_daemon(page: dict[str, Any], last: int) -> Iterator[dict[str, Any]]:
    while page["records"]:
        yield from (record for record in page["records"] if record["seq"] <= last)
        if page["records"][-1]["seq"] >= last:
            return
        page = Client().call("GET", f"/v1/audit?after={page['records'][-1]['seq']}")


def _from_file(path: Path) -> Iterator[dict[str, Any]]:
    number = 0
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            while line := file.readline(_LONGEST_LINE):
                number += 1
                if line.strip():
                    record = json.loads(line)
                    yield {key: kind(record[key]) for key, kind in _FIELDS.items()}
    except OSError as error:
        raise BadInput(f"{path}: cannot read the file: {error.strerror}") from None
    except ValueError, KeyError, TypeError, RecursionError, OverflowError:
        raise BadInput(f"{path}:{number}: not a record; give a file that `quotad audit export` wrote") from None


@app.command()
def export(
    after: Annotated[int, typer.Option(min=0, help="Start after this `seq`, to continue an earlier export.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Print the trail as JSON lines, oldest first."""
    page = Client().call("GET", f"/v1/audit?after={after}")
    for record in _from_daemon(page, page["last"]):
        print(json.dumps(record))


@app.command()
def verify(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="An export. Default: the daemon's own.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check that no event was changed, removed or put in. Exits 1 if one was."""
    if file:
        found = chain.verify(_from_file(file))
    else:
        page = Client().call("GET", "/v1/audit")
        found = chain.verify(_from_daemon(page, page["last"]))
        if found["head"] != page["head"]:
            raise Refused(f"the trail is broken after event {found['last']}: its end was removed or replaced")
        # Retention may have moved on since the first page.
        if (found["first"] or 0) > Client().call("GET", "/v1/audit?limit=1")["pruned_through"] + 1:
            raise Refused(f"the trail is broken before event {found['first']}: its start was removed")
    if found["first"] is None:
        raise BadInput(f"{file} has no records; give a file that `quotad audit export` wrote")
    show(found, as_json, lambda _: [f"intact: events {found['first']} to {found['last']}; head {found['head']}"])
