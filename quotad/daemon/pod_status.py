"""Showing a session on its pods, as conditions and Events. What a pod already shows is what has been sent."""

import hashlib
import time
from contextlib import suppress

from quotad.core.session import Session
from quotad.kubernetes.api import Api, Object
from quotad.kubernetes.pods import Condition, Pod
from quotad.outbound.retrying import Unavailable

HELD, TRIPPED = "QuotadHeld", "QuotadTripped"
_REASONS = {"none": "Running", "pause": "Paused", "isolate": "Isolated", "terminate": "Terminated"}
_LONGEST_MESSAGE = 1000


def of_session(session: Session) -> list[Condition]:
    held = Condition(type=HELD, status="True", reason="Held", message=f"session {session.id}")
    tripped = Condition(type=TRIPPED, status=str(session.posture.cut), reason=_REASONS[session.posture.hold])
    if session.posture.cut:
        what = session.trip.outcome() if session.trip else f"was {tripped.reason.lower()} by hand"
        tripped.message = f"session {session.id} {what}; run: kubectl quotad explain {session.id}"[:_LONGEST_MESSAGE]
    return [held, tripped]


def of_unheld(cause: str) -> list[Condition]:
    message = f"this pod is running and quotad does NOT hold it: {cause}"
    return [Condition(type=HELD, status="False", reason="NotHeld", message=message[:_LONGEST_MESSAGE])]


def _event(pod: Pod, node: str, now: str, wanted: Condition, shown: Condition | None) -> Object:
    """Named after the change, so that one which is sent again is dropped."""
    about, change = pod.metadata, hashlib.sha256(f"{shown!r} {wanted!r}".encode()).hexdigest()[:16]
    resumed = wanted.reason == _REASONS["none"]
    return {
        "metadata": {"name": f"quotad.{about.uid}.{change}"},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", **about.model_dump(include={"namespace", "name", "uid"})},
        "type": "Normal" if resumed else "Warning",
        "reason": "Quotad" + ("Resumed" if resumed else wanted.reason),
        "message": wanted.message or "its session was resumed",
        "source": {"component": "quotad", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


async def _patch(api: Api, pod: Pod, status: Object) -> None:
    # With the uid, it cannot reach a new pod of the same name.
    await api.call("PATCH", f"{pod.path}/status", {"metadata": {"uid": pod.metadata.uid}, "status": status})


async def show(api: Api, node: str, pod: Pod, conditions: list[Condition]) -> None:
    now, status = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), Object()
    for wanted in conditions:
        shown = pod.condition(wanted.type)
        if wanted.reason == _REASONS["terminate"] and not pod.is_over:
            # Kubelet would start the containers again, but it never restarts a pod that has failed.
            status |= {"phase": "Failed", "reason": "QuotadTerminated", "message": wanted.message}
        if shown and (shown.reason, shown.message) == (wanted.reason, wanted.message):
            continue
        if wanted.reason != "Held" and (shown or wanted.message):
            events = f"/api/v1/namespaces/{pod.metadata.namespace}/events"
            # A rate limit on Events must not keep a terminated pod from failing.
            with suppress(Unavailable):
                await api.call("POST", events, _event(pod, node, now, wanted, shown))
        status.setdefault("conditions", []).append(wanted.model_dump(by_alias=True) | {"lastTransitionTime": now})
    if status:
        await _patch(api, pod, status)


async def withdraw(api: Api, pod: Pod) -> None:
    if ours := [{"type": kind, "$patch": "delete"} for kind in (HELD, TRIPPED) if pod.condition(kind)]:
        await _patch(api, pod, {"conditions": ours})
