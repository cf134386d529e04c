import json

import pyarrow as pa
import pytest

from tests.formats.helpers import fitted, read, write
from tfio import DataLossError, FixedLen, VarLen
from tfio.data.formats.base import Skipped
from tfio.data.formats.jsonl import JsonLines

ROWS = [
    {"id": 1, "text": 'a\u2028"[{', "tags": [], "meta": {"day": "2024-01-02"}, "x": 1.0},
    {"id": 2, "text": "é\x85", "tags": [1, 2], "meta": None, "x": 0.5},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def shards(tmp_path):
    return lambda *texts: [write(tmp_path / f"{n}.jsonl", text) for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        "\n \t\n" + CLEAN.replace("\n", "  \n\n  "),
        CLEAN.replace("\n", "\r"),
    ],
)
def test_files_as_people_save_them_read_as_a_clean_one(shards, saved):
    assert read(*shards(saved)) == ROWS


def test_all_shards_have_the_first_ones_types(shards):
    paths = shards("", '{"x": 0.5, "day": "2024-01-02", "none": null}', '{"day": "soon", "x": 1}')
    assert fitted(*paths).schema.types == [pa.float64(), pa.string(), pa.string()]
    *_, last = read(*paths)
    assert last == {"x": 1.0, "day": "soon", "none": None} and isinstance(last["x"], float)


def test_a_value_of_another_type_names_both_shards_and_the_remedy(shards):
    paths = shards('{"x": 1}', '{"x": 2}\n\n{"x": 2.5}')
    with pytest.raises(
        DataLossError, match=r"1\.jsonl: record 1 at offset 10 \(line 3\): .*'x'.*2\.5.*0\.jsonl.*types="
    ):
        read(*paths)
    assert read(*paths, format=JsonLines(types={"x": "float64"})) == [{"x": 1.0}, {"x": 2.0}, {"x": 2.5}]
    assert read(*paths, features={"x": FixedLen([], "float32")})[-1] == {"x": 2.5}


def test_a_new_field_is_never_dropped_unasked(shards):
    paths = shards('{"a": 1, "o": {"p": 1}}', '{"a": 2, "b": 3}')
    with pytest.raises(DataLossError, match="the field 'b' is new"):
        read(*paths)
    assert read(*paths, columns=["a"]) == [{"a": 1}, {"a": 2}]
    assert read(*paths, columns=["o"]) == [{"o": {"p": 1}}, {"o": None}]
    assert [row["b"] for row in read(*paths, format=JsonLines(types={"b": "int32"}))] == [None, 3]
    with pytest.raises(DataLossError, match="an object in 'o' has a new field"):
        read(*shards('{"o": {"p": 1}}', '{"o": {"q": 1}}'), columns=["o"])


def test_columns_that_are_not_chosen_may_hold_anything(shards):
    assert read(*shards('{"a": 1, "b": [1, "x"]}\n{"a": 2, "b": [{}, 1]}'), columns=["a"]) == [
        {"a": 1},
        {"a": 2},
    ]


def test_nan_as_python_writes_it_is_a_missing_number(shards):
    text = json.dumps({"x": float("nan"), "s": '\\" NaN'}) + '\n{"x": 0.5}'
    assert read(*shards(text)) == [{"x": None, "s": '\\" NaN'}, {"x": 0.5, "s": None}]


def test_lines_of_over_a_megabyte_are_read_by_the_same_rules(shards):
    short, long = {"t": "a", "o": {"n": [1]}}, {"t": "é\n" * 150_000, "o": {"n": [2, None]}}
    for rows in ([long, short], [short, long, short]):
        assert read(*shards("\n".join(map(json.dumps, rows)))) == rows
    for change in ({"o": {"n": [1.5]}}, {"o": {"m": 1}}, {"new": 1}):
        with pytest.raises(DataLossError, match=r"1\.jsonl: record 0 .*(column 'o'|'new' is new)"):
            read(*shards(json.dumps(short), json.dumps(long | change)))


def test_large_whole_numbers_stay_exact(shards):
    assert read(*shards(f'{{"h": 1}}\n{{"h": {2**64 - 1}}}')) == [{"h": 1}, {"h": 2**64 - 1}]


def test_features_give_shapes_and_defaults(shards):
    features = {
        "ids": FixedLen([2], "int64", default=0),
        "tags": VarLen("bytes"),
        "w": FixedLen([], "float32", 1),
    }
    assert read(*shards('{"ids": [1, 2], "tags": ["a"]}\n{"other": 1}'), features=features) == [
        {"ids": [1, 2], "tags": [b"a"], "w": 1.0},
        {"ids": [0, 0], "tags": [], "w": 1.0},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "not JSON"),
        ('{"a": 1} {"a": 2}', "not JSON .Extra data"),
        ("null", "the line is null"),
        ('{"a": -Infinity}', "JSON has no -Infinity"),
        ('{"s": "\\ud83d"}', "column 's' has half of a surrogate pair"),
        ("[1]", "the line is an array"),
        ('{"a": "1"}', "changed from number to string"),
        ('{"a": 1, "a": 2}', "twice"),
        ('{"s": "\udce9"}', "0xe9 is not UTF-8"),
        ('{"b": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested more than 64 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_or_skipped_alone(shards, line, message):
    paths = shards(f'{{"a": 0, "s": "x"}}\n{line}\n{{"a": 3}}\n'.encode(errors="surrogateescape"))
    with pytest.raises(DataLossError, match=rf"record 1 at offset 19 \(line 2\): .*{message}"):
        read(*paths)
    first, skipped, last = read(*paths, skip_errors=True)
    assert (first["a"], last["a"]) == (0, 3)
    assert isinstance(skipped, Skipped) and skipped.count == 1


@pytest.mark.parametrize(
    "document", [json.dumps(ROWS), json.dumps(ROWS, indent=2), json.dumps(ROWS[0], indent=2)]
)
def test_a_json_document_is_told_from_json_lines(shards, document):
    with pytest.raises(DataLossError, match="JSON Lines has an object to a line"):
        read(*shards(document))
