"""Two nodes' changes to one session, made without knowing of each other."""

import pytest

from quotad.core.breaker import Input, Position
from quotad.core.budgets import Breach
from quotad.daemon.fleet import _merged, _Standing
from tests.unit.test_breaker import new_session


def standing_after(given):
    session = new_session()
    session.move(given, 0, Breach("budgets.cpu_time"))
    return _Standing(**{name: getattr(session, name) for name in _Standing.model_fields})


@pytest.mark.parametrize("pause", [Input.PAUSE, Input.EDIT, Input.BREACH_PAUSE])
def test_news_of_an_isolation_thaws_nothing(pause):
    paused, isolated = standing_after(pause), standing_after(Input.BREACH_ISOLATE)
    for ours, theirs in ((paused, isolated), (isolated, paused)):
        stands = _merged(ours, theirs) or theirs
        assert (stands.position, stands.trip.rule) == (Position.PAUSED, "budgets.cpu_time")
