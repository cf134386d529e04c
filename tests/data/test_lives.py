"""Many short passes, with every internal size drawn at random, against one pass with the usual sizes."""

import os
import random
import threading
from itertools import islice

import pytest

import tfio
from tests.data import shards
from tests.data.shards import saved
from tests.formats.helpers import source_of
from tfio.data import cursor
from tfio.data.formats import arrow, framed, parquet, rows, tar
from tfio.data.formats.sources import RationedSource
from tfio.data.formats.tfrecord import chunks

LIVES = int(os.environ.get("TFIO_FUZZ_EXAMPLES", 10))


def resize(patch, draw):
    def size():
        return draw.choice([300, 1024, 5000, 1 << 20])

    for module in arrow, parquet, rows:
        patch.setattr(module, "TASK_BYTES", size())
    patch.setattr(framed.Framed, "step_bytes", size())
    patch.setattr(tar.Tar, "step_bytes", size())
    patch.setattr(parquet, "_WHOLE_GROUP_BYTES", size())
    patch.setitem(chunks.read_chunks.__kwdefaults__, "chunk_bytes", size())
    patch.setattr(chunks, "_LARGE_RECORDS_CHUNK_BYTES", size())
    patch.setattr(chunks, "_LARGE_RECORD_BYTES", size())
    patch.setattr(cursor, "_SMALL_BYTES", size())


@pytest.mark.parametrize("kind", shards.FORMATS)
def test_no_sample_depends_on_buffer_sizes_on_the_cache_or_on_earlier_passes(store, tmp_path, kind):
    draw = random.Random(kind)
    counts = [draw.choice([1, 7, 25]) for _ in range(5)]
    url = shards.upload(store, shards.write(tmp_path, counts, kind, padding=1100))
    for _ in range(LIVES):
        options = {
            "batch_size": draw.choice([1, 4]),
            "shuffle": draw.random() < 0.6,
            "seed": draw.randrange(9),
            "shuffle_buffer": draw.choice([3000, 20_000]),
            "shuffle_shards": draw.choice([2, 16]),
            "remainder": "pad",
            **draw.choice([{}, {}, {"rank": 1, "world_size": 2}, {"partitions": 3}]),
        }
        if kind == "tfrecord":
            options["features"] = {**shards.FEATURES, "text": tfio.FixedLen([], "bytes")}
        expected = list(map(repr, tfio.Dataset(url, **options)))
        config = {
            "cache": {"block_size": "4KiB", "memory_size": 0, **draw.choice([{}, {"disk_size": 0}])},
            "fetch": {"readahead": draw.choice(["16KiB", "128KiB"]), "connections": 4},
        }
        data, found = tfio.Dataset(url, **options, config=config), []
        data.count()  # Indexes are made with the usual sizes, since they decide where a shuffle cuts files.
        state = saved(data)
        while not state["epoch"]:
            with pytest.MonkeyPatch.context() as patch:
                resize(patch, draw)
                data.load_state_dict(state)
                found += map(repr, islice(data, draw.randint(1, len(expected) + 1)))
                state = saved(data)
        assert found == expected, options


@pytest.mark.parametrize("files", [1, 8])
def test_the_readers_of_a_shuffle_wait_for_the_store_together(store, files):
    """Also where each has more to read than its share of the read-ahead, or only a part of a file."""
    for number in range(files):
        store.put(f"b/{number}.bin", bytes((8 << 20) // files))
    asked, all_asked = set(), threading.Event()

    def answer_none_before_each_eighth_is_asked_for(request):
        if request.method == "GET":
            asked.add((request.key, (int(request.headers["range"][6:].partition("-")[0]) + (64 << 10)) >> 20))
            if len(asked) >= 8:
                all_asked.set()
            return None if all_asked.wait(5) else 403

    store.fault = answer_none_before_each_eighth_is_asked_for
    config = {"cache": {"block_size": "64KiB"}, "fetch": {"readahead": "1MiB"}}
    options = {"shuffle": True, "shuffle_shards": 8, "shuffle_buffer": (8 << 20) - 1, "config": config}
    assert len(list(tfio.Dataset("s3://b/*", format=tfio.Tokens("uint8", 4096), **options))) == 2048


def test_a_ration_bounds_what_is_fetched_ahead_and_is_refilled_in_long_ranges():
    inner, asked = source_of(bytes(1000)), []
    inner.block_size = 10
    inner.prefetch = lambda offset, size: asked.append((offset, size)) or offset + size
    source = RationedSource(inner, 80)
    assert [source.prefetch(0, 1000), source.prefetch(0, 1000)] == [80, 80]
    source.read(0, 30)
    assert source.prefetch(80, 920) == 80
    source.read(30, 10)
    assert source.prefetch(80, 920) == 120
    source.cancel()
    assert source.prefetch(995, 1000) == 1000
    assert asked == [(0, 80), (80, 40), (995, 5)]
