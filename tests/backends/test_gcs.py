"""Google Cloud Storage, on a mock, where its emulator falls short."""

import gzip
import sys

import pytest

import tfio
from tests.backends.gcs import Gcs
from tests.backends.helpers import BLOCK, forget_memory, payload, small_blocks
from tests.backends.mock import Response
from tfio.fs.backends.gcs import _GcsUpload
from tfio.fs.storage import Storage

DATA = payload(3 * BLOCK)
ROWS = b"".join(b"%d,row\n" % number for number in range(30_000))


@pytest.fixture
def gcs():
    with Gcs() as gcs:
        yield gcs


@pytest.fixture
def storage(gcs):
    return small_blocks(gcs.options)


@pytest.mark.parametrize("versioned", [False, True])
def test_reads_are_pinned_to_a_generation(gcs, storage, versioned):
    gcs.versioned = versioned
    entry = storage.stat(gcs.put("f", DATA))
    gcs.put("f", DATA[::-1])
    if versioned:
        assert storage.read_bytes(entry) == DATA
    else:
        with pytest.raises(tfio.FileChangedError):
            storage.read_bytes(entry)


def test_a_reply_of_another_generation_is_refused(gcs, storage):
    entry = storage.stat(gcs.put("f", DATA))
    gcs.after = lambda request, response: response.headers.update({"x-goog-generation": "7"})
    with pytest.raises(tfio.FileChangedError, match="now it is 7"):
        storage.read_bytes(entry)


def test_a_transcoded_object_is_read_decoded_and_cached(gcs, storage):
    url = gcs.put("d/rows.csv", gzip.compress(ROWS), "gzip")
    [entry] = storage.listing("gs://b/d")
    assert entry.size == storage.stat(url).size == len(ROWS)
    assert storage.read_bytes(entry) == ROWS
    forget_memory(storage)
    assert storage.read_bytes(url) == ROWS
    assert storage.cache.stats().bytes_fetched == 0


@pytest.mark.parametrize("last", [b"", b"last,row\n"])
def test_a_transcoded_object_of_several_members_is_never_cut_short(gcs, storage, last):
    url = gcs.put("rows.csv", gzip.compress(ROWS) + gzip.compress(last), "gzip")
    assert storage.read_bytes(url) == ROWS + last
    assert storage.stat(url).size == len(ROWS + last)


def test_a_store_that_transcodes_whatever_is_asked_gives_all_rows(gcs, storage):
    gcs.before = lambda request: request.headers.replace_header("Accept-Encoding", "identity")
    assert storage.read_bytes(gcs.put("rows.csv", gzip.compress(ROWS), "gzip")) == ROWS


def test_listings_follow_pages(gcs, storage):
    urls = [gcs.put(f"d/{number}", b"x") for number in range(7)]
    assert [entry.url for entry in storage.listing("gs://b/d", recursive=True)] == urls


def test_of_two_exclusive_writers_the_first_to_close_wins(gcs, storage):
    first, second = (storage.writer("gs://b/f", exclusive=True) for _ in range(2))
    first.write(b"first")
    first.close()
    with pytest.raises(FileExistsError):
        second.close()
    assert gcs.objects["f"].data == b"first"


def test_an_exclusive_write_whose_reply_was_lost_succeeds(gcs, storage):
    lost = iter([Response(503)])
    gcs.after = lambda request, _: request.method == "PUT" and next(lost, None)
    storage.write_bytes("gs://b/f", b"mine", exclusive=True)
    assert gcs.objects["f"].data == b"mine"
    assert next(lost, None) is None


def test_chunks_that_are_refused_or_half_taken_are_sent_again(gcs, storage, monkeypatch):
    monkeypatch.setattr(_GcsUpload, "part_bytes", 512 << 10)
    lost = iter([None, Response(503), None, Response(429)])
    gcs.after = lambda request, _: request.method == "PUT" and next(lost, None)
    data = payload((3 << 19) + 5)
    storage.write_bytes("gs://b/f", data)
    assert gcs.objects["f"].data == data


def test_an_abandoned_upload_is_cancelled(gcs, storage, monkeypatch):
    monkeypatch.setattr(_GcsUpload, "part_bytes", 256 << 10)
    with pytest.raises(KeyError), storage.writer("gs://b/f") as file:
        file.write(bytes(1 << 20))
        assert gcs.sessions
        raise KeyError
    assert not gcs.sessions and not gcs.objects


def test_an_appender_does_not_overwrite_another(gcs, storage):
    def intrude(request):
        if request.method == "PUT":
            gcs.before = None
            gcs.put("log", b"ab")

    gcs.before = intrude
    with storage.writer(gcs.put("log", b"a"), append=True) as file:
        file.write(b"c")
    assert gcs.objects["log"].data == b"abc"


def test_a_refusal_carries_the_stores_explanation(gcs):
    with pytest.raises(PermissionError, match=r"Invalid Credentials.*gs://b/f"):
        small_blocks({**gcs.options, "token": "anon"}).stat("gs://b/f")


def test_the_requester_can_pay(gcs):
    storage = small_blocks({**gcs.options, "requester_pays": "my-project"})
    storage.read_bytes(gcs.put("f", DATA))
    assert {request.query["userProject"] for request in gcs.log} == {"my-project"}


def test_two_endpoints_with_one_bucket_name_do_not_collide(gcs, storage):
    with Gcs() as other:
        assert storage.read_bytes(gcs.put("f", b"one")) == b"one"
        assert small_blocks(other.options).read_bytes(other.put("f", b"two")) == b"two"


def test_the_emulator_variable_is_honoured(on_gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", on_gcs.options["endpoint_url"])
    on_gcs.put("f", b"found")
    assert Storage(None, {"token": "anon"}).read_bytes(on_gcs.at("f").replace("gs:", "gcs:")) == b"found"


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [("gs://b/f", "gcsfs", "gcs"), ("az://c/f", "adlfs", "azure"), ("hf://a/b/f", "huggingface_hub", "hf")],
)
def test_a_missing_package_names_its_extra(monkeypatch, url, module, extra):
    for name in [module, *(name for name in sys.modules if name.startswith(module + "."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"tfio\[{extra}\]"):
        Storage(None, {"unused": extra}).stat(url)
