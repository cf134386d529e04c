"""Compares the cache with a plain model: a dictionary of versions, and a set of blocks that may be cached."""

import shutil
import tempfile

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.cache.support import BLOCK, ON_DISK, Clock, Origin, assert_accounts_match
from tfio_cache import BlockCache

MAX_AGE = 10
names = st.sampled_from("ab")
offsets = st.sampled_from([0, 0, 1, BLOCK - 1, BLOCK, 3 * BLOCK, 5 * BLOCK, 6 * BLOCK])
sizes = st.sampled_from([6 * BLOCK, 2 * BLOCK, BLOCK, 1, 0])


class CacheMachine(RuleBasedStateMachine):
    @initialize(memory=st.sampled_from([100, 2, 0]), disk=st.sampled_from([100, 3, 0]))
    def start(self, memory, disk):
        self.folder, self.clock = tempfile.mkdtemp(), Clock()
        sizes = {"memory_bytes": memory * BLOCK, "disk_bytes": disk * ON_DISK, "block_bytes": BLOCK}
        # Two caches on one folder stand for two processes.
        self.caches = [
            BlockCache(self.folder, max_age=MAX_AGE, clock=self.clock, **sizes)
            for _ in range(2 if disk else 1)
        ]
        self.roomy = disk == 100
        self.versions = 0
        self.current = {}
        self.fetched_at = {}  # By (name, signature, block index).
        self.handles = []
        for name in "ab":
            self.overwrite(name, 5 * BLOCK)

    def teardown(self):
        for file, _ in getattr(self, "handles", []):
            file.close()
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder, ignore_errors=True)

    def forget(self, condition):
        self.fetched_at = {key: at for key, at in self.fetched_at.items() if not condition(key[0])}

    def read_and_record(self, file, origin, offset, size):
        """The blocks that the read touched, and those that it fetched."""
        origin.calls.clear()
        assert file.read(offset, size) == origin.data[offset : offset + size]
        for cache in self.caches:
            cache.finish()
        key = (file.version.filename, file.version.signature)
        fetched = {
            (*key, at // BLOCK) for start, length in origin.calls for at in range(start, start + length)
        }
        self.fetched_at.update(dict.fromkeys(fetched, self.clock.now))
        return {(*key, at // BLOCK) for at in range(offset, min(offset + size, file.size))}, fetched

    @rule(name=names, size=st.sampled_from([5 * BLOCK] * 4 + [0, 1, BLOCK, 5 * BLOCK + 3]))
    def overwrite(self, name, size):
        self.versions += 1
        self.current[name] = (str(self.versions), Origin(size, self.versions))

    @rule(name=names, offset=offsets, size=sizes, which=st.integers(0, 1))
    def read(self, name, offset, size, which):
        signature, origin = self.current[name]
        young = {key for key, at in self.fetched_at.items() if self.clock.now - at <= MAX_AGE}
        all_young = all(key in young for key in self.fetched_at if key[0] == name)
        with origin.open(self.caches[which % len(self.caches)], name, signature) as file:
            touched, fetched = self.read_and_record(file, origin, offset, size)
        assert touched - young <= fetched <= touched
        if self.roomy and all_young and self.clock.now <= MAX_AGE:
            assert fetched == touched - young

    @rule(name=names)
    def keep_open(self, name):
        signature, origin = self.current[name]
        self.handles.append((origin.open(self.caches[0], name, signature, fresh=False), origin))

    @precondition(lambda self: self.handles)
    @rule(which=st.integers(0, 9), offset=offsets, size=sizes)
    def read_an_open_file(self, which, offset, size):
        self.read_and_record(*self.handles[which % len(self.handles)], offset, size)

    @rule(name=names)
    def remove(self, name):
        self.caches[-1].remove_file(name)
        self.forget(lambda other: other == name)

    @rule()
    def flush(self):
        self.caches[-1].flush()
        self.forget(lambda _: True)

    @rule(seconds=st.sampled_from([1, MAX_AGE, MAX_AGE + 1]), prune=st.booleans())
    def pass_time(self, seconds, prune):
        self.clock.now += seconds
        if prune:
            self.caches[0].prune()

    @invariant()
    def stays_within_its_limits(self):
        cache = self.caches[0]
        assert cache.memory.used_bytes <= cache.memory.limit_bytes
        if cache.disk:
            assert_accounts_match(cache, self.folder)
            assert cache.disk.usage().used_bytes <= cache.disk.usage().limit_bytes


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(
    max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
