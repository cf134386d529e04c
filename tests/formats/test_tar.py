import gzip
import shutil
import subprocess
import tarfile

import pytest

from tests.formats.helpers import read, rows_of, source_of, tar_of, write
from tfio import DataLossError
from tfio.data.formats import tar, tar_members
from tfio.data.formats.base import Skipped
from tfio.data.formats.tar import Tar


def samples(data, **span):
    return rows_of(Tar(), source_of(data, "memory://shard.tar"), **span)


def named(*names):
    return tar_of((name, name.encode()) for name in names)


def info(name, **fields):
    made = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(made, field, value)
    return made


def test_members_of_one_sample_that_are_not_adjacent_are_an_error_naming_the_shard():
    with pytest.raises(DataLossError, match=r"shard\.tar: .*'0' are not adjacent: 'a' came earlier, and 'b'"):
        next(Tar().read(source_of(named("0.a", "1.a", "0.b"), "memory://shard.tar")))


def test_the_key_ends_at_the_first_dot_of_the_base_name():
    assert samples(named("d.v1/x.seg.png")) == [{"__key__": "d.v1/x", "seg.png": b"d.v1/x.seg.png"}]


def test_a_key_that_ends_one_shard_and_starts_the_next_is_two_samples(tmp_path):
    first, second = write(tmp_path / "0.tar", named("k.a")), write(tmp_path / "1.tar", named("k.b"))
    assert read(first, second) == [{"__key__": "k", "a": b"k.a"}, {"__key__": "k", "b": b"k.b"}]


def test_a_whole_sample_may_come_again():
    assert [s["__key__"] for s in samples(named("0.a", "0.b", "1.a", "0.b", "0.a"))] == ["0", "1", "0"]


def test_fields_may_differ_between_samples_and_be_empty():
    assert samples(tar_of([("0.a", b""), ("1.B", b"x"), ("2.b", b"y"), ("2.a", b"z")])) == [
        {"__key__": "0", "a": b"", "b": None},
        {"__key__": "1", "a": None, "b": b"x"},
        {"__key__": "2", "a": b"z", "b": b"y"},
    ]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_and_non_ascii_names(format, task_bytes):
    task_bytes(700)
    keys = ["é" * 60 + "/" + "x" * 90, "y" * 98, "ÿ" * 70 + "/" + "ÿ" * 45]
    found = samples(tar_of([(f"{key}.{e}", e.encode()) for key in keys for e in "ab"], format))
    assert found == [{"__key__": key, "a": b"a", "b": b"b"} for key in keys]


def test_sizes_from_a_pax_header_and_in_base_256():
    pax = info("0.a", pax_headers={"size": "3"}).tobuf(tarfile.PAX_FORMAT) + b"abc".ljust(512, b"\0")
    header = bytearray(info("1.a").tobuf(tarfile.GNU_FORMAT))
    header[124:136] = b"\x80" + (2).to_bytes(11)
    header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
    found = samples(pax + header + b"de".ljust(1536, b"\0"))
    assert found == [{"__key__": "0", "a": b"abc"}, {"__key__": "1", "a": b"de"}]


@pytest.mark.skipif(
    "GNU" not in subprocess.getoutput("tar --version") or not shutil.which("tar"), reason="GNU tar"
)
@pytest.mark.parametrize("format", ["v7", "oldgnu", "gnu", "ustar", "posix"])
def test_archives_made_by_the_tar_command(format, tmp_path):
    for name in ("d/0.cls", "d/0.jpg", "d/1.jpg", "d/._1.jpg", "d/README"):
        write(tmp_path / name, name)
    subprocess.run(
        ["tar", "--sort=name", f"--format={format}", "-czf", "a.tgz", "d"], cwd=tmp_path, check=True
    )
    assert read(tmp_path / "a.tgz") == [
        {"__key__": "d/0", "cls": b"d/0.cls", "jpg": b"d/0.jpg"},
        {"__key__": "d/1", "cls": None, "jpg": b"d/1.jpg"},
    ]


def test_shards_read_as_webdataset_reads_them(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    path = str(tmp_path / "a.tar")
    with webdataset.TarWriter(path) as writer:
        for n in range(20):
            writer.write({"__key__": f"a.b/{n}", "cls": n, "json": {"n": n}, "left.png": bytes(n * 100)})
    theirs = list(webdataset.WebDataset(path, shardshuffle=False))
    assert read(path) == [{k: v for k, v in s.items() if k == "__key__" or k[0] != "_"} for s in theirs]


def test_columns_choose_fields(tmp_path):
    path = write(tmp_path / "a.tar", named("0.jpg", "0.cls"))
    assert read(path, columns=["cls", "rare"]) == [{"cls": b"0.cls", "rare": None}]
    with pytest.raises(ValueError, match="no column 'jpeg'; it has '__key__', 'jpg', 'cls'"):
        read(path, columns=["jpeg"])


WHOLE = named("0.a", "1.a", "2.a")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "record 0 at offset 0: the file is cut short"),
        (WHOLE[:2048], "record 1 at offset 2048: the file is cut short"),
        (WHOLE[:1537], "offset 1024: the file is cut short: a member has 3 bytes, but 1 remain"),
        (WHOLE[:2050] + b"!" + WHOLE[2051:], "record 1 at offset 2048: a header's checksum is wrong"),
        (WHOLE[:1024] + bytes(1024) + WHOLE[2048:], "offset 2048: data follows the end of the archive"),
        (WHOLE + WHOLE, "joined with cat"),
        (gzip.compress(WHOLE)[:-2], "gzip stream is cut short"),
        (b"<html>" * 200, "not a tar file"),
        (named("0.a", "0.A"), "has '0.A' twice"),
        (named("0.__key__"), "the extension __key__"),
        (named("a", "b"), "no extension"),
        (tar_of([(info("0.a", type=tarfile.SYMTYPE), b"")]), "'0.a' is a link.*--dereference"),
        (tar_of([(info("0.a", type=tarfile.LNKTYPE), b"")]), "is a link"),
        (tar_of([(info("0.a", pax_headers={"GNU.sparse.major": "1"}), b"")]), "sparse"),
        (tar_of([(info("x", type=b"x"), b"99 path=a\n"), ("0.a", b"")]), "pax header is damaged"),
        (tar_of([(info("x", type=b"x"), bytes(2 << 20))]), "over the limit of 1048576"),
        (gzip.compress(info("0.a", size=1 << 60).tobuf(tarfile.GNU_FORMAT)), "over the limit of 1073741824"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, message):
    with pytest.raises(DataLossError, match=f"memory://shard.tar: .*{message}"):
        samples(data)


def test_an_empty_archive_has_no_samples():
    assert samples(named()) == []


def test_skipping_keeps_the_samples_known_to_be_whole():
    sample, skipped = samples(WHOLE[:2050] + b"!" + WHOLE[2051:], skip_errors=True)
    assert sample["__key__"] == "0"
    assert isinstance(skipped, Skipped) and skipped.count is None


def test_limits_on_a_sample_and_on_extensions(monkeypatch, task_bytes):
    task_bytes(1024)
    monkeypatch.setattr(tar, "MAX_SAMPLE_BYTES", 4000)
    monkeypatch.setattr(tar_members, "MAX_SAMPLE_BYTES", 4000)
    with pytest.raises(DataLossError, match="a sample is over the limit of 4000"):
        samples(named(*(f"0.{n}" for n in range(50))))
    monkeypatch.setattr(tar, "MAX_FIELDS", 10)
    with pytest.raises(DataLossError, match="over 10 different extensions"):
        samples(named(*(f"{n}.{n}" for n in range(11))))


def test_samples_that_share_no_fields_come_in_smaller_batches(monkeypatch):
    monkeypatch.setattr(tar, "_MAX_CELLS", 16)
    found = samples(named(*(f"{n}.{n}" for n in range(40))))
    assert [sample[str(n)] for n, sample in enumerate(found)] == [b"%d.%d" % (n, n) for n in range(40)]
    assert max(map(len, found)) <= 5


def test_passed_over_members_cannot_hold_a_sample_open_without_end(monkeypatch, task_bytes):
    task_bytes(1024)
    monkeypatch.setattr(tar, "_MAX_SPAN_BYTES", 8000)
    with pytest.raises(DataLossError, match="the sample after this one ends over the limit of 8000"):
        samples(named("0.a", *(f".hidden{n}" for n in range(50)), "0.b"))
