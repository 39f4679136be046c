"""Everything to do with money and the fleet, put together and kept running."""

import secrets
import time
from collections.abc import Collection
from contextlib import suppress

from quotad.daemon.admission import Admission
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.fleet import Fleet
from quotad.daemon.gateway import Gateway
from quotad.daemon.metrics import Metrics
from quotad.daemon.settings import Settings
from quotad.daemon.spending import Spending
from quotad.daemon.tasks import Worker, every, spawn
from quotad.daemon.treasury import Treasury
from quotad.outbound.retrying import Unavailable
from quotad.store.ledger import Ledger
from quotad.store.proposals import ProposalBook
from quotad.store.retention import SHORTEST_FOR_SPEND
from quotad.store.shared import Postgres, SharedDatabase

_EXCHANGE_SECONDS = 1
_SAVE_SECONDS = 4
_PRUNE_SECONDS = 3600


class Economy:
    def __init__(self, settings: Settings, enforcer: Enforcer, admission: Admission, metrics: Metrics) -> None:
        url, store = settings.database_url, enforcer.store
        self.database = Postgres(url.reveal) if url else SharedDatabase(settings.state_dir / "ledger.db")
        self.worker = Worker("ledger")
        # Not its name: a node that has lost its state must not take over the rows of the one that it was.
        if (node := store.meta("node_id")) is None:
            store.set_meta("node_id", node := f"{settings.node_name} {secrets.token_hex(4)}".encode())
            store.commit_or_refuse()
        self.ledger = Ledger(self.database, node.decode())
        self.treasury = Treasury(store, self.ledger, self.worker)
        self.spending = Spending(enforcer, self.treasury)
        self.gateway = Gateway(settings, enforcer.network, self.spending, self.treasury, metrics)
        self.fleet = Fleet(enforcer, self.ledger, self.worker, settings.node_name) if url else None
        self._enforcer = enforcer
        self._retention = max(settings.retention, SHORTEST_FOR_SPEND)
        enforcer.check_may_resume = self.spending.check_may_resume
        admission.ask_fleet = self.fleet.before_sandbox if self.fleet else None
        metrics.ledger_up.set_function(lambda: self.database.failure is None)

    async def start(self) -> None:
        self.spending.restore_totals(self._enforcer.held)
        await self.gateway.publish()
        spawn(every(_SAVE_SECONDS, self.gateway.publish))
        spawn(every(_SAVE_SECONDS, lambda: self.treasury.save(self.spending.purses_in_use())))
        spawn(every(_EXCHANGE_SECONDS, self._exchange))
        spawn(every(_PRUNE_SECONDS, self._prune))

    async def _exchange(self) -> None:
        with suppress(Unavailable):
            await self.treasury.exchange()
            if self.fleet:
                await self.fleet.sync()

    async def _prune(self) -> None:
        with suppress(Unavailable):
            await self.worker(self.ledger.prune, self._retention)
            await self.worker(ProposalBook(self.database).prune, time.time() - self._retention)

    async def hear_of(self, session_ids: Collection[str]) -> None:
        """On-call's commands work on what this node knows, and do not wait for a database that is down."""
        if self.fleet and not self.database.failure:
            with suppress(Unavailable):
                await self.fleet.hear_of(session_ids)

    def warnings(self) -> list[str]:
        return [self.database.failure] if self.database.failure else []

    async def stop(self) -> None:
        with suppress(Unavailable):
            await self.treasury.give_back_shares()
            if self.fleet:
                await self.fleet.sync()
        self._enforcer.store.commit(insist=True)
