"""What every section of the policy has in common, and the field types that carry units."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    WithJsonSchema,
)

from quotad.policy import units
from quotad.policy.addresses import Address, address_text


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    def as_written(self) -> dict[str, Any]:
        """The section with its units spelled out. Validating the result gives an equal section."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True, context="written")

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Without what was worked out for the original."""
        copy = super().model_copy(update=update, deep=deep)
        for cached in vars(copy).keys() - type(self).model_fields.keys():
            del vars(copy)[cached]
        return copy

    def as_numbers(self) -> dict[str, Any]:
        """The section in seconds and bytes."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def scalar(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        raise ValueError("expected a single value here, not a list or a mapping")
    return str(value)


def _reads(parse: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(scalar(value)))


def _writes(spell: Callable[[float], int | str]) -> PlainSerializer:
    def serialize(value: float, info: SerializationInfo) -> float | int | str:
        return spell(value) if info.context == "written" else value

    return PlainSerializer(serialize, return_type=Any)


def _write_dollars(value: Decimal, info: SerializationInfo) -> Any:
    return f"${value:f}" if info.context == "written" else float(value)


def _looks_like(*examples: str | int) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "number"], "examples": list(examples)})


def _not_zero(value: float) -> float:
    if not value:
        raise ValueError("zero would allow nothing at all; to set no limit, leave the key out")
    return value


def _check_identifier(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:@/-]{0,252}", text):
        raise ValueError(
            f"{text[:64]!r} is not a valid name; use up to 253 ASCII letters, digits and _ . : @ / -, "
            "starting with a letter or digit"
        )
    return text


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def by_kind(kinds: Mapping[str, type[Section]]) -> PlainValidator:
    """Read a section as whichever model its `kind` names."""

    def read(value: object) -> Section:
        keys = dict(value) if isinstance(value, dict) else {}
        if (model := kinds.get(str(keys.pop("kind", "")).strip().lower())) is None:
            raise ValueError(f"give it a `kind`, one of {', '.join(kinds)}")
        return model.model_validate(keys)

    return PlainValidator(read)


def _read_address(given: Any) -> Address:
    return given if isinstance(given, Address) else ip_address(given)


# pydantic's own type takes ten times as long, which tells with a thousand sandboxes.
IpAddress = Annotated[Address, PlainValidator(_read_address), PlainSerializer(address_text, return_type=str)]
NotZero = AfterValidator(_not_zero)
AnyCase = BeforeValidator(lambda value: scalar(value).strip().lower())
OneOrMany = BeforeValidator(_as_list)

Size = Annotated[int, _reads(units.parse_size), _writes(units.format_size), _looks_like("2Gi", "500 MB")]
Rate = Annotated[
    int, _reads(units.parse_rate), NotZero, _writes(units.format_rate), _looks_like("100MiB/s", "50Mbit/s")
]
Duration = Annotated[
    float, _reads(units.parse_duration), NotZero, _writes(units.format_duration), _looks_like("30m", "1h30m")
]
Cores = Annotated[float, _reads(units.parse_cores), _writes(units.format_cores), _looks_like(2, "500m")]
Count = Annotated[int, _reads(units.parse_count), _looks_like(500, "10k")]
Dollars = Annotated[Decimal, _reads(units.parse_dollars), PlainSerializer(_write_dollars), _looks_like(5, "$0.50")]
Identifier = Annotated[str, AfterValidator(_check_identifier)]
Action = Annotated[Literal["pause", "isolate", "terminate"], AnyCase]
Percent = Annotated[float, _reads(units.parse_percent), _writes(units.format_percent), _looks_like("80%")]
