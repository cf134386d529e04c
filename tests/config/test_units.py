import math
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfio.config.units import parse_duration, parse_size, spell_duration, spell_size


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("500GB", 500 * 10**9),
        ("1.5 GiB", 3 << 29),
        ("16 mib", 16 << 20),
        (" 16\N{NO-BREAK SPACE}MiB\r", 16 << 20),
        ("500Gi", 500 << 30),
        ("4k", 4096),
        (".5TB", 5 * 10**11),
        ("1_000 bytes", 1000),
        ("0", 0),
        (4096, 4096),
        (1e9, 10**9),
        (np.int64(7), 7),
    ],
)
def test_sizes_as_typed(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize(
    "typed",
    ["", "big", "-1", -1, "1,5 GiB", "1,000MB", "1.5", "5 GiBs", "9e99PB", "9" * 5000, True, math.nan, [1]],
)
def test_bad_sizes_say_what_is_expected(typed):
    with pytest.raises(ValueError, match="expected"):
        parse_size(typed)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("90m", 5400),
        ("7d", 604800),
        ("1h 30min", 5400),
        ("1.5 Hours", 5400),
        ("250ms", 0.25),
        ("Never", math.inf),
        (math.inf, math.inf),
        ("60", 60),
        (0, 0),
        (timedelta(days=1), 86400),
    ],
)
def test_durations_as_typed(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize(
    "typed", ["", "soon", "-1h", -1, -0.5, "1 month", "1h30", "1:30", "1,5h", False, math.nan]
)
def test_bad_durations_say_what_is_expected(typed):
    with pytest.raises(ValueError, match="expected a duration"):
        parse_duration(typed)


def test_a_capital_m_is_not_guessed():
    with pytest.raises(ValueError, match="minutes or months"):
        parse_duration("6M")


@settings(derandomize=True, database=None)
@given(st.integers(0, 1 << 22), st.sampled_from([1, 1000, 1024, 10**9, 1 << 40]))
def test_spellings_parse_back(number, scale):
    assert parse_size(spell_size(number * scale)) == number * scale
    assert parse_duration(spell_duration(number / 4)) == number / 4
