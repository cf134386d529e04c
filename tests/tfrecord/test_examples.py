import pickle
import struct

import pytest

import tfio
from tests.tfrecord import fuzz
from tests.tfrecord.files import (
    LABEL,
    entry,
    example,
    feature_lists,
    field,
    floats,
    framed,
    ints,
    pieces,
    rows,
    source_of,
    strings,
)
from tfio import FixedLen, VarLen
from tfio.data.formats.tfrecord import TFRecord, infer_features, parser

SPELLINGS = {
    "unpacked": (example(x=field(3, b"\x08\x01\x08\x02")), [1, 2]),
    "unpacked floats": (example(x=field(2, b"\x0d" + struct.pack("<f", 1.5))), [1.5]),
    "mixed chunks": (example(x=field(3, field(1, b"\x01"), b"\x08\x02", field(1, b"\x03"))), [1, 2, 3]),
    "repeated list": (example(x=ints(1) + ints(2)), [1, 2]),
    "changed kind": (example(x=ints(1) + floats(2) + ints(3)), [3]),
    "repeated value": (field(1, entry("x", ints(1), ints(2))), [1, 2]),
    "duplicate key": (field(1, entry("x", strings(b"old")), entry("x", ints(2))), [2]),
    "joined examples": (example(x=ints(1, 1)) + example(x=ints(2)), [2]),
    "value before key": (field(1, field(1, field(2, ints(4)), field(1, b"x"))), [4]),
    "unknown fields": (b"\x48\x01" + example(x=b"\x4d1234" + ints(5)) + field(1337, b"?"), [5]),
    "extremes": (
        example(x=ints(*[-1, 2**63 - 1, -(2**63), 2**56] * 9)),
        [-1, 2**63 - 1, -(2**63), 2**56] * 9,
    ),
    "typed empty list": (example(x=field(3)), []),
    "strings": (example(x=strings(*(b"\0" * size for size in range(20)))), [b"\0" * n for n in range(20)]),
}


@pytest.mark.parametrize(("record", "values"), SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_reads_as_in_protobuf(record, values):
    dtype = type(values[0]) if values else int
    for features in None, {"x": VarLen(dtype)}, {"x": FixedLen([len(values)], dtype)}:
        assert rows(framed(record), TFRecord(features)) == [{"x": values}]


@pytest.mark.parametrize("record", [b"", example(y=ints(1)), example(x=b""), field(1, entry("x"))])
def test_an_absent_or_kindless_feature_is_missing(record):
    for feature, value in [
        (FixedLen([], "int64", -1), -1),
        (FixedLen([2, 2], "float32", [[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (FixedLen([2], "bytes", "a default of some length"), [b"a default of some length"] * 2),
        (VarLen("bytes"), []),
    ]:
        assert rows(framed(record), TFRecord({"x": feature})) == [{"x": value}]
    assert "x" not in rows(framed(record))[0]


@pytest.mark.parametrize(
    ("feature", "found", "problem"),
    [
        (FixedLen([], "int64"), floats(1), "holds float32, but int64 was expected"),
        (VarLen("bytes"), ints(1), "holds int64, but bytes was expected"),
        (FixedLen([], "int64"), ints(1, 2), 'has 2 values, but FixedLen([], "int64") takes 1'),
        (FixedLen([2, 3], "int64"), ints(1), 'has 1 value, but FixedLen([2, 3], "int64") takes 6'),
        (FixedLen([], "int64", 0), field(3), 'has 0 values, but FixedLen([], "int64", default=0) takes 1'),
        (FixedLen([], "bytes"), b"", 'is missing, and FixedLen([], "bytes") has no default'),
        (VarLen("int64"), field(3, field(1, b"\x80")), "is not a well-formed Feature message"),
        (VarLen("int64"), field(3, field(1, b"\x80" * 30 + b"\1")), "is not a well-formed Feature message"),
        (VarLen("float32"), field(2, field(1, b"12345")), "is not a well-formed Feature message"),
    ],
)
def test_a_wrong_feature_is_named_with_its_record_and_both_values(feature, found, problem):
    with pytest.raises(tfio.DataLossError) as caught:
        rows(framed(b"", example(x=found)), TFRecord({"x": feature}), start=1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == f"{LABEL}: record 1 at offset 16: feature 'x' {problem}"


@pytest.mark.parametrize("payload", [b"plain text", b"\x09" + bytes(8), example(x=ints(1))[:-1]])
def test_other_payloads_are_refused_with_the_remedy(payload):
    with pytest.raises(tfio.DataLossError, match=r"record 0 .* not an Example; .*raw=True"):
        rows(framed(payload))


def test_a_skipped_record_leaves_nothing_in_its_neighbours():
    good = [example(a=ints(*range(n * 50)), b=ints(n)) for n in range(3)]
    bad = example(a=ints(*range(999)), b=ints(1, 2))
    format = TFRecord({"a": VarLen("int64"), "b": FixedLen([], "int64")})
    one, two, three = ({"a": list(range(n * 50)), "b": n} for n in range(3))
    found = rows(framed(bad, good[0], b"?", bad, *good[1:], bad), format, skip_errors=True)
    assert found == [None, one, None, None, two, three, None]


def test_undeclared_features_follow_each_record():
    records = [example(a=ints(1)), b"", example(a=floats(2), b=strings()), example(a=ints(3))]
    assert rows(framed(*records)) == [{"a": [1]}, {}, {"a": [2.0], "b": []}, {"a": [3]}]


def test_feature_lists_are_read_step_by_step():
    data = framed(
        example(id=ints(1)) + feature_lists(xy=[floats(1, 2), b""], words=[strings(b"a", b"b"), strings()]),
        example(id=ints(2)),
    )
    lists = {"xy": FixedLen([2], "float32", 0), "words": VarLen("bytes")}
    assert rows(data, TFRecord({"id": FixedLen([], "int64")}, sequence_features=lists)) == [
        {"id": 1, "xy": [[1, 2], [0, 0]], "words": [[b"a", b"b"], []]},
        {"id": 2, "xy": [], "words": []},
    ]
    assert rows(data) == [{"id": [1], "xy": [[1, 2], []], "words": [[b"a", b"b"], []]}, {"id": [2]}]
    with pytest.raises(tfio.DataLossError, match="'xy' has a step that has 2 values, but"):
        rows(data, TFRecord(sequence_features={"xy": FixedLen([], "float32")}))


def test_one_name_for_a_feature_and_a_list_needs_a_choice():
    data = framed(example(x=ints(1)) + feature_lists(x=[ints(2)]))
    with pytest.raises(tfio.DataLossError, match="'x' names both"):
        rows(data)
    assert rows(data, TFRecord({"x": VarLen("int64")})) == [{"x": [1]}]


def test_many_distinct_names_cost_memory_in_proportion_to_the_file():
    data = framed(*(example(**{f"name {number}": ints(number)}) for number in range(3000)))
    batches = pieces(data)
    assert sum(batch.num_rows for batch in batches) == 3000
    assert sum(batch.nbytes for batch in batches) < 70 * len(data)


def test_a_record_with_too_many_names_is_refused_unless_some_are_chosen():
    count = parser.MAX_UNDECLARED_FEATURES + 1
    data = framed(example(a=ints(1)), example(**dict.fromkeys(map(str, range(count)), ints(1))))
    with pytest.raises(tfio.DataLossError, match=r"record 1 .* over 65536 features"):
        rows(data)
    assert rows(data, TFRecord({"7": VarLen("int64")})) == [{"7": []}, {"7": [1]}]


def test_large_defaults_make_tasks_smaller():
    format = TFRecord({"x": FixedLen([1 << 18], "int64", 0)})
    first = next(format.read(source_of(framed(*[b""] * 10_000))))()
    assert first[0].nbytes < 40 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": ["x"]}, "is a dict"),
        ({"features": {"x": "int64"}}, "has 'x': 'int64'"),
        ({"features": {}}, "is empty"),
        ({"features": {"x": VarLen(int)}, "raw": True}, "takes no features"),
        ({"features": {"x": VarLen(int)}, "sequence_features": {"x": VarLen(int)}}, "in both"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TFRecord(**arguments)


def test_the_format_pickles():
    format = pickle.loads(pickle.dumps(TFRecord({"x": FixedLen([], "int64", 3)})))
    assert rows(framed(b""), format) == [{"x": 3}]


def test_the_suggested_features_are_code_that_reads_the_file():
    odd = 'it\'s "😀"\n\x1b'
    first = example(id=ints(1), xy=floats(1, 2), tags=strings(b"a"), **{odd: ints(1)})
    data = framed(first, example(id=ints(2), xy=floats(3, 4), tags=strings(b"a", b"b")))
    text = infer_features([source_of(data)])
    assert "\x1b" not in text
    assert eval(f"dict({text})", {"tfio": tfio})["features"] == {
        "id": FixedLen([], "int64"),
        "xy": FixedLen([2], "float32"),
        "tags": VarLen("bytes"),
        odd: VarLen("int64"),
    }
    data = framed(first + feature_lists(steps=[ints(1), ints(2)]))
    format = eval(f"dict({infer_features([source_of(data)])})", {"tfio": tfio})["format"]
    assert rows(data, format)[0]["steps"] == [1, 2]


def test_generated_and_mutated_records_agree_with_protobuf():
    valid, mutated = fuzz.run(100, 0)
    assert valid > 2000 and mutated > 400


@pytest.mark.parametrize("record", [example(x=b"\x0a\x05a"), feature_lists(x=[b"\x0a\x05a"])])
def test_a_malformed_feature_is_an_error_though_no_other_record_has_its_name(record):
    with pytest.raises(tfio.DataLossError, match="feature 'x' is not a well-formed Feature"):
        rows(framed(record))
    assert rows(framed(record, example(x=ints(1))), skip_errors=True) == [None, {"x": [1]}]
