import csv
import io

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.formats.helpers import fitted, read, write
from tfio import DataLossError, FixedLen
from tfio.data.formats.csv import Csv

CLEAN = "id,name,score\n1,Zoë,0.5\n2,b c,12.25\n"
ROWS = [{"id": 1, "name": "Zoë", "score": 0.5}, {"id": 2, "name": "b c", "score": 12.25}]
SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": CLEAN.replace("\n", "\n,,\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "a sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "all quoted": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"',
    "other column order": "score,id,name\n0.5,1,Zoë\n12.25,2,b c\n",
}


@pytest.fixture
def shards(tmp_path):
    return lambda *texts: [write(tmp_path / f"{n}.csv", text) for n, text in enumerate(texts)]


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them_read_as_a_clean_one(shards, how):
    assert read(*shards(SAVED[how])) == ROWS
    assert read(*shards(CLEAN, "", "id,name,score\n", SAVED[how])) == ROWS + ROWS


cells = st.text('a ,;"\r\né', max_size=6)


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(cells, cells), max_size=6), st.integers(1, 20))
def test_what_pythons_csv_module_writes_is_read_back(shards, task_bytes, rows, size_bytes):
    task_bytes(size_bytes)
    out = io.StringIO()
    csv.writer(out).writerows([("a", "n", "b"), *((a, 1, b) for a, b in rows)])
    assert read(*shards(out.getvalue())) == [{"a": a, "n": 1, "b": b} for a, b in rows]


def test_a_quote_within_a_field_is_a_character(shards):
    assert read(*shards('a,b\n5" disk,"x\n""y"""\n3" disk,z\n')) == [
        {"a": '5" disk', "b": 'x\n"y"'},
        {"a": '3" disk', "b": "z"},
    ]


def test_spaces_may_surround_booleans_and_missing_numbers(shards):
    assert read(*shards("a, b, c\n1, true, NA\n2, false, 3\n"))[0] == {"a": 1, "b": True, "c": None}


def test_types_lose_nothing(shards):
    text = f"zip,day,big,huge,flag,gaps,none,word\n01234,2024-01-02,{2**63},{2**70},True,NA,,NA\n"
    assert read(*shards(text + "98765,2024-01-03,1,1,false,3,,x\n"))[0] == {
        "zip": "01234",
        "day": "2024-01-02",
        "big": 2**63,
        "huge": str(2**70),
        "flag": True,
        "gaps": None,
        "none": "",
        "word": "NA",
    }


def test_all_shards_have_the_first_ones_types(shards):
    paths = shards("x,s\n0.5,a\n", "x,s\n1,2\n")
    assert fitted(*paths).schema.types == [pa.float64(), pa.string()]
    assert read(*paths)[1] == {"x": 1.0, "s": "2"}


def test_a_value_of_another_type_names_both_shards_and_the_remedy(shards):
    paths = shards("x\n1\n", "x\n2\n2.5\n")
    with pytest.raises(
        DataLossError, match=r"1\.csv: record 1 .*line 3.*'x' is int64, which '2.5'.*0\.csv.*types="
    ):
        read(*paths)
    assert read(*paths, format=Csv(types={"x": "float32"}))[2] == {"x": 2.5}
    assert read(*paths, features={"x": FixedLen([], "float32")})[2] == {"x": 2.5}


def test_shards_with_other_columns_are_refused_unless_some_are_chosen(shards):
    paths = shards("a,b\n1,2\n", "a,c\n3,4\n")
    with pytest.raises(ValueError, match=r"1\.csv and .*0\.csv differ in the columns 'b', 'c'"):
        read(*paths)
    assert read(*paths, columns=["a"]) == [{"a": 1}, {"a": 3}]


@pytest.mark.parametrize(
    ("text", "message", "remedy", "first"),
    [
        ("Report\n\n" + CLEAN, "line 1.*title.*skip_rows", {"skip_rows": 1}, ROWS[0]),
        ("Report\n" + SAVED["semicolons"], "title.*skip_rows", {"skip_rows": 1}, ROWS[0]),
        ("Report,,\n,,\n" + CLEAN, "no name.*skip_rows", {"skip_rows": 2}, ROWS[0]),
        ("1,a,0.5\n2,b,1.5\n", "may not be a header.*names=", {"names": "xyz"}, {"x": 1, "y": "a", "z": 0.5}),
        ("n,2023,2024\na,1,2\n", "header=True", {"header": True}, {"n": "a", "2023": 1, "2024": 2}),
        ("a;b\n1,234;x\n", "fraction or thousands", {"decimal": ","}, {"a": 1.234, "b": "x"}),
        ("a;b\n1.234;x\n", "fraction or thousands", {"decimal": "."}, {"a": 1.234, "b": "x"}),
        ('a,b\n"1,234.5",x\n', "separators", {"types": {"a": "string"}}, {"a": "1,234.5", "b": "x"}),
        ("a\n1\n2\n#DIV/0!\n", "mostly numbers, but has '#DIV/0!'", {"types": {"a": "string"}}, {"a": "1"}),
        ("a;b,c\nx;y,z\n", "both ',' and ';'", {"delimiter": ";"}, {"a": "x", "b,c": "y,z"}),
        (
            'a\tb\n"Hi" he said\tx\n',
            "follows a closing quote",
            {"quote": None},
            {"a": '"Hi" he said', "b": "x"},
        ),
        ('a\tb\nx\t"Hi\ny\tz\n', "never closed.*quote=None", {"quote": None}, {"a": "x", "b": '"Hi'}),
        (CLEAN.encode("cp1252"), "line 2.*0xeb is not UTF-8", {"encoding": "cp1252"}, ROWS[0]),
        (
            "a,a\nx,y\n",
            "more than one column named 'a'",
            {"names": "ab", "header": True},
            {"a": "x", "b": "y"},
        ),
    ],
)
def test_a_doubtful_file_names_its_cause_and_the_option_that_reads_it(shards, text, message, remedy, first):
    with pytest.raises((ValueError, DataLossError), match=rf"0\.csv: .*{message}"):
        read(*shards(text))
    assert read(*shards(text), format=Csv(**remedy))[0] == first


def test_a_short_record_is_named_or_skipped_alone(shards):
    paths = shards('a,b\n1,"x\ny"\n2\n3,z\n')
    with pytest.raises(DataLossError, match=r"record 1 at offset 12 \(line 4\): .*1 field.*2 columns"):
        read(*paths)
    first, skipped, last = read(*paths, skip_errors=True)
    assert (first["a"], skipped.count, last["a"]) == (1, 1, 3)


def test_a_table_as_pandas_writes_it_by_default(shards):
    assert read(*shards(",0,1\n0,5,6\n")) == [{"index": 0, "0": 5, "1": 6}]


def test_a_single_column_of_sentences(shards):
    assert read(*shards('text\n"a, b"\nc; d\ne\nf\n""\n')) == [
        {"text": t} for t in ("a, b", "c; d", "e", "f", "")
    ]


@pytest.mark.parametrize(
    "options", [{"delimiter": "::"}, {"decimal": "x"}, {"skip_rows": -1}, {"encoding": "utf-16"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Csv(**options)
