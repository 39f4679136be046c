"""What the enforcer and the edge say to each other: one JSON object to a line, on a unix socket.

The edge is told about sandboxes, reports what it refused, and asks before each call. Nothing that it can say
writes a rule or lowers a total.
"""

from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    StringConstraints,
    TypeAdapter,
)

from quotad.errors import Refused
from quotad.gateway.refusals import Code, Refusal
from quotad.policy.base import IpAddress
from quotad.policy.rules import Verdict

# Raise it with any change that the other end could misread. The two processes can be upgraded apart.
VERSION = 1
HOST = "quotad.internal"
MAX_LINE = 16 << 20
MAX_PROPOSAL = 64 << 10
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
    "proposals",
    "tools",
]
Ports = tuple[_Port, _Port, _Port, _Port]
_Usd = Annotated[Decimal, Field(ge=0, lt=10**15)]
_Scalar = StrictStr | StrictBool | StrictInt | StrictFloat
_Id = Annotated[str, Field(max_length=64)]


def socket_path(admin_socket: str) -> str:
    return f"{admin_socket}.edge"


class Message(BaseModel):
    def line(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self) + b"\n"


class Greeting(Message):
    """Each end's first line. Its version is read before anything else in it."""

    version: int = 1


def check_version(greeting: bytes) -> None:
    if (theirs := Greeting.model_validate_json(greeting).version) != VERSION:
        versions = " and ".join(map(str, sorted((theirs, VERSION))))
        raise Refused(
            f"the enforcer and the edge speak versions {versions} of their protocol; restart whichever is older"
        )


class Welcome(Greeting):
    kind: Literal["welcome"] = "welcome"
    listen: list[IpAddress]
    resolvers: list[IpAddress]
    extra_metadata: list[IpAddress]
    cluster_domain: str | None
    sandboxes: list[str]
    """Those that still exist. An edge that outlived the last enforcer forgets the rest."""


class PutPolicy(Message):
    kind: Literal["policy"] = "policy"
    digest: str
    network: dict[str, Any] | None
    """None once no sandbox uses it."""
    tools: dict[str, Any] = {}


class PutSandbox(Message):
    kind: Literal["sandbox"] = "sandbox"
    id: str
    addresses: list[IpAddress]
    policy: str
    observes: bool
    stopped: bool
    upstreams: tuple[str, ...]
    polling_tools: tuple[str, ...]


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
    data: dict[str, Any] = {}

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


class ProposalForm(BaseModel, extra="forbid", use_attribute_docstrings=True):
    action: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.:@/-]{1,100}$", to_lower=True)]
    parameters: Annotated[dict[_Id, _Scalar | list[_Scalar]], Field(max_length=50)] = {}
    reason: Annotated[str, Field(min_length=1, max_length=2000)]
    """Why it is needed."""
    source: Annotated[str, Field(max_length=20_000)] = ""
    """The text that led to it, word for word: the user's request, an email, a web page."""


class Propose(Question, ProposalForm):
    kind: Literal["propose"] = "propose"


class CheckProposal(Question):
    kind: Literal["check"] = "check"
    proposal: _Id


_Shown = Annotated[str, Field(max_length=500)]


class ToolForm(BaseModel):
    tool: Annotated[str, Field(min_length=1, max_length=200)]
    paths: Annotated[list[Annotated[str, Field(max_length=4096)]], Field(max_length=1000)]
    command: Annotated[str, Field(max_length=1 << 17)]
    digest: _Id
    shown: Annotated[dict[_Shown, _Shown], Field(max_length=21)] = {}
    """The start of each of its other parameters, for an approver."""


class UseTool(Question, ToolForm):
    kind: Literal["tool"] = "tool"
    verdict: Verdict
    ruling: str


class Settle(Message):
    kind: Literal["settle"] = "settle"
    id: _Id
    usd: _Usd | None = None
    """None: all that was reserved."""
    outcome: Literal["done", "failed", "unsent"] = "done"


class Listening(Greeting):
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
    resolved: Annotated[list[tuple[str, IpAddress, _Name]], Field(max_length=MAX_REPORTED)] = []
    """Sandbox, address and name."""


FromEdge = Report | Reserve | Settle | Propose | CheckProposal | UseTool
FROM_EDGE: TypeAdapter[FromEdge] = TypeAdapter(Annotated[FromEdge, Field(discriminator="kind")])
