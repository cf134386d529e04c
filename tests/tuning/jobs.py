"""Small jobs that read through a cache of their own, in three unlike ways."""

import random

from tfio_cache import BlockCache, Scan

KIB = 1 << 10


def opened(cache, name, size, **options):
    return cache.open(name, "v", size, lambda _, size: bytes(size), **options)


def epochs(cache):
    rng, scan = random.Random(0), Scan("data")
    for _ in range(4):
        for shard in rng.sample(range(16), 16):
            with opened(cache, f"shard-{shard}", 256 * KIB, scan=scan) as file:
                file.streaming = True
                file.prefetch(0, file.size)
                for offset in range(0, file.size, 24 * KIB):
                    file.read(offset, 24 * KIB)


def skewed(cache, reads=800):
    rng = random.Random(0)
    pages = rng.sample(range(1024), 1024)
    with opened(cache, "table", 4096 * KIB) as file:
        for page in rng.choices(pages, [1 / rank for rank in range(1, 1025)], k=reads):
            file.read(4 * KIB * page, 4 * KIB)
            file.loader.wait_for_writes()


def columns(cache):
    for chosen in ([3, 30], [3, 17], [3, 30]):
        for shard in range(4):
            with opened(cache, f"part-{shard}", 4000 * KIB) as file:
                ranges = [
                    ((50 * group + column) * 10 * KIB, 10 * KIB) for group in range(8) for column in chosen
                ]
                file.read(file.size - KIB, KIB)
                for offset, size in ranges:
                    file.prefetch(offset, size)
                for offset, size in ranges:
                    file.read(offset, size)


def run(job, folder, **settings):
    cache = BlockCache(folder, **settings)
    job(cache)
    cache.finish()
    return cache.stats()
