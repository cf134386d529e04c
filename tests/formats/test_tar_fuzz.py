"""The tar parser on hostile input. Set TFIO_FUZZ_EXAMPLES for a longer run."""

import gzip
import os
import tarfile

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.formats.helpers import rows_of, source_of, tar_of
from tfio import DataLossError
from tfio.data.formats import framed
from tfio.data.formats.tar import Tar

fuzz = settings(
    max_examples=int(os.environ.get("TFIO_FUZZ_EXAMPLES", 200)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
keys = st.lists(st.text("aé_-", min_size=1, max_size=130), unique=True, max_size=5)
fields = st.dictionaries(
    st.sampled_from(["a", "b", "c.d"]), st.integers(0, 1100).map(lambda n: b"7" * n), min_size=1
)
formats = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
# Offsets of a header's name, size, type, magic and prefix; and values that parsers stumble on.
places = st.sampled_from([0, 3, 124, 125, 130, 156, 257, 345]) | st.integers(0, 511)
values = st.binary(min_size=1, max_size=12) | st.sampled_from(
    [
        b"77777777777",
        b"-0000001000",
        b"\x80" + b"\xff" * 11,
        b"\xff" * 12,
        b"0 path=\n",
        b"13 size=-512\n",
        b"1_0\0",
    ]
    + [bytes([kind]) for kind in b"xgLK5S2\0./"]
)


@st.composite
def archives(draw):
    samples = {key: draw(fields) for key in draw(keys)}
    members = [(f"{key}.{name}", value) for key, sample in samples.items() for name, value in sample.items()]
    return samples, tar_of(members, draw(formats))


def present(rows):
    return [
        (row.pop("__key__"), {name: value for name, value in row.items() if value is not None})
        for row in rows
    ]


@fuzz
@given(archives(), st.integers(1, 3000))
def test_what_tarfile_writes_is_read_back_at_any_window_size(task_bytes, archive, size_bytes):
    task_bytes(size_bytes)
    samples, data = archive
    assert present(rows_of(Tar(), source_of(data))) == list(samples.items())


@fuzz
@given(archives(), st.floats(0, 1))
def test_a_cut_archive_never_passes_for_a_shorter_one(archive, share):
    samples, data = archive
    for size in (int(len(data) * share), int(len(data) * share) // 512 * 512):
        try:
            found = rows_of(Tar(), source_of(data[:size]))
        except DataLossError:
            continue
        assert present(found) == list(samples.items())


@fuzz
@given(
    archives(), st.lists(st.tuples(st.integers(0, 12), places, values), min_size=1, max_size=4), st.booleans()
)
def test_changed_headers_give_the_archives_own_bytes_or_data_loss(monkeypatch, archive, changes, compress):
    data = bytearray(archive[1])
    for block, place, value in changes:
        start = block * 512
        is_header = data[start + 257 : start + 262] == b"ustar"
        data[start + place : start + place + len(value)] = value
        if is_header:  # With a checksum to match, so that the parser goes on to the fields.
            data[start + 148 : start + 156] = b"%06o\0 " % tarfile.calc_chksums(data[start : start + 512])[0]

    def bounded(size_bytes):
        assert size_bytes <= Tar.step_bytes + 2 * len(data)
        return memory(size_bytes)

    with monkeypatch.context() as patch:
        memory = framed.allocate
        patch.setattr(framed, "allocate", bounded)
        source = source_of(gzip.compress(data, 1) if compress else data)
        try:
            found = present(rows_of(Tar(), source))
        except DataLossError:
            return
        assert Tar().scan_index(source).count == len(found)
    assert all(value in data for _, sample in found for value in sample.values())
