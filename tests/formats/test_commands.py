"""`tfio data`."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfio
from tests.formats.helpers import tar_of, write
from tests.formats.test_contract import FILES
from tfio.data import indexes
from tfio.data.formats.base import ShardIndex
from tfio.data.formats.lines import Lines
from tfio.fs.storage import Storage


def records(path, samples):
    with tfio.RecordWriter(path) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def test_scan_shows_a_cold_and_a_warm_epoch(cli, store):
    data = FILES["a.tar"][0]
    store.put("b/0.tar", data), store.put("b/1.tar", data)
    cold, warm = json.loads(cli("data", "scan", "s3://b/*.tar", "--epochs", 2, "--json").out)
    assert (cold["records"], cold["bytes_downloaded"], cold["hit_rate"]) == (600, 2 * len(data), 0)
    assert (warm["records"], warm["bytes_downloaded"], warm["hit_rate"]) == (600, 0, 1)
    assert warm["bytes_read"] >= 2 * len(data)
    line = cli("data", "scan", "s3://b/*.tar", "--shuffle").out
    assert re.fullmatch(
        r"epoch 1: 600 records in .* s, .* records/s, .* MB/s, 100% hits, 0 B downloaded\n", line
    )


def test_scan_reports_progress_for_local_files_too(tmp_path):
    from tfio.data.survey import Survey

    steps = []
    epoch = Survey([write(tmp_path / f"{n}.jpg", bytes(100)) for n in range(3)]).scan(report=steps.append)
    assert (epoch.records, epoch.hit_rate, sum(steps)) == (3, None, 300)


def test_head_goes_across_shards_and_keeps_values_harmless(cli, tmp_path):
    write(tmp_path / "0.tar", tar_of([("\x1b[2J.txt", b"\x1b[31m"), ("\x1b[2J.\x07", b"\xff" * 100)]))
    write(tmp_path / "1.tar", tar_of([("b.txt", b"x"), ("c.txt", b"y")]))
    out = cli("data", "head", tmp_path, "-n", 2).out
    assert out.splitlines() == [
        "sample 0",
        r"  __key__: '\x1b[2J'",
        r"  txt: b'\x1b[31m'",
        r"  \x07: b'" + r"\xff" * 16 + "'... (100 bytes)",
        "sample 1",
        "  __key__: 'b'",
        "  txt: b'x'",
    ]


def test_head_as_json_gives_whole_values(cli, tmp_path):
    table = {
        "b": [b"\xff"],
        "t": pa.array([0], pa.timestamp("ms")),
        "l": [list(range(20))],
        "f": [float("nan")],
    }
    pq.write_table(pa.table(table), path := tmp_path / "a.parquet")
    assert json.loads(cli("data", "head", path, "--json").out) == [
        {"b": {"base64": "/w=="}, "t": "1970-01-01T00:00:00.000", "l": list(range(20)), "f": None}
    ]
    assert (
        "  l: int64[20] [0, 1, 2, 3, 4, 5, 6, 7, ...]\n" in cli("data", "head", path, "--columns", "l,f").out
    )


def test_head_downloads_only_the_start_of_a_large_file(cli, store):
    store.put("b/a.txt", (b"x" * 1023 + b"\n") * 32_768)
    assert cli("data", "head", "s3://b/a.txt").out.count("sample") == 5
    assert store.counts["bytes_sent"] <= 8 << 20


def test_options_reach_the_format(cli, tmp_path):
    path = write(tmp_path / "a.bin", np.arange(4, dtype=np.uint16).tobytes())
    tokens = ["data", "head", path, "--json", "--format", "tokens", "--set", "dtype=uint16"]
    assert json.loads(cli(*tokens, "--set", "length=2").out) == [{"tokens": [0, 1]}, {"tokens": [2, 3]}]
    for bad, message in [([], "missing a required argument: 'length'"), (["--set", "length=x"], "bad value")]:
        result = cli(*tokens, *bad)
        assert result.status == 1 and message in result.err
    titled = write(tmp_path / "a.csv", 'Title\na\tb\n"\t2\n')
    result = cli("data", "head", titled, "--json", "--set", "skip_rows=1", "--set", "quote=None")
    assert json.loads(result.out) == [{"a": '"', "b": 2}]


def test_records_that_are_not_examples_are_shown_and_verified_raw(cli, tmp_path):
    path = records(tmp_path / "log.tfrecord", [b"plain text", b"more"])
    assert json.loads(cli("data", "head", path, "--json").out)[0] == {"record": "plain text"}
    assert cli("data", "verify", path).status == 0
    assert cli("data", "schema", path).out == "format=tfio.TFRecord(raw=True)\n"


@pytest.mark.parametrize("name", ["a.tfrecord", "b.jsonl", "a.tar", "a.txt", "a.csv", "a.parquet", "a.npy"])
def test_the_block_that_schema_prints_can_be_pasted(cli, tmp_path, name):
    rows = [
        {"ids": [1, 2], "tags": ["a"] * n, 'x"\n': 0.5, "flag": True, "o": {"p": 1}} for n in range(1, 301)
    ]
    if name == "a.tfrecord":
        records(tmp_path / name, [{"ids": row["ids"], "tags": row["tags"]} for row in rows])
    else:
        write(
            tmp_path / name, FILES[name][0] if name in FILES else "\n".join(map(json.dumps, [*rows[1:], {}]))
        )
    block = cli("data", "schema", tmp_path).out
    (batch,) = eval(f"tfio.Dataset(path, batch_size=300, {block})", {"tfio": tfio, "path": tmp_path})
    assert {len(column) for column in batch.values()} == {300}
    if name not in FILES:
        assert batch["ids"].shape == (300, 2) and isinstance(batch["tags"], tfio.Ragged)


@pytest.mark.parametrize("kind", ["tfrecord", "tar", "jsonl"])
def test_verify_names_the_one_damaged_shard_of_twenty_with_record_and_offset(cli, store, tmp_path, kind):
    good, place, message = {
        "tfrecord": lambda: (records(tmp_path / "a", [{"a": 1}] * 3).read_bytes(), 45, r"record 1\b.*\b30\b"),
        "tar": lambda: (tar_of((f"{n}.a", b"x") for n in range(3)), 2050, "record 1 at offset 2048"),
        "jsonl": lambda: (b'{"a": 1}\n' * 3, 9, "record 1 at offset 9"),
    }[kind]()
    for number in range(20):
        store.put(f"b/{number:02}.{kind}", good)
    result = cli("data", "verify", "s3://b/*")
    assert (result.status, result.out) == (0, "0 of 20 files damaged; 60 sound samples\n")
    store.put(f"b/07.{kind}", good[:place] + b"!" + good[place + 1 :])
    result = cli("data", "verify", "s3://b/*")
    problem, summary = result.out.splitlines()
    assert result.status == 1 and summary.startswith("1 of 20 files damaged")
    assert re.match(rf"s3://b/07\.{kind}: .*{message}", problem)
    assert [v["url"] for v in json.loads(cli("data", "verify", "s3://b/*", "--json").out)["damaged"]] == [
        f"s3://b/07.{kind}"
    ]


def test_verify_goes_on_past_each_problem(cli, tmp_path):
    write(tmp_path / "0.csv", "a\n1\n")
    write(tmp_path / "1.csv", "b\n1\n")
    write(tmp_path / "2.csv", "a\n" + "x\n" * 12)
    out = cli("data", "verify", tmp_path).out
    assert "differ in the columns" in out and "2.csv: and 2 more problems" in out and "2 of 3 files" in out


def test_verify_checks_an_index_against_its_shard(cli, store):
    entry = Storage().stat(store.put("b/a.txt", b"a\nb\n"))
    subject = {"format": "text", "name": "a.txt", "signature": entry.signature, "size": 4}
    Storage().write_bytes(
        indexes.Indexes(Storage(), Lines()).url_for(entry), indexes.encode(ShardIndex(3), subject)
    )
    assert "has 2 samples, but its index says 3" in cli("data", "verify", entry.url).out


def test_index_writes_what_is_missing(cli, s3):
    for number in range(2):
        Storage().write_bytes(f"{s3}/d/{number}.tar", FILES["a.tar"][0])
    assert cli("data", "index", f"{s3}/d/0.tar").status == 0
    assert cli("data", "index", f"{s3}/d").out.endswith(
        "600 samples in 2 files; indexes: 1 up to date, 1 written\n"
    )


def test_index_waits_for_files_written_a_moment_ago(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        indexes, "sleep", lambda _: monkeypatch.setattr("tfio.fs.backends.local.SETTLE_SECONDS", 0)
    )
    path = write(tmp_path / "a.txt", "a\n")
    assert json.loads(cli("data", "index", path, "--json").out) == [
        {"url": str(path), "samples": 1, "outcome": "written"}
    ]
    assert len(list((tmp_path / ".tfio-index").iterdir())) == 1


def test_a_pattern_that_matches_nothing_says_so(cli, tmp_path):
    result = cli("data", "scan", tmp_path / "*.tar")
    assert result.status == 1 and "No file matches" in result.err
