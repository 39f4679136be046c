"""What the enforcer and the edge say to each other: one JSON object to a line, on a unix socket.

The edge is told about sandboxes and reports what it refused. Nothing that it can say writes a rule or
lowers a total.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, IPvAnyAddress, TypeAdapter

MAX_LINE = 16 << 20
MAX_REPORTED = 2000

_Port = Annotated[int, Field(ge=0, le=65535)]
_Name = Annotated[str, Field(pattern=r"^[a-z0-9_.:()-]{1,253}$")]
EdgeRule = Literal["network.allow", "network.allow_private", "network.name_check", "network.edge_limit"]


def socket_path(admin_socket: str) -> str:
    return f"{admin_socket}.edge"


class Message(BaseModel):
    def line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


class Welcome(Message):
    kind: Literal["welcome"] = "welcome"
    listen: list[IPvAnyAddress]
    resolvers: list[IPvAnyAddress]
    extra_metadata: list[IPvAnyAddress]
    cluster_domain: str | None
    sandboxes: list[str]
    """Those that still exist. An edge that outlived the last enforcer forgets the rest."""


class PutPolicy(Message):
    kind: Literal["policy"] = "policy"
    digest: str
    network: dict[str, Any] | None
    """None once no sandbox uses it."""


class PutSandbox(Message):
    kind: Literal["sandbox"] = "sandbox"
    id: str
    addresses: list[IPvAnyAddress]
    policy: str
    observes: bool
    stopped: bool


class RemoveSandbox(Message):
    kind: Literal["remove"] = "remove"
    id: str


class AskForReport(Message):
    kind: Literal["report"] = "report"


ToEdge = Welcome | PutPolicy | PutSandbox | RemoveSandbox | AskForReport
TO_EDGE: TypeAdapter[ToEdge] = TypeAdapter(Annotated[ToEdge, Field(discriminator="kind")])


class Listening(Message):
    ports: list[tuple[_Port, _Port, _Port]]
    """For each address in the welcome: DNS over UDP, DNS over TCP, and the relay."""


class Report(Message):
    denials: Annotated[
        list[tuple[str, EdgeRule, _Name, _Port, Literal["tcp", "dns"], Annotated[int, Field(gt=0, lt=2**40)]]],
        Field(max_length=MAX_REPORTED),
    ] = []
    """Sandbox, rule, host, port, protocol and count."""
    resolved: Annotated[list[tuple[str, IPvAnyAddress, _Name]], Field(max_length=MAX_REPORTED)] = []
    """Sandbox, address and name."""
