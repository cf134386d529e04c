"""What is particular to the Hugging Face Hub, on a stand-in."""

from pathlib import Path

import pytest

import tfio
from tests.backends.helpers import BLOCK, forget_memory, payload, small_blocks
from tests.backends.hub import TOKEN
from tests.backends.mock import Response

DATA = payload(4 * BLOCK)


def test_a_large_file_is_resolved_once_and_read_from_the_cdn_without_the_token(hub, on_hub):
    on_hub.put("f", DATA)
    with on_hub.storage.source(on_hub.at("f")) as source:
        assert b"".join(source.read(index * BLOCK, BLOCK) for index in range(4)) == DATA
    assert len(hub.log) == 1
    assert [request.headers["Authorization"] for request in hub.cdn.log] == [None] * 4


def test_a_link_that_has_expired_is_renewed(hub, on_hub):
    on_hub.put("f", DATA)
    with on_hub.storage.source(on_hub.at("f")) as source:
        hub.cdn.signature += "x"
        assert source.read(0, BLOCK) == DATA[:BLOCK]
        hub.cdn.signature += "x"
        on_hub.put("f", DATA[::-1])
        with pytest.raises(tfio.FileChangedError):
            source.read(BLOCK, BLOCK)


def test_a_small_file_that_changes_after_the_stat_is_noticed(on_hub):
    on_hub.put("f", b"one")
    entry = on_hub.storage.stat(on_hub.at("f"))
    on_hub.put("f", b"two")
    with pytest.raises(tfio.FileChangedError):
        on_hub.storage.read_bytes(entry)


def test_a_commit_that_leaves_a_file_alone_keeps_its_blocks(on_hub):
    storage = on_hub.storage
    on_hub.put("f", DATA)
    storage.read_bytes(on_hub.at("f"))
    on_hub.put("README.md", b"new")
    forget_memory(storage)
    assert storage.read_bytes(on_hub.at("f")) == DATA
    assert storage.cache.stats().bytes_fetched == 0


def test_revisions_and_model_repositories(hub, on_hub):
    first = hub.commit("owner/model", {"w/f": b"first"}, "models")
    hub.commit("owner/model", {"w/f": b"second"}, "models")
    hub.commit("owner/model", {"w/f": b"proposed"}, "models", "refs/pr/1")
    for at, data in (
        ("", b"second"),
        (f"@{first}", b"first"),
        ("@refs/pr/1", b"proposed"),
        ("@refs%2Fpr%2F1", b"proposed"),
    ):
        [entry] = on_hub.storage.glob(f"hf://owner/model{at}/w/*")
        assert (entry.url, on_hub.storage.read_bytes(entry)) == (f"hf://owner/model{at}/w/f", data)


@pytest.mark.parametrize("data", [b"small", DATA], ids=["small", "large"])
def test_a_renamed_repository_is_followed(hub, on_hub, data):
    on_hub.put("f", data)
    hub.renamed["owner/former"] = on_hub.repo
    assert on_hub.storage.read_bytes("hf://datasets/owner/former/f") == data


def test_a_cdn_that_ignores_ranges_sends_the_file_once(hub, on_hub):
    on_hub.put("f", DATA)
    hub.cdn.before = lambda request: request.headers.replace_header("Range", "")
    with on_hub.storage.source(on_hub.at("f")) as source:
        assert [source.read(index * BLOCK, 9) for index in (3, 1)] == [
            DATA[3 * BLOCK :][:9],
            DATA[BLOCK:][:9],
        ]
    assert len(hub.cdn.log) == 1


def test_the_token_is_found_in_the_environment(hub, on_hub, monkeypatch):
    on_hub.put("f", b"private")
    with pytest.raises(FileNotFoundError, match="or it is private"):
        small_blocks({"endpoint": hub.url, "token": False}).stat(on_hub.at("f"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert small_blocks({"endpoint": hub.url}).read_bytes(on_hub.at("f")) == b"private"


def test_proxy_variables_apply(on_hub, site, monkeypatch):
    on_hub.put("f", DATA)
    entry = on_hub.storage.stat(on_hub.at("f"))
    monkeypatch.setenv("http_proxy", site.url)
    monkeypatch.setenv("no_proxy", "")
    site.before = lambda request: Response(407)
    with pytest.raises(PermissionError, match="407"):
        small_blocks({**on_hub.options, "max_workers": 1}).read_bytes(entry)
    assert site.log[0].target.startswith(on_hub.options["endpoint"])


def test_a_url_without_a_repository_shows_the_form(on_hub):
    with pytest.raises(OSError, match="OWNER/NAME"):
        on_hub.storage.stat("hf://gpt2")


def test_an_exclusive_write_loses_to_a_commit_that_comes_just_before_it(hub, on_hub):
    def intrude(request):
        if "/commit/" in request.path:
            hub.before = None
            on_hub.put("f", b"theirs")

    hub.before = intrude
    with pytest.raises(FileExistsError):
        on_hub.storage.write_bytes(on_hub.at("f"), b"mine", exclusive=True)
    assert on_hub.get("f") == b"theirs"


def test_an_append_whose_reply_was_lost_is_made_once(hub, on_hub):
    on_hub.put("log", b"a")
    lost = iter([Response(503)])
    hub.after = lambda request, _: "/commit/" in request.path and next(lost, None)
    with on_hub.storage.writer(on_hub.at("log"), append=True) as file:
        file.write(b"b")
    assert (on_hub.get("log"), next(lost, None)) == (b"ab", None)


def test_a_folder_is_removed_in_one_commit(hub, on_hub):
    for number in range(5):
        on_hub.put(f"d/{number}", b"x")
    on_hub.storage.remove_tree(on_hub.at("d"))
    assert len([request for request in hub.log if "/commit/" in request.path]) == 1
    assert on_hub.storage.listing(on_hub.url) == []


def test_buckets(hub, on_hub, monkeypatch):
    def batch(api, bucket, add=(), delete=()):
        """The real one speaks the Xet protocol, which the stand-in does not."""
        added = {path: data if isinstance(data, bytes) else Path(data).read_bytes() for data, path in add}
        hub.commit(bucket, added | dict.fromkeys(delete), "buckets")

    monkeypatch.setattr("huggingface_hub.HfApi.batch_bucket_files", batch)
    hub.commit("owner/bucket", {"d/a": DATA, "d2/b": b"x"}, "buckets")
    storage, folder = on_hub.storage, "hf://buckets/owner/bucket/d"
    storage.write_bytes(f"{folder}/new", b"new")
    assert [storage.read_bytes(entry) for entry in storage.listing(folder)] == [DATA, b"new"]
    storage.remove(f"{folder}/a")
    assert storage.listing(folder) == [storage.stat(f"{folder}/new")]


def test_a_file_is_not_moved_onto_another_spelling_of_itself(on_hub):
    on_hub.put("f", b"data")
    with pytest.raises(OSError, match="are the same"):
        on_hub.storage.move(on_hub.at("f"), f"{on_hub.url}@main/f")
    assert on_hub.get("f") == b"data"
