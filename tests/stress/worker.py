"""One process of the stress run: threads that read at random and check every byte."""

import faulthandler
import functools
import logging
import mmap
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import tfio
import tfio_cache.buffers
import tfio_cache.file

OBJECTS = 12
OBJECT_BYTES = 1_500_000
THREADS = 3
HANG_SECONDS = 60
STOP, READS, CHANGES, FORKS = range(OBJECTS, OBJECTS + 4)
"""Slots of the board, after each object's current version. Counts may lose an update."""


def open_board(folder):
    """Numbers that all the processes of a run share."""
    with open(Path(folder) / "board", "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


@functools.lru_cache(64)
def version_bytes(version):
    return random.Random(version).randbytes(OBJECT_BYTES)


def fail():
    traceback.print_exc()
    os._exit(1)


def difference(data, version, offset, size):
    """Where wrong bytes are, and where they come from: such a failure is hard to repeat."""
    wanted = version_bytes(version)[offset : offset + size]
    wrong = [at for at, pair in enumerate(zip(data, wanted, strict=False)) if pair[0] != pair[1]]
    text = f"{len(data)} bytes for {len(wanted)} at {offset} of version {version}"
    if not wrong:
        return text
    sample = data[wrong[0] : wrong[0] + 16]
    homes = {other: version_bytes(other).find(sample) for other in range(max(1, version - 60), version + 30)}
    found = {other: at for other, at in homes.items() if at >= 0}
    return f"{text}: wrong from {offset + wrong[0]} to {offset + wrong[-1]}, {sample.hex()}, found in {found}"


def read_some(file, rng, board, least_version):
    for _ in range(rng.choice([1, 3, 20])):
        if rng.random() < 0.6:
            nearby = max(0, file.tell() + rng.randint(-100_000, 70_000))
            file.seek(rng.choice([nearby, rng.randrange(OBJECT_BYTES)]))
        offset, size = file.tell(), rng.choice([1, 4096, 70_000, 400_000, OBJECT_BYTES])
        try:
            data = file.read(size)
        except tfio.FileChangedError:
            board[CHANGES] += 1
            return
        except ConnectionError as error:
            assert "gave up after" in str(error)
            return
        version = int(file.raw.source.entry.signature)
        assert version >= least_version, f"opened version {version}, though {least_version} was there"
        assert version == file.__dict__.setdefault("first_version", version), "moved to another version"
        assert data == version_bytes(version)[offset : offset + size], difference(data, version, offset, size)
        board[READS] += 1


def read_in_a_fork(file, rng, board, least_version):
    board[FORKS] += 1
    if not (child := os.fork()):
        signal.alarm(HANG_SECONDS)
        try:
            read_some(file, rng, board, least_version)
        except BaseException:
            fail()
        os._exit(0)
    read_some(file, rng, board, least_version)
    assert os.waitpid(child, 0)[1] == 0, "a forked child failed or hung"


def work(rng, board, beats, number):
    try:
        while not board[STOP]:
            key = rng.randrange(OBJECTS)
            least_version = board[key]
            with tfio.open(f"s3://stress/{key}") as file:
                (read_in_a_fork if rng.random() < 0.02 else read_some)(file, rng, board, least_version)
            beats[number] = time.monotonic()
    except BaseException:
        fail()


def main(folder, seed):
    logging.getLogger("tfio").setLevel(logging.ERROR)
    # So that these small blocks get pooled memory and shared copying, as those of the default size do.
    tfio_cache.buffers._LEAST_MAPPED_BYTES, tfio_cache.file._SHARED_COPY_BYTES = 16 << 10, 200_000
    board, beats = open_board(folder), [time.monotonic()] * THREADS
    threads = [
        threading.Thread(target=work, args=(random.Random(f"{seed} {number}"), board, beats, number))
        for number in range(THREADS)
    ]
    for thread in threads:
        thread.start()
    while alive := [number for number, thread in enumerate(threads) if thread.is_alive()]:
        threads[alive[0]].join(1)
        if time.monotonic() - min(beats[number] for number in alive) > HANG_SECONDS:
            faulthandler.dump_traceback()
            os._exit(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
