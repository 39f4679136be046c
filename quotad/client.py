"""A client of the admin API, for launchers and for quotad's own commands. It needs only the standard library."""

import http.client
import json
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict, cast
from urllib.parse import quote, urlencode

from quotad import paths
from quotad.errors import BadInput, Forbidden, NoDaemon, NotFound, QuotadError, Refused, Unenforceable

ON_BEHALF_OF = "Quotad-On-Behalf-Of"
_ERRORS = {error.http_status: error for error in (BadInput, Forbidden, NotFound, Refused)}


class Step(TypedDict):
    step: str
    result: Literal["done", "failed"]
    sandbox: str | None
    detail: str | None
    seconds: float


class Credential(TypedDict):
    id: str
    issuer: str
    type: str
    name: str
    state: Literal["active", "pending", "revoked", "unconfirmed", "failed", "forgotten"]
    detail: str | None
    registered_at: float
    due_at: float | None


class Signal(TypedDict):
    rule: str
    sandbox: str
    since: float
    limit: float
    span: float
    used: float
    evidence: dict[str, Any] | None


class Trip(TypedDict):
    rule: str
    limit: float | None
    used: float | None
    cause: str | None
    action: str
    at: float
    terminate_at: float | None
    steps: list[Step]
    line: str | None
    repeats: int
    evidence: dict[str, Any] | None
    origin: str | None
    later_rules: list[str]


class Control(TypedDict):
    state: Literal["enforced", "observed", "unavailable"]
    limit: NotRequired[float]
    level: NotRequired[float]
    cause: NotRequired[str]


class Sandbox(TypedDict):
    id: str
    state: Literal["running", "paused", "exited"]
    runtime: str
    cgroup: str
    links: list[str]
    addresses: list[str]
    controls: dict[str, Control]
    limit_hits: dict[str, int]
    vmm: str | None
    gpus: int | None
    pod: str | None


class Status(TypedDict):
    session: str
    state: Literal["open", "tripped", "closed"]
    paused_by_hand: bool
    profile: str
    mode: str
    labels: dict[str, str]
    policy_sha256: str
    version: str
    """The daemon's."""
    opened_at: float
    used: dict[str, float | None]
    budgets: dict[str, float]
    overrides: list[dict[str, Any]]
    trip: Trip | None
    signals: list[Signal]
    sandboxes: list[Sandbox]
    credentials: list[Credential]
    sandbox: NotRequired[str]
    """After `attach`: the sandbox that was attached."""
    steps: NotRequired[list[Step]]
    """After a command: what was done, as read back."""
    reissue: NotRequired[list[Credential]]
    """After `resume`: those that the trip took away."""


class _Connection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("quotad", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


def session_path(session: str) -> str:
    if not session:
        raise BadInput("the session id is empty")
    return f"/v1/sessions/{quote(session, safe='', errors='surrogateescape')}"


class Client:
    """Each call raises one of `quotad.errors` on failure."""

    def __init__(self, socket_path: str | None = None, timeout: float = 60) -> None:
        self.socket_path = socket_path or paths.admin_socket()
        self._timeout = timeout

    def call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        connection = _Connection(self.socket_path, self._timeout)
        headers = {ON_BEHALF_OF: quote(os.environ.get("QUOTAD_ON_BEHALF_OF", ""), errors="replace")}
        try:
            connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            response = connection.getresponse()
            content = response.read()
        except PermissionError:
            raise Forbidden(f"no permission to use {self.socket_path}; use sudo, or join the admin_group") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or error
            raise NoDaemon(
                f"no answer from a daemon at {self.socket_path} ({cause}); start `quotad serve`, or set QUOTAD_SOCKET"
            ) from None
        finally:
            connection.close()
        is_json = response.headers.get_content_type() == "application/json"
        if response.status != 200:
            told = json.loads(content) if is_json else {"error": f"the daemon answered: {content.decode()}"}
            if "rule" in told:
                raise Unenforceable(told["rule"], told["cause"])
            raise _ERRORS.get(response.status, QuotadError)(told["error"])
        return json.loads(content) if is_json else content.decode()

    def attach(
        self,
        session: str | None,
        *,
        pid: int | None = None,
        cgroup: str | None = None,
        link: str | None = None,
        addresses: Sequence[str] = (),
        mac: str | None = None,
        runtime: str | None = None,
        vmm: str | None = None,
        vmm_socket: str | None = None,
        workspace: str | None = None,
        rootfs: str | None = None,
        gpus: int | None = None,
        labels: Mapping[str, str] | None = None,
        profile: str | None = None,
    ) -> Status:
        """Take hold of a sandbox. When this returns, every control that it lists is in force."""
        claim = {"session": session, "labels": dict(labels or {}), "profile": profile}
        target = {
            "pid": pid,
            "cgroup": cgroup,
            "link": link,
            "addresses": list(addresses),
            "mac": mac,
            "runtime": runtime,
            "vmm": vmm,
            "vmm_socket": vmm_socket and os.path.abspath(vmm_socket),  # noqa: PTH100 (pathlib slows every command)
            "workspace": workspace and os.path.abspath(workspace),  # noqa: PTH100
            "rootfs": rootfs,
            "gpus": gpus,
        }
        return cast(Status, self.call("POST", "/v1/sandboxes", claim | target))

    def add_credential(
        self,
        session: str,
        issuer: str,
        value: str,
        *,
        type: str | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        profile: str | None = None,
    ) -> Credential:
        """Call before the sandbox gets the credential. A session that does not exist yet is opened."""
        claim = {"session": session, "labels": dict(labels or {}), "profile": profile}
        credential = {"issuer": issuer, "type": type, "name": name, "value": value}
        return cast(Credential, self.call("POST", "/v1/credentials", claim | credential))

    def forget_credential(self, session: str, credential: str, reason: str) -> Status:
        path = f"{session_path(session)}/credentials/{quote(credential, safe='', errors='replace')}/forget"
        return cast(Status, self.call("POST", path, {"reason": reason}))

    def explain(self, session: str) -> dict[str, Any]:
        """The status, with `timeline` and `next_commands`."""
        return cast(dict[str, Any], self.call("GET", f"{session_path(session)}/explanation"))

    def status(self, session: str) -> Status:
        return cast(Status, self.call("GET", session_path(session)))

    def sessions(self, include_idle: bool = False) -> dict[str, Any]:
        return cast(dict[str, Any], self.call("GET", "/v1/sessions" + ("?all=true" if include_idle else "")))

    def events(self, session: str | None = None, limit: int = 200) -> list[dict[str, Any]]:
        query = {"limit": limit} if session is None else {"limit": limit, "session": session}
        return cast(
            list[dict[str, Any]],
            self.call("GET", f"/v1/events?{urlencode(query, errors='replace')}")["events"],
        )

    def spend(self, period: str | None = None) -> list[dict[str, Any]]:
        """What each label value has spent: today and this month, or in a period such as 2027-01."""
        query = urlencode({"period": period} if period else {}, errors="replace")
        return cast(list[dict[str, Any]], self.call("GET", f"/v1/spend?{query}")["spend"])

    def command(self, session: str, command: Literal["pause", "resume", "terminate", "close"], reason: str) -> Status:
        return cast(Status, self.call("POST", f"{session_path(session)}/{command}", {"reason": reason}))

    def override(self, session: str, rule: str, value: str, *, ttl: str, reason: str) -> Status:
        order = {"rule": rule, "value": value, "ttl": ttl, "reason": reason}
        return cast(Status, self.call("POST", f"{session_path(session)}/overrides", order))

    def withdraw(self, session: str, rule: str, value: str | None = None, *, reason: str) -> Status:
        """End a rule's overrides, or only the one with this value."""
        order = {"rule": rule, "value": value, "reason": reason}
        return cast(Status, self.call("POST", f"{session_path(session)}/overrides/withdraw", order))
