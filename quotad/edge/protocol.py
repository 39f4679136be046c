"""What the enforcer and the edge say to each other: one JSON object to a line, on a unix socket.

The edge is told about sandboxes, reports what it refused, and asks before each call. Nothing that it can say
writes a rule or lowers a total.
"""

from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, IPvAnyAddress, TypeAdapter

from quotad.gateway.refusals import Code, Refusal

HOST = "quotad.internal"
MAX_LINE = 16 << 20
MAX_REPORTED = 2000

_Port = Annotated[int, Field(ge=0, le=65535)]
_Name = Annotated[str, Field(pattern=r"^[a-z0-9_.:()-]{1,253}$")]
EdgeRule = Literal[
    "network.allow",
    "network.allow_private",
    "network.name_check",
    "network.edge_limit",
    "gateway.upstreams",
    "gateway.routes",
]
Ports = tuple[_Port, _Port, _Port, _Port]
_Usd = Annotated[Decimal, Field(ge=0, lt=10**15)]
_Id = Annotated[str, Field(max_length=64)]


def socket_path(admin_socket: str) -> str:
    return f"{admin_socket}.edge"


class Message(BaseModel):
    def line(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self) + b"\n"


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
    upstreams: tuple[str, ...]
    polling_tools: frozenset[str]


class UpstreamAccess(BaseModel, hide_input_in_errors=True):
    upstream: dict[str, Any]
    key: str | None = Field(repr=False)
    certificates: str | None
    proxy: str | None = Field(repr=False)


class PutUpstreams(Message):
    kind: Literal["upstreams"] = "upstreams"
    upstreams: dict[str, UpstreamAccess] = {}


class Answer(Message):
    kind: Literal["answer"] = "answer"
    id: str
    refusal: Code | None = None
    message: str = ""
    usd: Decimal | None = None
    """What was reserved."""

    @classmethod
    def refusing(cls, question: str, refusal: Refusal) -> Self:
        return cls(id=question, refusal=refusal.code, message=str(refusal))


class RemoveSandbox(Message):
    kind: Literal["remove"] = "remove"
    id: str


class AskForReport(Message):
    kind: Literal["report"] = "report"


ToEdge = Welcome | PutPolicy | PutSandbox | RemoveSandbox | AskForReport | PutUpstreams | Answer
TO_EDGE: TypeAdapter[ToEdge] = TypeAdapter(
    Annotated[ToEdge, Field(discriminator="kind")], config={"hide_input_in_errors": True}
)


class Question(Message):
    id: _Id
    sandbox: _Id


class Reserve(Question):
    kind: Literal["reserve"] = "reserve"
    upstream: str
    usd: _Usd
    least_usd: _Usd
    fingerprint: tuple[_Id | None, _Id | None]


class Settle(Message):
    kind: Literal["settle"] = "settle"
    id: _Id
    usd: _Usd | None = None
    """None: all that was reserved."""
    outcome: Literal["done", "failed", "unsent"] = "done"


class Listening(Message):
    ports: list[Ports]
    """For each address in the welcome: DNS over UDP, DNS over TCP, the relay, and HTTP."""
    in_flight: list[_Id]
    settled: list[Settle]


class Report(Message):
    kind: Literal["report"] = "report"
    denials: Annotated[
        list[tuple[str, EdgeRule, _Name, _Port, Literal["tcp", "dns"], Annotated[int, Field(gt=0, lt=2**40)]]],
        Field(max_length=MAX_REPORTED),
    ] = []
    """Sandbox, rule, host, port, protocol and count."""
    resolved: Annotated[list[tuple[str, IPvAnyAddress, _Name]], Field(max_length=MAX_REPORTED)] = []
    """Sandbox, address and name."""


FromEdge = Report | Reserve | Settle
FROM_EDGE: TypeAdapter[FromEdge] = TypeAdapter(Annotated[FromEdge, Field(discriminator="kind")])
