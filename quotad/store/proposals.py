"""Proposals, in the shared database. A change of state is one statement, which only one caller can win."""

from quotad.core.proposals import OPEN, Proposal, State
from quotad.store.shared import SharedDatabase, slots

_HOUR = 3600


class ProposalBook:
    def __init__(self, database: SharedDatabase) -> None:
        self._database = database

    def add(self, proposal: Proposal, per_hour: int) -> bool:
        """False if its session has made that many already."""
        with self._database.transaction([f"proposals of {proposal.session}"]) as transaction:
            query = "SELECT count(*) FROM quotad_proposals WHERE session = ? AND created_at > ?"
            if transaction.run(query, proposal.session, proposal.created_at - _HOUR)[0][0] >= per_hour:
                return False
            row = (proposal.id, proposal.session, proposal.subject, proposal.created_at, proposal.state)
            transaction.run("INSERT INTO quotad_proposals VALUES (?, ?, ?, ?, ?, ?)", *row, proposal.model_dump_json())
        return True

    def move(self, changed: Proposal, was: State) -> bool:
        with self._database.transaction(durable=changed.state == "executing") as transaction:
            query = "UPDATE quotad_proposals SET state = ?, data = ? WHERE id = ? AND state = ? RETURNING id"
            return bool(transaction.run(query, changed.state, changed.model_dump_json(), changed.id, was))

    def _select(self, condition: str, *values: object) -> list[Proposal]:
        with self._database.transaction() as transaction:
            rows = transaction.run(f"SELECT data FROM quotad_proposals WHERE {condition}", *values)
        return [Proposal.model_validate_json(data) for (data,) in rows]

    def get(self, proposal_id: str) -> Proposal | None:
        return next((each for each in self._select("id = ?", proposal_id) if each.id == proposal_id), None)

    def open(self, limit: int) -> list[Proposal]:
        return self._select(f"state IN {slots(OPEN)} ORDER BY created_at LIMIT ?", *OPEN, limit)

    def latest(self, limit: int) -> list[Proposal]:
        return self._select("true ORDER BY created_at DESC LIMIT ?", limit)[::-1]

    def open_about(self, session: str, subject: str) -> Proposal | None:
        condition = "session = ? AND subject = ? AND state IN ('pending', 'granted') ORDER BY created_at DESC LIMIT 1"
        return next(iter(self._select(condition, session, subject)), None)

    def prune(self, before: float) -> None:
        with self._database.transaction() as transaction:
            transaction.run(
                f"DELETE FROM quotad_proposals WHERE created_at < ? AND state NOT IN {slots(OPEN)}", before, *OPEN
            )
