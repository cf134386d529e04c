"""Arrow's binary views, which let a column point at strings where they were read instead of copying them."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from tfio.data.formats.stream import Bytes
from tfio.data.formats.tfrecord.kernels.jit import BYTES, I64, kernel
from tfio.data.formats.tfrecord.kernels.machine import load32, load64, shift_right, store64
from tfio.data.formats.tfrecord.layout import FRAME_BYTES, HEADER_BYTES

VIEW_BYTES = 16


@kernel(BYTES, I64, BYTES, I64, I64, I64, inline=True)
def store_view(out: Bytes, at: int, data: Bytes, start: int, size: int, data_number: int) -> None:
    """A view is a size and 4 bytes of the string; then up to 8 more, or else a buffer's number and offset."""
    store64(out, at, size | (load32(data, start) & ((1 << 8 * min(size, 4)) - 1)) << 32)
    if size > 12:
        store64(out, at + 8, data_number | start << 32)
    else:
        store64(out, at + 8, load64(data, start + 4) & shift_right(-1, 96 - 8 * size) if size > 4 else 0)


@kernel(BYTES, I64[::1], BYTES, exported=True)
def view_payloads(data: Bytes, bounds: npt.NDArray[np.int64], out: Bytes) -> None:
    for record in range(len(bounds) - 1):
        size = bounds[record + 1] - bounds[record] - FRAME_BYTES
        store_view(out, VIEW_BYTES * record, data, bounds[record] + HEADER_BYTES, size, 0)
