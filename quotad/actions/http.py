"""An action that the node settings declare: one HTTP request, of which a proposal fills in only the blanks."""

import re
import ssl
from functools import cached_property
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator
lazy import httpx2

from quotad.actions.action import Description, Parameters, as_text
from quotad.errors import BadInput
from quotad.outbound.http import Service
from quotad.outbound.retrying import Unavailable
from quotad.outbound.secrets import Secret
from quotad.policy.base import AnyCase, Count, Dollars, OneOrMany, Section, scalar
from quotad.policy.schema import Misplaced

Outcome = tuple[Literal["done", "failed", "unknown"], str]
_BLANK = re.compile(r"\{(\w+)\}")
# The scheme and the host have no blank, and the path has begun before the first.
_TEMPLATE = re.compile(r"https?://[^/?#{}@\s]+(/[^#\s]*)?")
_SAFE_INTEGER = 2**53 - 1
_JUDGED = ("amount", "recipient", "zone")


class Parameter(Section):
    type: Annotated[Literal["string", "strings", "integer", "number", "boolean"], AnyCase] = "string"
    pattern: re.Pattern[str] | None = None
    choices: Annotated[tuple[str, ...], OneOrMany] = ()
    min: float = -_SAFE_INTEGER
    max: float = _SAFE_INTEGER
    max_length: Count = 1000
    optional: bool = False
    risky: bool = False
    send_as: str | None = None
    """Its name in the request, where that has capitals."""

    def annotation(self) -> Any:
        if self.type in {"integer", "number"}:
            number: Any = int if self.type == "integer" else float
            return Annotated[number, Field(ge=self.min, le=self.max)]
        # Given as text, a pattern is run by an engine that takes linear time.
        pattern = f"^(?:{self.pattern.pattern})$" if self.pattern else None
        text: Any = (
            Literal[self.choices]
            if self.choices
            else Annotated[str, Field(pattern=pattern, max_length=self.max_length)]
        )
        return {"string": text, "strings": Annotated[list[text], Field(max_length=100)], "boolean": bool}[self.type]


class HttpAction(Service):
    summary: str
    """One sentence, in which {name} stands for a parameter."""
    method: Annotated[
        Literal["GET", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(lambda given: scalar(given).upper())
    ]
    url: str
    parameters: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], Parameter] = {}
    credential: Secret | None = None
    credential_header: str | None = None
    """Default: Authorization, with Bearer."""
    reversible: bool = False
    usd: Dollars | None = None

    @model_validator(mode="after")
    def _check_blanks(self) -> Self:
        if not _TEMPLATE.fullmatch(self.url):
            raise Misplaced("write a web address whose {blanks} are all after the host", "url")
        for key in ("url", "summary"):
            for name in _BLANK.findall(getattr(self, key)):
                if name not in self.parameters or self.parameters[name].optional:
                    raise Misplaced(f"{{{name}}} is not a required parameter; declare it under `parameters`", key)
        if "amount" in self.parameters and self.parameters["amount"].type not in {"integer", "number"}:
            raise Misplaced("rules compare `amount`, so give it `type: number`", "parameters", "amount")
        try:
            self._model.model_json_schema()
        except Exception:  # noqa: BLE001 (pydantic's SchemaError is not public)
            raise Misplaced("a pattern may have no look-around and no back-reference", "parameters") from None
        return self

    @cached_property
    def _model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            f"p_{name}": (each.annotation(), Field(None, alias=name) if each.optional else Field(alias=name))
            for name, each in self.parameters.items()
        }
        return create_model("Parameters", __config__=ConfigDict(extra="forbid", strict=True), **fields)

    def check(self, given: Parameters) -> Parameters:
        parameters = self._model.model_validate(given).model_dump(by_alias=True, exclude_unset=True)
        for name in _BLANK.findall(self.url):
            if not str(parameters[name]).strip("."):
                raise BadInput(f"{name}: it goes in a URL, so it may not be empty or only dots")
        return parameters

    def _url_for(self, parameters: Parameters) -> str:
        texts = as_text(parameters) | {
            name: str(each).lower() for name, each in parameters.items() if isinstance(each, bool)
        }
        return _BLANK.sub(lambda blank: quote(texts[blank[1]], safe=""), self.url)

    def describe(self, parameters: Parameters) -> Description:
        texts = as_text(parameters)
        risky = {name for name, each in self.parameters.items() if each.risky}.union(_JUDGED)
        return Description(
            _BLANK.sub(lambda blank: texts.get(blank[1], "?"), self.summary),
            f"{self.method} {self._url_for(dict.fromkeys(self.parameters, '?') | parameters)}",
            {name: text for name, text in texts.items() if name in risky},
            texts,
            "not stated" if self.usd is None else f"${self.usd:f}",
            self.reversible,
        )

    def fields(self, parameters: Parameters) -> Parameters:
        return parameters

    async def carry_out(self, parameters: Parameters, idempotency_key: str) -> Outcome:
        """Sent once, on a connection of its own. aiohttp would send a PUT or a DELETE again by itself."""
        in_url, headers = _BLANK.findall(self.url), {"Idempotency-Key": idempotency_key}
        rest = {
            self.parameters[name].send_as or name: value for name, value in parameters.items() if name not in in_url
        }
        url, has_body = httpx2.URL(self._url_for(parameters)), self.method not in {"GET", "DELETE"}
        try:
            if self.credential:
                secret = self.credential.reveal()
                headers[self.credential_header or "Authorization"] = (
                    secret if self.credential_header else f"Bearer {secret}"
                )
            trust = ssl.create_default_context(cafile=self.ca_file) if url.scheme == "https" else False
            async with (
                httpx2.AsyncClient(verify=trust, timeout=self.timeout) as client,
                client.stream(
                    self.method,
                    url if has_body or not rest else url.copy_merge_params(rest),
                    headers=headers,
                    json=rest if has_body else None,
                ) as reply,
            ):
                status = reply.status_code
        except Unavailable as error:
            return "failed", f"it was not sent: {error}"
        except httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError:
            return "failed", "it was not sent: the service cannot be reached"
        except httpx2.HTTPError, OSError:
            return "unknown", "it was sent, and no answer came"
        # A conflict can mean that a request with this key is under way.
        is_refused = 400 <= status < 500 and status not in (408, 409)
        return (
            "done" if 200 <= status < 300 else "failed" if is_refused else "unknown",
            f"the service answered {status}",
        )
