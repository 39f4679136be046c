"""The `upstreams` section of the node settings, and the routes that each one opens."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import quote, unquote

from pydantic import AfterValidator, Field, FilePath, model_validator

from quotad.outbound.http import WebAddress
from quotad.outbound.secrets import Secret
from quotad.policy.base import AnyCase, Count, Dollars, Duration, NotZero, OneOrMany, Section
from quotad.policy.schema import Misplaced

Kind = Literal["openai", "anthropic", "http"]
Api = Literal["chat", "responses", "embeddings", "messages"]
HeaderName = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,64}$"), AnyCase]

_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
# No dot segment, and nothing that a server might take for a separator or decode again.
_SEGMENT = re.compile(r"(?!\.+$)[^/\\;%?#\x00-\x1f\x7f\ufffd]{1,512}")


def _check_route(text: str) -> str:
    method, _, path = " ".join(text.split()).partition(" ")
    if method.upper() not in _METHODS or not path.startswith("/") or "?" in path:
        raise ValueError(f"cannot read {text[:64]!r}; write a method and a path, such as GET /jobs/*")
    return f"{method.upper()} {path}"


class Route(Section):
    route: Annotated[str, AfterValidator(_check_route)]
    """A method and a path, in which * is any one segment."""
    usd: Dollars
    polling: bool = False
    """Calling it again and again is no loop."""

    def matches(self, method: str, segments: list[str]) -> bool:
        own_method, _, path = self.route.partition(" ")
        own = path.split("/")[1:]
        pairs = zip(own, segments, strict=False)
        return (method, len(segments)) == (own_method, len(own)) and all(a == b or (a == "*" and b) for a, b in pairs)


def _free(*routes: str) -> tuple[Route, ...]:
    return tuple(Route.model_validate({"route": route, "usd": "0", "polling": True}) for route in routes)


_METERED: dict[Kind, dict[str, Api]] = {
    "openai": {"/chat/completions": "chat", "/responses": "responses", "/embeddings": "embeddings"},
    "anthropic": {"/v1/messages": "messages"},
}
_FREE: dict[Kind, tuple[Route, ...]] = {
    "openai": _free("GET /models", "GET /models/*"),
    "anthropic": _free("GET /v1/models", "GET /v1/models/*", "POST /v1/messages/count_tokens"),
}


class ModelPrice(Section):
    """Dollars for a million tokens. What is left out comes from genai-prices."""

    input: Dollars | None = None
    output: Dollars | None = None
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    context_window: Annotated[Count, NotZero] | None = None
    max_output_tokens: Annotated[Count, NotZero] | None = None


class Upstream(Section):
    kind: Annotated[Kind, AnyCase]
    url: WebAddress | None = None
    key_header: HeaderName | None = None
    """Default: the provider's own; for `http`, Authorization with Bearer."""
    headers: Annotated[tuple[HeaderName, ...], OneOrMany] = ()
    """More of the caller's headers to pass on."""
    routes: Annotated[tuple[Route, ...], OneOrMany] = ()
    prices_from: Annotated[str, AnyCase] | None = None
    """A provider in genai-prices. Default: the kind."""
    models: dict[Annotated[str, AnyCase], ModelPrice] = {}
    max_output_tokens: Annotated[Count, NotZero] = 16_384
    """The bound for a request that has none."""
    timeout: Duration = 600.0

    @model_validator(mode="after")
    def _check_http(self) -> Self:
        for key in ("url", "routes") if self.kind == "http" else ():
            if not getattr(self, key):
                raise Misplaced("an `http` upstream needs this key; add it", key)
        return self

    @property
    def base(self) -> str:
        return (self.url or _URLS[self.kind]).rstrip("/")

    def find_route(self, method: str, path: str) -> tuple[Api | Route, str] | None:
        """With the path to ask the upstream for, which is built afresh from the segments that were checked."""
        if self.kind == "openai" and path.startswith("/v1/"):
            path = path.removeprefix("/v1")
        if method == "POST" and (api := _METERED.get(self.kind, {}).get(path)):
            return api, path
        segments = [unquote(segment) for segment in path.split("/")[1:]]
        if all(map(_SEGMENT.fullmatch, segments if segments[-1:] != [""] else segments[:-1])):
            for route in (*self.routes, *_FREE.get(self.kind, ())):
                if route.matches(method, segments):
                    return route, "".join(f"/{quote(segment, safe=':@,=+')}" for segment in segments)
        return None

    def authorization(self, key: str) -> tuple[str, str]:
        header = self.key_header or ("x-api-key" if self.kind == "anthropic" else "authorization")
        return header, f"Bearer {key}" if header == "authorization" and not self.key_header else key


class DeclaredUpstream(Upstream):
    key: Secret
    ca_file: FilePath | None = None
