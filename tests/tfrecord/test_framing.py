import gzip
import random
import zlib

import pytest

import tfio
from tests.tfrecord.files import LABEL, flipped, framed, payloads, source_of
from tfio.data.formats.tfrecord import TFRecord, chunks, layout, looks_like

RECORDS = [b"record %03d" % number for number in range(100)]
EACH = len(framed(RECORDS[0]))
PACKS = pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])


@PACKS
def test_records_of_every_size_pass_their_checksums(pack):
    generator = random.Random(0)
    records = [generator.randbytes(size) for size in [*range(600), *range(8180, 8200), 70_001]]
    assert payloads(pack(framed(*records))) == records


@PACKS
@pytest.mark.parametrize("chunk_bytes", [1, 17, 26, 100])
def test_records_may_straddle_and_exceed_chunks(pack, chunk_bytes):
    records = [b"x" * size for size in (0, 10, 0, 500, 3, 84, 1)]
    found = chunks.read_chunks(source_of(pack(framed(*records))), chunk_bytes=chunk_bytes, chunk_records=2)
    assert [payload for chunk in found for payload in chunk.payloads()] == records


@PACKS
def test_an_empty_file_has_no_records(pack):
    assert payloads(pack(b"")) == []
    assert TFRecord().scan_index(source_of(pack(b""))).count == 0


@pytest.mark.parametrize("size", [0x088B1F, 0x9C78])
def test_a_plain_length_may_look_like_compression(size):
    data = framed(bytes(size))
    assert looks_like(data)
    assert payloads(data) == [bytes(size)]


def test_only_records_look_like_records():
    assert all(map(looks_like, [framed(b""), zlib.compress(framed(b"x")), zlib.compress(b"")]))
    assert not looks_like(zlib.compress(b"some other compressed text"))
    assert not any(map(looks_like, [b"", bytes(12), b"name,age\nAda,36\n", framed(b"x")[:11]]))


def test_very_compressible_records_all_arrive_and_a_cut_gzip_tail_is_an_error():
    records = [bytes(10_000)] * 1000
    whole = gzip.compress(framed(*records))
    assert payloads(whole) == records
    assert payloads(gzip.compress(framed(*records[:400])) + gzip.compress(framed(*records[400:]))) == records
    for cut in 1, 8, 100:
        with pytest.raises(tfio.DataLossError, match=f"{LABEL}: record .* gzip stream is cut short"):
            payloads(whole[:-cut])


def test_every_flipped_byte_is_found_and_placed():
    data = framed(*RECORDS[:3])
    for position in range(len(data)):
        number = position // EACH
        part = "length" if position % EACH < 12 else "payload"
        message = f"{LABEL}: record {number} at offset {number * EACH}: the {part} is damaged"
        with pytest.raises(tfio.DataLossError, match=message):
            payloads(flipped(data, position))


@PACKS
def test_every_cut_within_a_record_is_an_error(pack):
    for left in range(1, EACH):
        with pytest.raises(tfio.DataLossError, match=f"record 1 at offset {EACH}.*cut short.* only {left} "):
            payloads(pack(framed(*RECORDS[:2])[: EACH + left]))


@PACKS
@pytest.mark.parametrize("length", [1 << 30, 1 << 40, (1 << 63) - 1, (1 << 64) - 1])
def test_a_huge_length_is_refused_without_allocating(pack, length, monkeypatch):
    sizes, allocate = [], chunks.allocate
    monkeypatch.setattr(chunks, "allocate", lambda size: sizes.append(size) or allocate(size))
    with pytest.raises(
        tfio.DataLossError, match=f"record 1 at offset {EACH}.*({length}|{length + 16}) bytes"
    ):
        payloads(pack(framed(RECORDS[0]) + layout.header(length) + b"some"))
    assert max(sizes) < 10_000


@PACKS
def test_a_second_fetch_gives_the_right_records_or_says_that_it_came_too_late(pack):
    data = pack(framed(*RECORDS[:5]))
    too_late = 0
    for position in range(len(data)):
        source = source_of(flipped(data, position))

        def refetch(source=source):
            source.readinto = source_of(data).readinto
            return True

        source.discard = refetch
        found = chunks.read_chunks(source, chunk_bytes=40)
        try:
            assert [payload for chunk in found for payload in chunk.payloads()] == RECORDS[:5]
        except tfio.DataLossError as error:
            assert "earlier records were wrong" in str(error)
            too_late += 1
    assert too_late <= (0 if pack is bytes else len(data) // 10)


def test_another_kind_of_file_is_said_to_be_one():
    with pytest.raises(tfio.DataLossError, match="may not be a TFRecord file"):
        payloads(b"name,age\nAda,36\n")


@PACKS
def test_skipping_passes_a_bad_payload_and_gives_up_the_file_at_a_bad_length(pack):
    data = flipped(flipped(framed(*RECORDS), 2 * EACH + 15), 5 * EACH)
    assert payloads(pack(data), skip_errors=True) == [*RECORDS[:2], None, *RECORDS[3:5], "rest"]
    assert payloads(pack(data), start=3, stop=5) == RECORDS[3:5]
    assert payloads(pack(data), start=2, stop=3, skip_errors=True) == [None]
    assert payloads(pack(data), start=50, skip_errors=True) == ["rest"]


@PACKS
def test_any_range_is_exact_with_or_without_an_index(pack):
    generator = random.Random(0)
    records = [generator.randbytes(generator.choice([0, 50, 3000, 40_000])) for _ in range(60)]
    data = pack(framed(*records))
    format = TFRecord(raw=True)
    index = format.scan_index(source_of(data))
    assert (index.count, format.seekable(index)) == (60, pack is bytes)
    for start, stop in [(0, None), (60, None), (7, 7), (59, 99), *((n, n + n % 5) for n in range(60))]:
        for known in None, index:
            assert payloads(data, start=start, stop=stop, index=known) == records[start:stop]


def test_an_index_counts_a_bad_payload_but_not_a_cut_file():
    data = framed(*RECORDS)
    assert TFRecord().scan_index(source_of(flipped(data, 15))).count == 100
    with pytest.raises(tfio.DataLossError, match="record 99"):
        TFRecord().scan_index(source_of(data[:-1]))


def test_an_indexed_read_touches_little_of_the_file():
    format, source = TFRecord(raw=True), source_of(framed(*[bytes(1000)] * 5000))
    index = format.scan_index(source)
    touched, readinto = [], source.readinto
    source.readinto = lambda offset, out: touched.append(len(out)) or readinto(offset, out)
    source.prefetch = lambda offset, size: touched.append(size) or offset + size
    assert [
        b.num_rows for task in format.read(source, start=2500, stop=2501, index=index) for b in task()
    ] == [1]
    assert sum(touched) < 70_000


def test_small_files_are_read_together_unless_one_is_damaged():
    files = [framed(*RECORDS[:3]), b"", gzip.compress(framed(*RECORDS[3:5])), framed(RECORDS[5])]
    together = TFRecord(raw=True).read_together
    batch, counts = together(list(map(source_of, files)))
    assert (batch["record"].to_pylist(), counts) == (RECORDS[:6], [3, 0, 2, 1])
    for bad in flipped(files[0], 15), files[0][:-1], files[2][:-1], gzip.compress(framed(bytes(9 << 20))):
        assert together(list(map(source_of, [*files, bad]))) is None
    assert together([source_of(files[0][:30]), source_of(files[0][30:])]) is None
