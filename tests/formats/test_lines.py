import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.formats.helpers import read, rows_of, source_of, write
from tfio import DataLossError
from tfio.data.formats import text
from tfio.data.formats.lines import Lines


def lines(data, **options):
    return [row["text"] for row in rows_of(Lines(**options), source_of(data))]


def test_lines_are_exact_with_a_bom_crlf_unicode_separators_and_no_last_newline(store):
    first = "x" * ((1 << 20) - 4) + "€"  # The character lies across the edge of a cache block.
    expected = [first, "a\u2028b", "c\x85d\x0b\x0c", " padded\t", "last"]
    store.put("b/a.txt", ("\ufeff" + "\r\n".join(expected)).encode())
    assert [row["text"] for row in read("s3://b/a.txt")] == expected


@settings(max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text("a€ \t\r\n\u2028", max_size=30), st.booleans(), st.integers(1, 9))
def test_lines_are_those_that_python_reads(task_bytes, content, bom, size_bytes):
    task_bytes(size_bytes)
    expected = [line.removesuffix("\n") for line in io.StringIO(content, newline=None)]
    data = content.encode("utf-8-sig" if bom else "utf-8")
    assert lines(data, keep_blank=True) == expected
    assert lines(data) == [line for line in expected if line.strip(" \t")]


def test_another_encoding_is_named_with_its_line(task_bytes):
    task_bytes(4)
    with pytest.raises(DataLossError, match=r"record 2 at offset 8 \(line 4\): the byte 0xe9 is not UTF-8"):
        lines("a\r\n\r\nb\r\ncafé\r\n".encode("latin-1"))
    with pytest.raises(DataLossError, match="0xff is not UTF-8; save the file as UTF-8"):
        lines("a\n".encode("utf-16"))


def test_skipping_loses_only_the_bad_line(tmp_path):
    first, skipped, last = read(write(tmp_path / "a.txt", b"a\n\xff\nb"), skip_errors=True)
    assert (first, skipped.count, last) == ({"text": "a"}, 1, {"text": "b"})


def test_an_endless_line_is_refused_without_reading_it_all(monkeypatch, task_bytes):
    task_bytes(64)
    monkeypatch.setattr(text, "MAX_RECORD_BYTES", 1000)
    source = source_of(b"a\n" + b"x" * 100_000)
    readinto, offsets = source.readinto, []
    source.readinto = lambda offset, buffer: offsets.append(offset) or readinto(offset, buffer)
    with pytest.raises(DataLossError, match=r"offset 2 \(line 2\) is over the limit of 1000 bytes"):
        rows_of(Lines(), source)
    assert max(offsets) < 2000
