import pickle

import numpy as np
import pytest

import tfio
from tfio import FixedLen, Ragged, VarLen
from tfio.crc32c import crc32c, masked_crc32c


def test_crc32c_gives_the_standard_check_value_and_can_be_continued():
    assert crc32c(b"123456789") == crc32c(b"6789", crc32c(b"12345")) == 0xE3069283
    assert crc32c(b"", 7) == 7
    assert crc32c(np.zeros((4, 2), np.int32)) == 0x8A9136AA
    assert masked_crc32c(b"") == 0xA282EAD8


@pytest.mark.parametrize("dtype", ["int64", int, np.int64, np.dtype("i8")])
def test_a_type_has_several_spellings(dtype):
    assert FixedLen(3, dtype) == FixedLen([3], "int64")
    assert VarLen(dtype) == VarLen("int64")


def test_a_specification_prints_as_code_and_pickles():
    for feature in FixedLen([], "float32", 1), FixedLen([2], "bytes", ["é", b"\0"]), VarLen("string"):
        assert eval(f"tfio.{feature}", {"tfio": tfio}) == pickle.loads(pickle.dumps(feature)) == feature


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], "int32"), "not 'int32'"),
        (([-1], "int64"), "use VarLen"),
        (([None], "int64"), "list of integers"),
        (([3], "int64", [1, 2]), r"2 values, but the shape \[3\] holds 3"),
        (([], "int64", 0.5), "0.5 is not of type int64"),
        (([], "int64", 2**63), "not of type int64"),
        (([], "bytes", 0), "not of type bytes"),
    ],
)
def test_a_bad_specification_names_its_fault(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FixedLen(*arguments)


def test_ragged_gives_rows_slices_and_padding():
    ragged = Ragged(np.arange(5), np.array([0, 2, 2, 5]))
    assert (len(ragged), ragged.lengths.tolist(), ragged[-1].tolist()) == (3, [2, 0, 3], [2, 3, 4])
    assert (ragged[1:].tolist(), ragged[2:1].tolist()) == ([[], [2, 3, 4]], [])
    assert ragged.to_dense(-1, 4).tolist() == [[0, 1, -1, -1], [-1] * 4, [2, 3, 4, -1]]
    assert Ragged(ragged, np.array([0, 1, 3])).tolist() == [[[0, 1]], [[], [2, 3, 4]]]
    assert Ragged([b"a\0"], np.array([0, 0, 1])).to_dense(b"").tolist() == [[b""], [b"a\0"]]
    with pytest.raises(ValueError, match="3 values, more than the length 2"):
        ragged.to_dense(length=2)
    with pytest.raises(IndexError):
        ragged[3]
