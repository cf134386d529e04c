"""A block cache shared by the threads and processes of one host. It knows no URL or file format.

cache = BlockCache(directory="/mnt/nvme")
with cache.open("name", signature, size, fetch) as file:
    file.read(offset, 4096)
"""

from tfio_cache.buffers import Sink, StreamingFetch
from tfio_cache.cache import BlockCache
from tfio_cache.expiring import ExpiringLRUCache
from tfio_cache.file import CachedFile
from tfio_cache.keys import NEVER, Fetch, Scan, ShortFetchError
from tfio_cache.stats import Stats

__all__ = [
    "NEVER",
    "BlockCache",
    "CachedFile",
    "ExpiringLRUCache",
    "Fetch",
    "Scan",
    "ShortFetchError",
    "Sink",
    "Stats",
    "StreamingFetch",
]
