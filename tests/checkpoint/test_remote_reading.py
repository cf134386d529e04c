"""What reading a checkpoint asks of the store."""

import io
import json
import threading

import numpy as np
import pytest
from safetensors.numpy import save

import tfio
from bench.harness import start, upload
from tests.checkpoint.making import MIB, assert_same, load, noise, sharded, write
from tfio.checkpoint.converting import convert
from tfio.fs.storage import Storage

BLOCK = 64 << 10
SMALL_BLOCKS = {"cache": {"block_size": BLOCK}}


@pytest.mark.parametrize("format", ["safetensors", "npz", "tensorflow"])
def test_requests_follow_bytes_not_tensors(tmp_path, store, monkeypatch, format):
    monkeypatch.setattr(store, "latency_seconds", 0.02)
    tensors = {f"t{number}": noise(4096, seed=number) for number in range(500)}
    path = write(tmp_path, tensors, format)
    url = f"{upload(store, tmp_path, 'b/run')}/{path.name}"
    assert_same(load(url), tensors)
    assert store.counts["GET"] <= 10
    assert store.counts["bytes_sent"] == sum(file.stat().st_size for file in tmp_path.iterdir())
    store.counts.clear()
    assert_same(load(url), tensors)
    assert store.counts["GET"] == 0


def test_one_tensor_fetches_only_the_header_and_its_blocks(store):
    tensors = {f"t{number}": noise(4096, seed=number) for number in range(500)}
    with tfio.open_checkpoint(store.put("b/m", save(tensors)), config=SMALL_BLOCKS) as checkpoint:
        assert store.counts["bytes_sent"] == BLOCK
        assert_same(checkpoint["t300"], tensors["t300"])
    assert store.counts["bytes_sent"] <= 3 * BLOCK


def test_a_local_path_can_be_opted_into_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("tfio.fs.backends.local.SETTLE_SECONDS", -1)
    tensors = {"a": noise(MIB)}
    path = write(tmp_path, tensors)
    config = {"rule": [{"prefix": str(tmp_path), "cache": True}]}
    for _ in range(2):
        assert_same(load(path, config=config), tensors)
        assert tfio.get_cache(config).stats().bytes_fetched == path.stat().st_size


@pytest.mark.parametrize(
    "index",
    [np.s_[1], np.s_[:, 3], np.s_[..., 7:9], np.s_[::2, ::-3, 40_000:], np.s_[..., ::30_000], np.s_[:0]],
    ids=str,
)
def test_a_slice_on_any_axis_fetches_exactly_the_blocks_that_hold_it(store, index):
    cube = noise((3, 5, 50_000))
    data = save({"cube": cube})
    with tfio.open_checkpoint(store.put("b/m", data), config=SMALL_BLOCKS) as checkpoint:
        assert_same(checkpoint.slice("cube")[index], cube[index])
    offsets = np.arange(len(data) - cube.nbytes, len(data), 4).reshape(cube.shape)[index]
    blocks = {0, *np.unique(offsets // BLOCK).tolist()}
    assert store.counts["bytes_sent"] == sum(min(BLOCK, len(data) - block * BLOCK) for block in blocks)


@pytest.mark.parametrize("read", [lambda c: c.load(), lambda c: dict(c.stream())], ids=["load", "stream"])
@pytest.mark.parametrize("cache", [{}, {"disk_size": 0}, {"disk_size": 0, "memory_size": 0}], ids=str)
def test_each_byte_is_fetched_once_whatever_the_cache_and_the_budget(store, read, cache):
    tensors = {f"t{number}": np.full(1_300_001 + number, number, np.int32) for number in range(8)}
    data = save(tensors)
    config = {"cache": cache, "fetch": {"readahead": 12 * MIB}}
    with tfio.open_checkpoint(store.put("b/m", data), config=config) as checkpoint:
        assert_same(read(checkpoint), tensors)
    assert store.counts["bytes_sent"] <= len(data) + (2 * MIB if cache else 0)


def test_a_stream_that_is_left_has_fetched_only_a_window(store, monkeypatch):
    monkeypatch.setattr("tfio.checkpoint.loading._GROUP_BYTES", MIB)
    url = store.put("b/m", save({f"t{number:02}": np.zeros(MIB, np.uint8) for number in range(40)}))
    with tfio.open_checkpoint(url, config={"fetch": {"readahead": 8 * MIB}}) as checkpoint:
        assert next(checkpoint.stream())[0] == "t00"
    assert store.counts["bytes_sent"] <= 10 * MIB


def total(url):
    return float(load(url)["a"].sum())


def test_processes_that_load_at_once_share_the_download(store):
    array = noise(6 * MIB)
    url = store.put("b/m", data := save({"a": array}))
    assert [result() for result in [start(total, url) for _ in range(3)]] == [float(array.sum())] * 3
    assert store.counts["bytes_sent"] == len(data)


def test_shards_are_pinned_when_the_checkpoint_is_opened(store):
    def put(seed):
        for name, data in sharded([{"a": noise(BLOCK, seed=seed)}, {"b": noise(BLOCK, seed=seed)}]).items():
            store.put(f"b/model/{name}", data)

    put(0)
    with tfio.open_checkpoint("s3://b/model", config=SMALL_BLOCKS) as checkpoint:
        assert_same(checkpoint["a"], noise(BLOCK))
        put(1)
        with pytest.raises(tfio.FileChangedError, match="model-00002"):
            checkpoint["b"]
    assert_same(load("s3://b/model")["b"], noise(BLOCK, seed=1))


def test_a_file_that_changes_while_it_is_opened_is_opened_again(store):
    url = store.put("b/m", save({"old": noise(3)}))

    def replace(request):
        if request.method == "GET":
            store.fault = None
            store.put("b/m", save({"new": noise(3)}))

    store.fault = replace
    assert list(load(url)) == ["new"]


@pytest.mark.parametrize("elements", [100, 3 * MIB])
def test_bytes_damaged_on_the_way_are_fetched_again(tmp_path, store, elements):
    tensors = {"a": noise(elements)}
    write(tmp_path, tensors, "tensorflow")
    faults = {"index": "flip", "data-00000-of-00001": "flip"}
    store.fault = lambda request: (
        faults.pop(request.key.split(".")[-1], None) if request.method == "GET" else None
    )
    assert_same(load(upload(store, tmp_path, "b/run")), tensors)
    assert not faults


def test_a_failing_store_is_not_mistaken_for_a_damaged_archive(store):
    np.savez(file := io.BytesIO(), a=noise(BLOCK))
    url = store.put("b/a.npz", file.getvalue())
    store.fault = lambda request: 403 if request.headers.get("range", "bytes=0-")[:8] != "bytes=0-" else None
    with pytest.raises(PermissionError):
        load(url, config=SMALL_BLOCKS)


def test_shards_are_opened_on_threads_that_do_not_hold_up_an_exit(store):
    for name, data in sharded([{"a": noise(3)}, {"b": noise(3)}]).items():
        store.put(f"b/model/{name}", data)
    before, lasting = set(threading.enumerate()), set()

    def look(request):
        if request.key.endswith("00002.safetensors"):
            lasting.update(t.name for t in set(threading.enumerate()) - before if not t.daemon)

    store.fault = look
    assert list(load("s3://b/model")) == ["a", "b"]
    assert not [name for name in lasting if name.startswith("tfio")]


def test_shards_over_http_keep_the_query_and_quote_their_names(store):
    store.put("b/model/50% #1.safetensors", save({"a": noise(3)}))
    store.put("b/model/i.json", json.dumps({"weight_map": {"a": "50% #1.safetensors"}}).encode())
    assert_same(load(f"{store.endpoint}/b/model/i.json?token=secret"), {"a": noise(3)})
    assert all(request.query.get("token") for request in store.log)


def test_on_a_real_server(tmp_path, s3):
    tensors = {"a": noise((300, 2000)), "b": noise(3)}
    with tfio.open_checkpoint(write(tmp_path, tensors)) as checkpoint:
        convert(checkpoint, Storage(), f"{s3}/run/ckpt-1")
    assert_same(load(f"{s3}/run/ckpt-1"), tensors)
