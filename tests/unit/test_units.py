from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quotad.policy import units

PARSERS = [each for name, each in vars(units).items() if name.startswith("parse_")]


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (units.parse_size, ["2Gi", "2 GiB", "2gib", "2048Mi", "2.0 Gi", "2147483648", "2\u00a0GiB"], 2 << 30),
        (units.parse_size, ["500MB", "500M", "500 mb", "0.5G", "500 megabytes"], 500_000_000),
        (units.parse_rate, ["50Mbit/s", "50 Mbps", "50mbit", "6.25MB/s", "6250 kB / sec"], 6_250_000),
        (units.parse_duration, ["1h30m", "90 min", "1.5h", "5400s", "1 hour 30 minutes", "1H 30M"], 5400),
        (units.parse_cores, ["500m", "0.5", ".5 cores", "0.5 vCPU"], 0.5),
        (units.parse_count, ["10000", "10k", "10,000", "10_000", "10 000", "1e4"], 10_000),
        (units.parse_percent, ["80%", "80 %", "80.0%"], 0.8),
    ],
)
def test_spellings_agree(parse, spellings, value):
    assert [parse(each) for each in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (units.parse_size, "512m", "write 512Mi"),
        (units.parse_size, "512", "has no unit"),
        (units.parse_size, "1,5Gi", "comma"),
        (units.parse_size, "-1Gi", "negative"),
        (units.parse_size, "9e99Gi", "too large"),
        (units.parse_rate, "100M", "100MB/s or 100Mbit/s"),
        (units.parse_rate, "100mb/s", "ambiguous"),
        (units.parse_duration, "30", "needs a unit"),
        (units.parse_duration, "1h30", "needs a unit"),
        (units.parse_duration, "1:30", "cannot read"),
        (units.parse_duration, ".inf", "leave the key out"),
        (units.parse_cores, "nan", "not a finite"),
        (units.parse_cores, "0", "out of range"),
        (units.parse_count, "1.000", "ambiguous"),
        (units.parse_count, "2.5", "whole number"),
        (units.parse_percent, "0.8", "80%"),
    ],
)
def test_a_doubtful_value_is_refused_with_the_fix(parse, text, advice):
    with pytest.raises(ValueError, match=advice):
        parse(text)


@given(st.integers(1, 2**50), st.integers(1, 10**11), st.integers(10, 4_096_000))
def test_what_is_written_reads_back_the_same(size, milliseconds, millicores):
    assert units.parse_size(units.format_size(size)) == size
    assert units.parse_rate(units.format_rate(size)) == size
    assert units.parse_duration(units.format_duration(milliseconds / 1000)) == milliseconds / 1000
    assert units.parse_cores(str(units.format_cores(millicores / 1000))) == millicores / 1000


@given(st.text("0123456789.,_eE+- %$/mMkKiBbhsp\u0663\u00b2\0", max_size=12))
def test_any_text_is_a_finite_amount_or_a_value_error(text):
    for parse in PARSERS:
        with suppress(ValueError):
            assert 0 <= parse(text) <= units.LARGEST
