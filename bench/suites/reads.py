"""Reading one large remote file through the cache."""

from __future__ import annotations

import os
import random
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any
from unittest import mock

from bench.harness import Bench, call, generated, resident_mib, scratch, start, timed, upload, wake_memory
from bench.store import Store, self_signed

MIB = 1 << 20
SIZE = 512 * MIB


def drain(file: IO[bytes], chunk_bytes: int = MIB) -> None:
    buffer = bytearray(chunk_bytes)
    total = 0
    with file:
        while found := file.readinto(buffer):
            total += found
    assert total == SIZE


def opener(who: str, url: str) -> Callable[[], IO[bytes]]:
    """Imports a contender and connects it, so that only reading is timed. Closing is timed too."""
    small = url.rpartition("/")[0] + "/small"
    if who == "plain file":
        return lambda: open(url, "rb")
    if who == "tfio":
        import tfio

        tfio.open(small).read()
        return lambda: tfio.open(url)
    if who == "s3torchconnector":
        return crt_opener(url, small)
    import fsspec

    options: dict[str, Any] = {"cache_storage": os.environ["TFIO_CACHE_DIRECTORY"]}
    fs = (
        fsspec.filesystem("simplecache", target_protocol="s3", **options)
        if who == "simplecache"
        else fsspec.filesystem("s3")
    )
    fs.cat_file(small)
    return lambda: fs.open(url, **({} if who == "simplecache" else {"cache_type": "adaptive"}))


def crt_opener(url: str, small: str) -> Callable[[], IO[bytes]]:
    from s3torchconnectorclient._mountpoint_s3_client import MountpointS3Client

    client = MountpointS3Client(
        region="us-east-1", endpoint=os.environ["AWS_ENDPOINT_URL"], force_path_style=True
    )

    class Parts:
        """Hands over the client's parts without the copy that the connector's own reader adds."""

        def __init__(self, url: str) -> None:
            self.parts = client.get_object(*url.removeprefix("s3://").split("/", 1))

        def __enter__(self) -> None: ...

        def __exit__(self, *_: object) -> None: ...

        def readinto(self, _: bytearray) -> int:
            return len(next(self.parts, b""))

    Parts(small).readinto(bytearray())
    return lambda: Parts(url)


def in_order(who: str, url: str, chunk_bytes: int = MIB) -> float:
    open_file = opener(who, url)
    wake_memory()
    return SIZE / 1e6 / timed(lambda: drain(open_file(), chunk_bytes))


def beside_a_busy_thread(who: str, url: str) -> float:
    def spin() -> None:
        while True:
            pass

    open_file = opener(who, url)
    wake_memory()
    threading.Thread(target=spin, daemon=True).start()
    return SIZE / 1e6 / timed(lambda: drain(open_file(), 8 * MIB))


def at_random(who: str, url: str) -> float:
    offsets = [4096 * page for page in random.Random(0).choices(range(SIZE // 4096), k=100_000)]

    def read_all() -> None:
        for offset in offsets:
            file.seek(offset)
            file.read(4096)

    with opener(who, url)() as file:
        return timed(read_all) / len(offsets) * 1e6


def digest(url: str) -> int:
    import xxhash

    import tfio

    total = xxhash.xxh3_64()
    with tfio.open(url) if url.startswith("s3:") else open(url, "rb") as file:
        while chunk := file.read(MIB):
            total.update(chunk)
    return total.intdigest()


def memory_growth(urls: list[str]) -> float:
    import tfio

    opener("tfio", urls[0])
    before = resident_mib("VmRSS")
    for url in urls:
        drain(tfio.open(url))
    return resident_mib("VmHWM") - before


def big_file() -> Path:
    def make(folder: Path) -> None:
        with open(folder / "big", "wb") as file:
            for _ in range(SIZE // MIB):
                file.write(os.urandom(MIB))

    return generated("big", make) / "big"


def run(bench: Bench) -> None:
    path = big_file()
    url = upload(bench.store, path, "reads/big")
    bench.store.put("reads/small", b"small")

    def cold(*names: str, work: Callable[..., float] = in_order) -> dict[str, Callable[[], float]]:
        return {name: lambda name=name: bench.cold(work, name, url) for name in ("tfio", *names)}

    bench.compare(
        "Remote 512 MiB, cold, in order: fsspec", "MB/s", cold("simplecache", "s3fs adaptive"), bar=2
    )
    bench.compare("Remote 512 MiB, cold, in order: CRT client", "MB/s", cold("s3torchconnector"), bar=1.2)

    with bench.new_cache() as env, scratch() as folder:
        # The plain file is written now, as the blocks are, so that both sit in the page cache alike.
        call(in_order, "tfio", url, env=env)
        wake_memory()
        plain = shutil.copy(path, folder)

        def warm(work: Callable[..., float], *args: int) -> dict[str, Callable[[], float]]:
            return {
                "tfio": lambda: call(work, "tfio", url, *args, env=env),
                "plain file": lambda: call(work, "plain file", plain, *args),
            }

        work, note = (
            "Remote 512 MiB, warm, new process",
            "Includes the 20 ms that the open waits for the signature",
        )
        bench.compare(f"{work}, 1 MiB reads", "MB/s", warm(in_order), bar=0.5, note=note)
        bench.compare(f"{work}, 16 MiB reads", "MB/s", warm(in_order, 16 * MIB), bar=0.5)
        bench.compare("Warm random 4 KiB reads over 512 MiB", "µs", warm(at_random), better="lower", bar=0.2)

    for milliseconds in (1, 150):
        with mock.patch.object(bench.store, "latency_seconds", milliseconds / 1000):
            work = f"Remote 512 MiB, cold, in order, {milliseconds} ms to first byte"
            bench.compare(work, "MB/s", cold("s3torchconnector"))

    with scratch() as folder:
        context, certificate = self_signed(folder)
        with Store(tls=context) as secure:
            upload(secure, path, "reads/big")
            secure.put("reads/small", b"small")
            trust = {
                "AWS_ENDPOINT_URL": secure.endpoint,
                "AWS_CA_BUNDLE": certificate,
                "SSL_CERT_FILE": certificate,
            }
            with mock.patch.dict(os.environ, trust):
                note = "The store's own encryption shares the cores"
                bench.compare(
                    "Remote 512 MiB, cold, in order, over TLS",
                    "MB/s",
                    cold("s3torchconnector", "simplecache"),
                    note=note,
                )
                bench.compare(
                    "Remote 512 MiB, cold, 8 MiB reads, over TLS, beside a thread that only runs Python",
                    "MB/s",
                    cold("s3torchconnector", work=beside_a_busy_thread),
                )

    def shared() -> float:
        before = bench.store.counts["bytes_sent"]
        with bench.new_cache() as env:
            digests = {result() for result in [start(digest, url, env=env) for _ in range(4)]}
        assert digests == {digest(str(path))}
        return (bench.store.counts["bytes_sent"] - before) / SIZE

    bench.compare("4 processes read one cold file", "× its bytes", {"tfio": shared}, better="lower", bar=1.02)

    urls = [upload(bench.store, path, f"reads/big-{number}") for number in range(10)]
    growth = {"tfio": lambda: bench.cold(memory_growth, urls)}
    bench.compare("Memory growth while streaming 5 GiB", "MiB", growth, better="lower", bar=612)
