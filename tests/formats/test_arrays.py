"""`.npy` and token files."""

import numpy as np
import pytest

from tests.formats.helpers import fitted, pieces, read, write
from tfio import DataLossError, Tokens
from tfio.fs.storage import Storage


def saved(path, array):
    np.save(path, array)
    return path


@pytest.mark.parametrize("dtype", ["u1", ">i4", "f2", "?"])
@pytest.mark.parametrize("order", "CF")
def test_an_arrays_rows_keep_their_shape_and_values(tmp_path, dtype, order):
    array = np.asarray((np.arange(24).reshape(4, 2, 3) % 5).astype(dtype), order=order)
    path = saved(tmp_path / "a.npy", array)
    with Storage().source(path) as source:
        (batch,) = pieces(fitted(path), source)
    assert batch["data"].type.shape == [2, 3]
    assert batch["data"].to_pylist() == array.reshape(4, 6).tolist()


def test_a_structured_array_gives_a_column_for_each_field(tmp_path):
    array = np.array([(1, [0.5, 2], "é")], [("label", "i2"), ("x", "f4", 2), ("name", "U3")])
    assert read(saved(tmp_path / "a.npy", array)) == [{"label": 1, "x": [0.5, 2], "name": "é"}]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}]), "pickled"),
        (np.array(1), "no rows"),
        (np.zeros(2, complex), "complex128 cannot be read"),
    ],
)
def test_arrays_that_cannot_be_read_say_why(tmp_path, array, message):
    with pytest.raises(ValueError, match=message):
        read(saved(tmp_path / "a.npy", array))


def test_arrays_of_differing_shapes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"1\.npy: column 'data' is .*\[3\], but .*\[2\]"):
        read(saved(tmp_path / "0.npy", np.zeros((1, 2))), saved(tmp_path / "1.npy", np.zeros((1, 3))))


def tokens(path, *arguments, **options):
    return [row["tokens"] for row in read(path, format=Tokens(*arguments, **options))]


def test_tokens_are_cut_into_whole_samples(tmp_path):
    path = write(tmp_path / "a.bin", np.arange(8, dtype=">u4").tobytes())
    assert tokens(path, ">u4", 3) == [[0, 1, 2], [3, 4, 5]]
    assert tokens(path, ">u4", 4, stride=3) == [[0, 1, 2, 3], [3, 4, 5, 6]]
    assert tokens(path, ">u4", 2, stride=4, header_bytes=8) == [[2, 3], [6, 7]]
    assert tokens(path, ">u4", 9) == []


def test_the_dtype_of_tokens_is_never_guessed(tmp_path):
    path = write(tmp_path / "a.bin", bytes(range(1, 7)))
    for format in (None, "tokens"):
        with pytest.raises(ValueError, match=r"tfio\.Tokens\(dtype, length"):
            read(path, format=format)
    with pytest.raises(DataLossError, match=r"6 bytes.*not a whole number of uint32"):
        tokens(path, "uint32", 1)
    for arguments in [(None, 4), ("float32", 4), ("uint16", 0)]:
        with pytest.raises(ValueError, match=r"integer dtype|positive"):
            Tokens(*arguments)


def test_a_header_or_compression_is_never_read_as_tokens(tmp_path):
    path = saved(tmp_path / "a.npy", np.arange(4, dtype=np.uint16))
    assert tokens(path, "uint16", 2) == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="its header says uint16"):
        tokens(path, "uint32", 2)
    assert tokens(write(path, bytes([1, 0, 2, 0])), "uint16", 2) == [[1, 2]]
    with pytest.raises(ValueError, match="cannot be compressed"):
        tokens(write(tmp_path / "a.bin.gz", bytes(4)), "uint16", 2)
