"""How a stream of writes is cut into an upload's parts."""

import random
from types import SimpleNamespace

import pytest

from tfio.fs import parts
from tfio.fs.backends.upload import Upload

UNIT = 16


class Recorder(Upload):
    part_bytes = UNIT

    def __init__(self, parallel):
        super().__init__("memory://f", False)
        self.parallel, self.parts, self.committed = parallel, {}, None

    def send(self, index, data):
        self.parts[index] = bytes(data)

    def commit(self):
        self.committed = [self.parts[index] for index in range(len(self.parts))]

    def abort(self):
        pass


@pytest.mark.parametrize("parallel", [False, True])
def test_any_writes_arrive_in_order_also_where_the_parts_grow(monkeypatch, parallel):
    monkeypatch.setattr(parts, "_EVEN_PARTS", 4)
    monkeypatch.setattr(parts, "_PARTS_PER_DOUBLING", 3)
    rng = random.Random(0)
    for _ in range(1000):
        upload, written = Recorder(parallel), []
        stream = parts.PartStream(upload, SimpleNamespace(readahead=4 * UNIT, connections=3))
        for _ in range(rng.randrange(15)):
            written.append(rng.randbytes(rng.choice([0, UNIT, 2 * UNIT, int(2 ** rng.uniform(0, 7))])))
            stream.write(memoryview(written[-1]), borrow=rng.random() < 0.5)
        stream.commit()
        assert b"".join(upload.committed) == b"".join(written)
        sizes = [len(part) for part in upload.committed[:-1]]
        assert sizes == [parts.part_size(index, UNIT) for index in range(len(sizes))]


def test_ten_thousand_parts_hold_the_largest_object():
    sizes = [parts.part_size(index, 8 << 20) for index in range(10_000)]
    assert sum(sizes) >= 5 << 40 and max(sizes) <= 5 << 30
