"""Hypothesis builds files from each format's own parts, where `fuzzing` damages sound ones."""

import json
import math
import struct

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.checkpoint import fuzzing
from tests.checkpoint.fuzzing import data_only, pickled_tensor, text, torch_archive
from tfio.checkpoint.dtypes import FROM_SAFETENSORS
from tfio.checkpoint.formats import leveldb, tensorflow
from tfio.crc32c import masked_crc32c

SMALL = st.integers(0, 4)
INT64 = st.one_of(SMALL, SMALL, st.integers(-(2**63), 2**63 - 1))
NUMBERS = st.one_of(SMALL, SMALL, st.sampled_from(fuzzing.EDGES), st.integers())
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def safetensors_header(draw):
    header, end = {}, 0
    for name in draw(st.lists(st.text(max_size=2) | st.just("__metadata__"), max_size=3)):
        code, shape = draw(st.sampled_from(list(FROM_SAFETENSORS))), draw(st.lists(SMALL, max_size=3))
        start, end = end, end + FROM_SAFETENSORS[code].itemsize * math.prod(shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
        if field := draw(st.sampled_from([None, None, *header[name]])):
            header[name][field] = draw(JSON | st.lists(NUMBERS, max_size=3))
    encoded = json.dumps(header).encode()
    return {"m.safetensors": struct.pack("<Q", len(encoded)) + encoded + bytes(end)}


@st.composite
def tensorflow_index(draw):
    entries, data = fuzzing.bundle()
    extents = st.lists(st.fixed_dictionaries({}, optional={"start": INT64, "length": INT64}), max_size=3)
    shapes = st.lists(st.fixed_dictionaries({"size": INT64}), max_size=3)
    fields = {
        "dtype": st.integers(-1, 35),
        "shape": shapes.map(lambda dims: tensorflow._Shape(dim=dims).SerializeToString()),
        "shard_id": st.integers(-1, 1),
        "offset": INT64,
        "size": INT64,
        "slices": st.lists(st.fixed_dictionaries({"extent": extents}), max_size=2),
    }
    for key in draw(st.lists(st.sampled_from(sorted(entries)[1:]), max_size=2)):
        entry = tensorflow._Entry.FromString(entries[key])
        for name in draw(st.lists(st.sampled_from(list(fields)), max_size=3)):
            entry.ClearField(name)
            entry.MergeFrom(tensorflow._Entry(**{name: draw(fields[name])}))
        entry.crc32c = masked_crc32c(data[entry.offset : entry.offset + entry.size])
        entries[key] = entry.SerializeToString()
    return {"m.index": leveldb.build_table(entries.items()), "m.data-00000-of-00001": data}


KNOWN = [
    *(f"torch._utils _rebuild_{name}" for name in ("tensor_v2", "tensor_v3", "parameter")),
    *("torch._tensor _rebuild_from_type_v2", "torch Size", "torch FloatStorage", "torch float16"),
    *("collections OrderedDict", "builtins set", "_codecs encode", "torch.nn Module"),
]
NAMES = st.sampled_from([b"c%s\n" % name.replace(" ", "\n").encode() for name in KNOWN])
WORDS = st.sampled_from(["0", "a", "latin1", "storage", "_modules", "_buffers"]).map(text)
LAYOUTS = st.integers(0, 3).flatmap(lambda n: st.tuples(NUMBERS, *[st.tuples(*[NUMBERS] * n)] * 2))


def _containers(inner):
    some = st.lists(inner, max_size=4).map(b"".join)
    pairs = st.lists(st.tuples(WORDS | inner, inner).map(b"".join), max_size=3).map(b"".join)
    forms = {
        b"(%bt": [some],
        b"](%be": [some],
        b"}(%bu": [pairs],
        b"%bQ": [inner],
        b"%bq\0": [inner],
        b"%b(%btR": [NAMES, some],
        b"%b)\x81}(%bub": [NAMES, pairs],
    }
    return st.one_of([st.tuples(*parts).map(form.__mod__) for form, parts in forms.items()])


PICKLES = st.recursive(
    st.one_of(JSON.map(data_only), WORDS, NAMES, st.just(b"h\0"), LAYOUTS.map(lambda x: pickled_tensor(*x))),
    _containers,
    max_leaves=12,
)
STRATEGIES = {
    "safetensors header": safetensors_header(),
    "TensorFlow index": tensorflow_index(),
    # The list is in the memo from the start, so that what follows can hold it.
    "torch archive": PICKLES.map(lambda body: {"m.pt": torch_archive(b"\x80\x02]q\0" + body + b"a.")}),
}


def explore(name, folder, examples, start):
    """Whether each file could be read. A failure comes out with the smallest file that shows it."""
    readable = []

    @seed(start)
    @settings(max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(STRATEGIES[name])
    def attempt(contents):
        readable.append(fuzzing.exercise(folder, contents))

    attempt()
    return readable
