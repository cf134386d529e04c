"""What is particular to Azure, on Azurite."""

import gzip

import pytest

import tfio
from tests.backends.helpers import payload, small_blocks
from tfio.fs.backends.azure import AzureBackend
from tfio.fs.retry import TransientError


def test_the_account_is_found_in_the_environment(on_azure, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", on_azure.options["connection_string"])
    on_azure.put("d/f", b"found")
    container = on_azure.url.removeprefix("az://")
    for root in (f"abfs://{container}", f"abfss://{container}@tfiotest.dfs.core.windows.net"):
        assert tfio.gfile.glob(f"{root}/d/*") == [f"{root}/d/f"]
        assert small_blocks().read_bytes(f"{root}/d/f") == b"found"


def test_a_url_for_another_account_is_refused(on_azure):
    with pytest.raises(tfio.ConfigError, match="other is named"):
        on_azure.storage.stat(f"{on_azure.url}@other.dfs.core.windows.net/f")


def test_a_missing_account_says_what_to_set():
    with pytest.raises(tfio.ConfigError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        small_blocks({"anon": True}).stat("az://c/f")


def test_an_encoded_blob_is_read_as_it_is_stored(on_azure):
    from azure.storage.blob import ContentSettings

    stored = gzip.compress(payload(200_000))
    on_azure.put("f.gz", stored, content_settings=ContentSettings(content_encoding="gzip"))
    assert on_azure.storage.read_bytes(on_azure.at("f.gz")) == stored


def test_the_folders_of_a_hierarchical_namespace_are_folders(on_azure):
    for folder in ("d", "d/empty"):
        on_azure.put(folder, b"", metadata={"hdi_isfolder": "true"})
    on_azure.put("d/f", b"x")
    storage = on_azure.storage
    assert [(entry.name, entry.is_dir) for entry in storage.listing(on_azure.url)] == [("d", True)]
    assert [entry.name for entry in storage.listing(on_azure.url, recursive=True)] == ["f"]
    assert storage.stat(on_azure.at("d/empty")).is_dir
    storage.remove_tree(on_azure.at("d"))
    assert storage.listing(on_azure.url) == []


def test_an_exclusive_write_whose_reply_was_lost_succeeds(on_azure, monkeypatch):
    call, calls = AzureBackend.call, []

    def losing_the_first_reply(*arguments, **keywords):
        calls.append(None)
        result = call(*arguments, **keywords)
        if len(calls) == 1:
            raise TransientError("lost")
        return result

    monkeypatch.setattr(AzureBackend, "call", losing_the_first_reply)
    on_azure.storage.write_bytes(on_azure.at("f"), b"mine", exclusive=True)
    assert on_azure.get("f") == b"mine"
    assert len(calls) == 3


def test_containers_are_listed_made_and_removed(on_azure):
    storage, url = on_azure.storage, on_azure.url + "x"
    storage.makedirs(url)
    assert url in [entry.url for entry in storage.listing("az://")]
    storage.remove_folder(url)
    assert not storage.exists(url)
