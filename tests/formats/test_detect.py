import gzip

import pytest

import tfio
from tests.formats.helpers import fitted, read, write
from tests.formats.test_contract import FILES


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("A.CSV", "a.csv", "csv"),
        ("c4.00000-of-01024.json.gz", "a.jsonl.gz", "jsonl"),
        ("a.txt-00000-of-00002", "a.txt", "text"),
        ("a.tgz", "a.tar.gz", "tar"),
        ("part-0", "a.parquet", "parquet"),
        ("part-0", "a.tar.zst", "tar"),
        ("part-0", "a.jsonl.gz", "jsonl"),
        ("part-0", "file.arrow", "arrow"),
        ("part-0", "a.npy", "npy"),
    ],
)
def test_the_name_or_else_the_content_tells_the_format(tmp_path, name, content, expected):
    path = write(tmp_path / name, FILES[content][0])
    assert fitted(path).name == expected
    assert read(path) == FILES[content][1]


def test_compression_is_told_by_content_whatever_the_name(tmp_path):
    paths = write(tmp_path / "0.txt", gzip.compress(b"a")), write(tmp_path / "1.txt.gz", "b")
    assert read(*paths) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize("name", ["train-00000", "train.txt", "a.tfrecord"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_tfrecord_is_found_whatever_the_file_is_called(tmp_path, name, compress):
    with tfio.RecordWriter(path := tmp_path / name) as writer:
        writer.write({"a": 1, "b": 2})
    write(path, compress(path.read_bytes()))
    assert read(path, columns=["b"]) == [{"b": [2]}]


def test_files_of_several_formats_are_refused(tmp_path):
    for other in ("labels.csv", "LICENSE"):
        with pytest.raises(ValueError, match=f"1.jpg and .*{other} do not look like one format"):
            fitted(write(tmp_path / "1.jpg", "x"), write(tmp_path / other, "x"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "neither its name nor its content tells its format; pass format="),
        ({"format": "xml"}, "no format 'xml'; the formats are 'tfrecord', 'tar'"),
        ({"format": "text", "columns": []}, "no column is chosen"),
        ({"columns": ["a"], "features": {"a": tfio.VarLen("bytes")}}, "leave out columns="),
    ],
)
def test_bad_choices_say_what_to_do(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        fitted(write(tmp_path / "a", "some text"), **options)
