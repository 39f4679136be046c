"""Quantities as people write them, and back again without loss."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction

# The kernel's counters are 64 bits wide; this leaves room to add to them.
LARGEST = 2**60
# A bare number below this is more likely to mean MiB than bytes.
_SMALLEST_BARE_SIZE = 100_000

_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,2})?"
_TERM = re.compile(rf"({_NUMBER})\s*([a-zA-Z%]*)\s*", re.ASCII)

_DECIMAL = {prefix: 1000**power for power, prefix in enumerate("kmgtp", 1)}
_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgtp", 1)}
_PREFIXES = {"": 1, **_DECIMAL, **_BINARY}
_BYTES = {prefix + word: size for prefix, size in _PREFIXES.items() for word in ("", "b", "byte", "bytes")}
_BYTES |= {
    f"{word}byte{plural}": _DECIMAL[word[0]] for word in ("kilo", "mega", "giga", "tera") for plural in ("", "s")
}
_BITS = {prefix + word: Fraction(size, 8) for prefix, size in _PREFIXES.items() for word in ("bit", "bits")}
_SECONDS = {
    word: seconds
    for words, seconds in {
        "ms msec millisecond milliseconds": Fraction(1, 1000),
        "s sec secs second seconds": Fraction(1),
        "m min mins minute minutes": Fraction(60),
        "h hr hrs hour hours": Fraction(3600),
        "d day days": Fraction(86400),
        "w week weeks": Fraction(604800),
    }.items()
    for word in words.split()
}
_CORES = dict.fromkeys(("", "core", "cores", "cpu", "cpus", "vcpu", "vcpus"), Fraction(1))
_CORES |= dict.fromkeys(("m", "millicores"), Fraction(1, 1000))


def _terms(text: str, example: str) -> list[tuple[Fraction, str]]:
    """Split '1h 30m' into its numbers and their units."""
    plain = " ".join(text.split()).removeprefix("+")
    if plain.startswith("-"):
        raise ValueError(f"{text!r} is negative; write a positive value such as {example}")
    if plain.lower().strip(".") in {"inf", "infinity", "nan", "max", "unlimited", "none", "never"}:
        raise ValueError(f"{text!r} is not a finite value; to set no limit, leave the key out")
    if re.search(r"\d,\d", plain):
        raise ValueError(f"the comma in {text!r} is ambiguous; use a point for decimals and no separators")
    found = _TERM.findall(plain) if len(plain) < 64 else []
    if not found or _TERM.sub("", plain):
        raise ValueError(f"cannot read {text[:64]!r}; write a value such as {example}")
    return [(Fraction(number), unit) for number, unit in found]


def _single(text: str, example: str) -> tuple[Fraction, str]:
    first, *rest = _terms(text, example)
    if rest:
        raise ValueError(f"cannot read {text!r}; write one number and its unit, such as {example}")
    return first


def _scale(number: Fraction, unit: str, units: Mapping[str, Fraction | int], example: str) -> Fraction:
    if unit.lower() not in units:
        raise ValueError(f"unknown unit {unit!r}; write a value such as {example}")
    value = number * units[unit.lower()]
    if value > LARGEST:
        raise ValueError("the value is too large; to set no limit, leave the key out")
    return value


def parse_size(text: str) -> int:
    number, unit = _single(text, "512MiB or 2Gi")
    shown = f"{float(number):g}"
    if unit == "m":
        raise ValueError(f"{text!r} is ambiguous (m is milli in Kubernetes, MiB in Docker); write {shown}Mi")
    if not unit and 0 < number < _SMALLEST_BARE_SIZE:
        raise ValueError(f"{text!r} has no unit; write {shown}B, {shown}MiB or {shown}GiB")
    return int(_scale(number, unit, _BYTES, "512MiB or 2Gi"))


def parse_rate(text: str) -> int:
    """Bytes per second."""
    example = "100MiB/s or 50Mbit/s"
    amount, per_second = re.subn(r"\s*(/\s*(s|sec|second)|ps)$", "", text.strip(), flags=re.IGNORECASE)
    number, unit = _single(amount, example)
    if unit.endswith("b") and text.strip().endswith("ps"):
        unit += "it"
    if unit.lower() in _BITS:
        return int(_scale(number, unit, _BITS, example))
    if not per_second or not ("B" in unit or "i" in unit.lower() or "byte" in unit.lower()):
        shown = f"{float(number):g}"
        raise ValueError(f"{text!r} is ambiguous; write bytes or bits per second: {shown}MB/s or {shown}Mbit/s")
    return int(_scale(number, unit, _BYTES, example))


def parse_duration(text: str) -> float:
    """Seconds, to the millisecond."""
    example = "90s, 30m or 1h30m"
    total = Fraction(0)
    for number, unit in _terms(text, example):
        if not unit:
            raise ValueError(f"{text!r} needs a unit on each number; write {example}")
        total += _scale(number, unit, _SECONDS, example)
    if total > 3650 * 86400:
        raise ValueError(f"{text!r} is over ten years; to set no limit, leave the key out")
    return round(total * 1000) / 1000


def parse_cores(text: str) -> float:
    number, unit = _single(text, "2 or 500m")
    cores = _scale(number, unit, _CORES, "2 or 500m")
    # cpu.max takes no quota under 1 ms in each 100 ms.
    if not Fraction(1, 100) <= cores <= 4096:
        raise ValueError(f"{text!r} is out of range; write between 10m and 4096 cores")
    return round(cores * 1000) / 1000


def parse_count(text: str) -> int:
    if re.fullmatch(r"\d{1,3}(,\d{3})+|\d{1,3}(\s\d{3})+", text.strip()):
        text = re.sub(r"[,\s]", "", text)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text.strip()):
        raise ValueError(f"{text!r} is ambiguous; write a whole number with no separators")
    number, unit = _single(text, "500 or 10k")
    count = _scale(number, unit, {"": 1, "k": 1000}, "500 or 10k")
    if count.denominator != 1:
        raise ValueError(f"{text!r} is not a whole number; write a value such as 500")
    return int(count)


def parse_dollars(text: str) -> Decimal:
    plain = re.sub(r"^(US)?\$\s*|^USD\s*|\s*(USD|dollars?|\$)$", "", text.strip(), flags=re.IGNORECASE)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", plain):
        plain = plain.replace(",", "")
    if re.search(r"[€£¥]", plain):
        raise ValueError(f"{text!r} is not in US dollars; convert it, and write a value such as $5")
    amount = _scale(*_single(plain, "$5 or 0.25"), {"": 1, "k": 1000}, "$5 or 0.25")
    if (amount * 10**12).denominator != 1 or amount > 10**12:
        raise ValueError(f"{text!r} is out of range; write up to 12 digits on each side of the point")
    return Decimal(amount.numerator) / amount.denominator


def parse_percent(text: str) -> float:
    """A fraction of one."""
    number, unit = _single(text, "80%")
    if unit != "%" or not Fraction(1, 100) <= number <= 100:
        raise ValueError(f"{text!r} is not a percentage above 0% and up to 100%; write a value such as 80%")
    return round(number * 100) / 10000


def format_size(size: float) -> str:
    units = {f"{prefix.title()}B": scale for prefix, scale in _BINARY.items()}
    units |= {f"{prefix.upper()}B": scale for prefix, scale in _DECIMAL.items()}
    scale, unit = max(((n, unit) for unit, n in units.items() if size and size % n == 0), default=(1, "B"))
    return f"{int(size) // scale}{unit}"


def format_rate(rate: float) -> str:
    if rate % 1_000_000 and rate % 125_000 == 0 and rate % 1024:
        return f"{int(rate) // 125_000}Mbit/s"
    return f"{format_size(rate)}/s"


def format_duration(seconds: float) -> str:
    left = round(seconds * 1000)
    text = ""
    for unit, milliseconds in (("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)):
        amount, left = divmod(left, milliseconds)
        text += f"{amount}{unit}" if amount else ""
    return text or "0s"


def format_cores(cores: float) -> int | str:
    return int(cores) if cores == int(cores) else f"{round(cores * 1000)}m"


def format_percent(fraction: float) -> str:
    return f"{round(fraction * 10000) / 100:g}%"


def spell(rule: str, value: float) -> str:
    """A round amount that the policy would take for a budget."""
    if rule.endswith("_usd"):
        return f"{value:.2f}"
    return f"{value:.0f}" if rule.endswith(("connections", "_calls")) else describe(rule, round(value))


def describe_breach(rule: str, limit: float | None, used: float | None, cause: str | None) -> str:
    if cause is None and limit is not None and used is not None:
        return f"{rule}: used {describe(rule, used)} of {describe(rule, limit)}"
    return f"{rule}: {cause}" if cause else "a person's command"


def describe(rule: str, amount: float | Decimal) -> str:
    """A rounded amount for people to read, in the unit of a limit or budget such as `budgets.cpu_time`."""
    key, value = rule.rpartition(".")[2], float(amount)
    if key.endswith("_usd"):
        return "$" + re.sub(r"0{1,4}$", "", f"{value:.6f}")
    if key.endswith("_time"):
        return format_duration(value if value < 60 else round(value))
    if key == "sustained_cpu":
        return f"{value:.0%}"
    if key in {"cpu", "pids", "connections"} or key.endswith("_calls") or rule.startswith("signals."):
        return f"{value:.10g}"
    power = min(max(int(value).bit_length() - 1, 0) // 10, 4)
    size = f"{value / 1024**power:.4g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
    return f"{size}/s" if key in {"disk_io", "bandwidth"} else size
