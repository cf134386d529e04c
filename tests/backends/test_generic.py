"""Protocols that tfio knows only through fsspec, and what it adds for SFTP."""

import os
import time
import zipfile
from pathlib import Path

import fsspec
import paramiko
import pytest

import tfio
from tests.backends import sftp
from tests.backends.helpers import BLOCK, payload, small_blocks

DATA = payload(3 * BLOCK)


def test_two_writes_in_one_second_are_told_apart(on_sftp):
    def write(data):
        path.write_bytes(data)
        os.utime(path, (now, now))

    path, now, storage = on_sftp.folder / "f", time.time() + 5, on_sftp.storage
    write(DATA)
    with storage.reader(on_sftp.at("f")) as file:
        assert file.read(5) == DATA[:5]
        write(DATA[::-1])
        assert file.read() == DATA[5:]
    assert storage.read_bytes(on_sftp.at("f")) == DATA[::-1]


def test_the_login_may_be_given_as_options(on_sftp):
    on_sftp.put("d/f", DATA)
    options = {"username": sftp.USER, "password": sftp.PASSWORD, "port": on_sftp.port}
    path = f"/{on_sftp.folder.name}/d"
    for root, more in (("ssh://127.0.0.1", {}), ("sftp://", {"host": "127.0.0.1"})):
        [entry] = small_blocks(options | more).listing(root + path)
        assert (entry.url, small_blocks(options | more).read_bytes(entry)) == (f"{root}{path}/f", DATA)


def test_a_lost_connection_is_made_again(on_sftp):
    storage = on_sftp.storage
    on_sftp.put("f", DATA)
    with storage.source(on_sftp.at("f")) as source:
        source.read(0, 1)
        backend = storage.resolve(on_sftp.url)[0]
        for fs in (backend.fs, *backend._idle):
            fs.client.close()
        assert source.read(0, len(DATA)) == DATA
    assert storage.exists(on_sftp.at("f"))


def test_a_host_whose_key_has_changed_is_refused(on_sftp):
    known = Path.home() / ".ssh" / "known_hosts"
    known.parent.mkdir()

    def trust(key):
        known.write_text(f"[127.0.0.1]:{on_sftp.port} {key.get_name()} {key.get_base64()}\n")

    storage = small_blocks({"banner_timeout": 30})  # An option of its own makes a connection of its own.
    trust(paramiko.ECDSAKey.generate())
    with pytest.raises(PermissionError, match="known_hosts"):
        storage.stat(on_sftp.url)
    trust(paramiko.ECDSAKey.from_private_key_file(on_sftp.key_file))
    assert storage.stat(on_sftp.url).is_dir


def test_links_are_read_but_not_followed_by_a_removal(on_sftp):
    storage = on_sftp.storage
    on_sftp.put("kept/f", b"kept")
    on_sftp.put("d/own", b"own")
    (on_sftp.folder / "d/file").symlink_to("../kept/f")
    (on_sftp.folder / "d/folder").symlink_to("../kept")
    assert [storage.read_bytes(e) for e in storage.listing(on_sftp.at("d"), recursive=True)] == [
        b"kept",
        b"own",
    ]
    storage.remove_tree(on_sftp.at("d"))
    assert (os.listdir(on_sftp.folder), on_sftp.get("kept/f")) == (["kept"], b"kept")


def test_a_replaced_file_keeps_its_permissions(on_sftp):
    on_sftp.put("f", b"old")
    (on_sftp.folder / "f").chmod(0o600)
    on_sftp.storage.write_bytes(on_sftp.at("f"), b"new")
    assert (on_sftp.folder / "f").stat().st_mode & 0o777 == 0o600


def test_files_without_a_validator_are_read_and_do_not_collide(tmp_path):
    for name in ("one", "two"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("d/f", name)
        storage = small_blocks({"fo": str(tmp_path / name)})
        assert [storage.read_bytes(entry) for entry in storage.glob("zip://d/*")] == [name.encode()]


def test_fsspec_can_chain_another_protocol_onto_tfio(store):
    with fsspec.open("tfio::s3://b/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.csv", "inside")
    with fsspec.open("zip://a.csv::tfio::s3://b/a.zip") as file:
        assert file.read() == b"inside"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("nosuch://a/b", "No file system is known for nosuch://"),
        ("simplecache::s3://b/f", "chained URL"),
        ("zip://f::s3://b/f.zip", "chained URL"),
        ("sftp://user@127.0.0.1:port/f", "host or port is not valid"),
    ],
)
def test_a_url_that_cannot_work_says_why(url, message):
    with pytest.raises(OSError, match=message):
        tfio.open(url)
