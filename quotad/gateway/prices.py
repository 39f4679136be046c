"""What tokens cost: genai-prices' data and the operator's overrides, as flat tables that are quick to apply."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, TieredPrices

from quotad.gateway.refusals import Refusal
from quotad.gateway.upstreams import ModelPrice, Upstream

_PROVIDERS = get_snapshot().providers
_MILLION = Decimal(1_000_000)
# Each is priced as the one before it in its pair, unless it has a price of its own.
_DEFAULTS = (("input", "cache_read"), ("input", "cache_write"), ("cache_write", "cache_write_1h"))
_NOT_TEXT = ("output_audio_mtok", "output_image_mtok", "audio_hours", "input_mchars", "requests_kcount")
_STANDARD = {"auto", "default", "standard", "standard_only"}
_MOST_CACHED = 256
# genai-prices has neither of these.
REGIONAL_RATES = {"us": Decimal("1.1")}
"""By Anthropic's `inference_geo`, what every price is multiplied by."""
_MOST_OUTPUT = {"gpt-4-turbo": 4096, "gpt-4-1106": 4096, "gpt-4o-2024-05-13": 4096, "computer-use-preview": 1024}

Variant = tuple[tuple[str, str], ...]
"""Such as (("service_tier", "priority"),)."""


class Tokens(NamedTuple):
    """Each token is in exactly one class."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0


@dataclass(frozen=True)
class Price:
    tiers: tuple[tuple[int, tuple[Decimal, ...]], ...]
    """From the dearest: above how many input tokens it applies, and dollars a token for each class."""
    context_window: int | None
    max_output_tokens: int
    has_output: bool

    def rates(self, input_tokens: int) -> tuple[Decimal, ...]:
        return next(rates for start, rates in self.tiers if input_tokens > start)

    def of(self, tokens: Tokens) -> Decimal:
        rates = self.rates(sum(tokens) - tokens.output)
        return sum((rate * count for rate, count in zip(rates, tokens, strict=True) if count), Decimal(0))


def variant_of(document: dict[str, object]) -> Variant:
    asked = ((key, document.get(key)) for key in ("service_tier", "speed"))
    return tuple((key, value) for key, value in asked if isinstance(value, str) and value not in _STANDARD)


def _at(price: Decimal | TieredPrices, start: int) -> Decimal:
    if isinstance(price, TieredPrices):
        return next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
    return price


class Prices:
    def __init__(self, name: str, upstream: Upstream) -> None:
        self.has_default_tiers = "api.openai.com" in upstream.base
        self._name = name
        self._upstream = upstream
        self._provider = next((each for each in _PROVIDERS if each.id == (upstream.prices_from or upstream.kind)), None)
        self._cached: dict[tuple[str, Variant, int], Price] = {}

    def of(self, model: str, variant: Variant, now: float) -> Price:
        """Some prices change with the date or the time of day."""
        key = (model, variant, int(now // 60))
        if key not in self._cached:
            if len(self._cached) >= _MOST_CACHED:
                self._cached.clear()
            self._cached[key] = self._build(model, variant, datetime.fromtimestamp(now, UTC))
        return self._cached[key]

    def _listed(self, found: ModelInfo, variant: Variant, now: datetime) -> dict[str, Decimal | TieredPrices]:
        for key, value in variant:
            if not any(each.when.get(key) == value for each in found.price_variants or ()):
                raise Refusal("unpriced", f"{key} {value[:40]!r} has no price for {found.id}; leave it out")
        listed = found.get_prices(now, dict(variant))
        # A search model charges for each search, however few its tokens.
        if "search" in found.id or any(getattr(listed, key, None) for key in _NOT_TEXT):
            return {}
        return {name: price for name in Tokens._fields if (price := getattr(listed, f"{name}_mtok")) is not None}

    def _build(self, model: str, variant: Variant, now: datetime) -> Price:
        found = self._provider and self._provider.find_model(model, all_providers=_PROVIDERS)
        own = self._upstream.models.get(model.lower()) or self._upstream.models.get(found.id if found else "")
        own = own or ModelPrice()
        given = {name: price for name in Tokens._fields if (price := getattr(own, name)) is not None}
        if given and variant:
            raise Refusal("unpriced", f"{variant[0][0]} has no price for {model}; leave it out")
        prices = (self._listed(found, variant, now) if found else {}) | given
        if "input" not in prices:
            raise Refusal(
                "unpriced",
                f"the model {model!r} has no price; the operator can give it one under "
                f"upstreams.{self._name}.models in quotad's node settings",
            )
        for base, name in _DEFAULTS:
            prices.setdefault(name, prices[base])
        starts = {tier.start for each in prices.values() if isinstance(each, TieredPrices) for tier in each.tiers}
        tiers = [
            (start, tuple(_at(prices.get(name, Decimal(0)), start) / _MILLION for name in Tokens._fields))
            for start in sorted({-1, *starts}, reverse=True)
        ]
        window = own.context_window or (found.context_window if found else None)
        # A bound that left the prompt no room would be refused.
        bounds = [most for start, most in _MOST_OUTPUT.items() if model.startswith(start)]
        most = own.max_output_tokens or min(self._upstream.max_output_tokens, (window or 1 << 30) // 4, *bounds)
        return Price(tuple(tiers), window, most, "output" in prices)
