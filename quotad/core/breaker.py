"""The circuit breaker, as two tables.

A session's breaker is in one position. `_MOVES` says where each input takes it, and `POSTURE` says what
each position demands of the kernel. The enforcer never acts on an input: it moves the breaker, then makes
the kernel match the posture. So a trip, a restart in the middle of one and a repair of drift are all the
same operation.

Two things hold for any sequence of inputs: only RESUME ever loosens the posture, and nothing leaves CLOSED.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from quotad.errors import Refused


class Position(StrEnum):
    RUNNING = "running"
    PAUSED_BY_HAND = "paused_by_hand"
    PAUSED_BY_EDIT = "paused_by_edit"
    ISOLATED = "isolated"
    PAUSED = "paused"
    TERMINATED = "terminated"
    CLOSED = "closed"


class Input(StrEnum):
    BREACH_ISOLATE = "breach_isolate"
    BREACH_PAUSE = "breach_pause"
    BREACH_TERMINATE = "breach_terminate"
    EDIT = "edit"  # A new policy put the session in breach. That must destroy nothing.
    GRACE_OVER = "grace_over"
    PAUSE = "pause"
    TERMINATE = "terminate"
    RESUME = "resume"
    CLOSE = "close"


# A person's command is carried out and recorded even when the breaker is already there.
BY_HAND = (Input.PAUSE, Input.TERMINATE, Input.RESUME, Input.CLOSE)
EVENT_FOR = {
    Input.PAUSE: "paused",
    Input.TERMINATE: "terminated",
    Input.GRACE_OVER: "terminated",
    Input.RESUME: "resumed",
    Input.CLOSE: "closed",
}

SessionState = Literal["open", "tripped", "closed"]
Hold = Literal["none", "isolate", "pause", "terminate"]


@dataclass(frozen=True)
class Posture:
    state: SessionState
    hold: Hold
    revokes: bool = False

    @property
    def cut(self) -> bool:
        return self.hold != "none"


POSTURE = {
    Position.RUNNING: Posture("open", "none"),
    Position.PAUSED_BY_HAND: Posture("open", "pause"),
    Position.PAUSED_BY_EDIT: Posture("tripped", "pause"),
    Position.ISOLATED: Posture("tripped", "isolate", revokes=True),
    Position.PAUSED: Posture("tripped", "pause", revokes=True),
    Position.TERMINATED: Posture("tripped", "terminate", revokes=True),
    Position.CLOSED: Posture("closed", "terminate", revokes=True),
}

_ALWAYS = {
    Input.TERMINATE: Position.TERMINATED,
    Input.RESUME: Position.RUNNING,
    Input.CLOSE: Position.CLOSED,
}

# An input that a row leaves out changes nothing.
_MOVES: dict[Position, dict[Input, Position]] = {
    Position.RUNNING: {
        **_ALWAYS,
        Input.BREACH_ISOLATE: Position.ISOLATED,
        Input.BREACH_PAUSE: Position.PAUSED,
        Input.BREACH_TERMINATE: Position.TERMINATED,
        Input.EDIT: Position.PAUSED_BY_EDIT,
        Input.PAUSE: Position.PAUSED_BY_HAND,
    },
    Position.PAUSED_BY_HAND: _ALWAYS,
    Position.PAUSED_BY_EDIT: _ALWAYS,
    Position.ISOLATED: {
        **_ALWAYS,
        Input.BREACH_PAUSE: Position.PAUSED,
        Input.BREACH_TERMINATE: Position.TERMINATED,
        Input.EDIT: Position.PAUSED,
        Input.PAUSE: Position.PAUSED,
        Input.GRACE_OVER: Position.TERMINATED,
    },
    Position.PAUSED: {**_ALWAYS, Input.GRACE_OVER: Position.TERMINATED},
    Position.TERMINATED: _ALWAYS,
    Position.CLOSED: {},
}


def move(position: Position, given: Input) -> Position:
    if position is Position.CLOSED and given in (Input.PAUSE, Input.TERMINATE, Input.RESUME):
        raise Refused(f"cannot {given} a closed session; start the job under a new session id")
    return _MOVES[position].get(given, position)


def stricter(one: Position, other: Position) -> Position:
    """The loosest position that gives up nothing of either."""
    loosest, strictest = sorted((one, other), key=list(Position).index)
    # An isolated sandbox still runs, but its credentials are revoked. With a pause, both must hold.
    if strictest is Position.ISOLATED and POSTURE[loosest].hold == "pause":
        return Position.PAUSED
    return strictest


def input_towards(position: Position) -> Input:
    """An input that takes a running breaker there."""
    return next(given for given, reached in reversed(_MOVES[Position.RUNNING].items()) if reached is position)


def reacts_to(position: Position, given: Input) -> bool:
    return given in _MOVES[position]
