"""What the nodes of a fleet tell each other of money and sessions, through the shared database."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

from quotad.core import purses
from quotad.core.purses import Grant, Holding, Key, Request
from quotad.store.shared import SharedDatabase, slots

SessionRow = tuple[int, str, str]
"""Its serial, its state and its data."""


def _holding(row: Sequence[Any], now: float) -> Holding:
    spent, reserved, ceiling, short, at = row
    return Holding(Decimal(spent), Decimal(reserved), Decimal(ceiling), bool(short), now - at)


class Ledger:
    def __init__(self, database: SharedDatabase, node: str) -> None:
        self.database = database
        self.node = node

    def exchange(self, requests: Sequence[Request]) -> list[Grant]:
        """Tell what this node has spent, and set its ceilings."""
        names = [json.dumps(request.key) for request in requests]
        with self.database.transaction(names) as transaction:
            rows: defaultdict[str, dict[str, Holding]] = defaultdict(dict)
            query = "SELECT purse, node, spent, reserved, ceiling, short, at FROM quotad_holdings WHERE purse IN "
            for name, node, *row in transaction.run(query + slots(names), *names):
                rows[name][node] = _holding(row, transaction.now)
            grants, written = [], []
            for name, request in zip(names, requests, strict=True):
                own = rows[name].pop(self.node, Holding())
                grants.append(purses.grant(request, own, list(rows[name].values())))
                now = grants[-1].holding
                amounts = map(str, (now.spent, now.reserved, now.ceiling))
                written.append((name, self.node, request.key.period, *amounts, int(now.is_short), transaction.now))
            transaction.put("quotad_holdings", "purse, node", "period, spent, reserved, ceiling, short, at", written)
        return grants

    def spend_in(self, periods: Sequence[str]) -> dict[Key, list[Holding]]:
        found = defaultdict(list)
        with self.database.transaction() as transaction:
            query = "SELECT purse, spent, reserved, ceiling, short, at FROM quotad_holdings WHERE period IN "
            for name, *row in transaction.run(query + slots(periods), *periods):
                found[Key(*json.loads(name))].append(_holding(row, transaction.now))
        return found

    def tell_sessions(self, ids: Sequence[str], decide: Callable[[str, SessionRow | None], SessionRow | None]) -> None:
        """`decide` is given each one's row, and gives the row to write, if any."""
        with self.database.transaction(ids) as transaction:
            query = f"SELECT id, serial, state, data FROM quotad_sessions WHERE id IN {slots(ids)}"
            rows = {row[0]: tuple(row[1:]) for row in transaction.run(query, *ids)}
            written = [(each, *row, transaction.now) for each in ids if (row := decide(each, rows.get(each)))]
            transaction.put("quotad_sessions", "id", "serial, state, data, at", written)

    def hear_sessions(
        self, serials: Mapping[str, int], own_totals: Mapping[str, Mapping[str, float]]
    ) -> tuple[dict[str, SessionRow], dict[str, Counter[str]]]:
        """The sessions whose serials differ from those given, and what each has used on other nodes."""
        ids, elsewhere = list(serials), defaultdict[str, Counter[str]](Counter)
        with self.database.transaction() as transaction:
            totals = [(each, self.node, transaction.now, json.dumps(used)) for each, used in own_totals.items()]
            transaction.put("quotad_totals", "session, node", "at, used", totals)
            query = f"SELECT session, used FROM quotad_totals WHERE node <> ? AND session IN {slots(ids)}"
            for session, used in transaction.run(query, self.node, *ids):
                elsewhere[session].update(json.loads(used))
            found = transaction.run(f"SELECT id, serial FROM quotad_sessions WHERE id IN {slots(ids)}", *ids)
            changed = [each for each, serial in found if serial != serials[each]]
            query = f"SELECT id, serial, state, data FROM quotad_sessions WHERE id IN {slots(changed)}"
            return {row[0]: tuple(row[1:]) for row in (transaction.run(query, *changed) if changed else ())}, elsewhere

    def tripped_sessions(self, limit: int) -> Collection[str]:
        with self.database.transaction() as transaction:
            query = "SELECT id FROM quotad_sessions WHERE state = 'tripped' ORDER BY at DESC LIMIT ?"
            return [row[0] for row in transaction.run(query, limit)]

    def prune(self, seconds: float) -> None:
        """A tripped session stays until someone settles it, and one that is in use stays with all its totals."""
        with self.database.transaction(["prune"]) as transaction:
            before = transaction.now - seconds
            in_use = "SELECT session FROM quotad_totals WHERE at >= ?"
            query = f"DELETE FROM quotad_sessions WHERE state <> 'tripped' AND at < ? AND id NOT IN ({in_use})"
            transaction.run(query, before, before)
            query = "DELETE FROM quotad_totals WHERE at < ? AND session NOT IN (SELECT id FROM quotad_sessions)"
            transaction.run(query, before)
            query = "SELECT purse FROM quotad_holdings GROUP BY purse HAVING max(at) < ?"
            transaction.run(f"DELETE FROM quotad_holdings WHERE purse IN ({query})", before)
