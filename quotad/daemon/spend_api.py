"""The admin API's route for what each label value has spent."""

import re
import time
from contextlib import suppress
from datetime import date
from typing import Annotated, Any

from aiohttp import web
from pydantic import AfterValidator, BaseModel

from quotad.daemon.api import query_of
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.treasury import Treasury
from quotad.errors import Refused
from quotad.outbound.retrying import Unavailable
from quotad.policy.label_budgets import period_of


def _check_period(text: str) -> str:
    with suppress(ValueError):
        if re.fullmatch(r"[0-9]{4}-[0-9]{2}(-[0-9]{2})?", text):
            date.fromisoformat(f"{text}-01"[: len("2027-01-31")])
            return text
    raise ValueError("give a month such as 2027-01, or a day such as 2027-01-31")


class SpendQuery(BaseModel, extra="forbid"):
    period: Annotated[str, AfterValidator(_check_period)] | None = None


class SpendApi:
    def __init__(self, enforcer: Enforcer, treasury: Treasury) -> None:
        self._enforcer = enforcer
        self._treasury = treasury

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/spend", self._spend)]

    async def _spend(self, request: web.Request) -> web.Response:
        period, treasury = query_of(request, SpendQuery).period, self._treasury
        periods = [period] if period else [period_of(per, time.time()) for per in ("day", "month")]
        try:
            await treasury.exchange()
            found = await treasury.worker(treasury.ledger.spend_in, periods)
        except Unavailable as error:
            raise Refused(str(error)) from None
        rows: dict[tuple[str, str, str], dict[str, Any]] = {}
        for key, holdings in sorted(found.items()):
            row = rows.setdefault(key[:3], {"label": key.label, "value": key.value, "period": key.period})
            entries = self._enforcer.policy.policy.label_budgets_for({key.label: key.value})
            per = "day" if len(key.period) > len("2027-01") else "month"
            limit = next(
                (getattr(each, key.budget) for each, _ in entries if (each.label, each.per) == (key.label, per)), None
            )
            number = float if key.budget == "api_usd" else int
            row[key.budget] = {
                "used": number(sum(each.spent for each in holdings)),
                "held": number(sum(each.ceiling - each.spent for each in holdings)),
                "limit": None if limit is None else number(limit),
            }
        return web.json_response({"spend": list(rows.values())})
