"""Compiles kernels once per install, or once per process where nothing can be kept."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

I64 = numba.int64
BYTES = numba.uint8[::1]
CHECKED = bool(numba.config.BOUNDSCHECK)

if numba.config.DISABLE_JIT:
    raise ImportError("tfio reads TFRecord files with compiled kernels: unset NUMBA_DISABLE_JIT")


def _digest() -> str:
    """numba keys its cache by the CPU and a function's own file. Kernels also depend on these."""
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "layout.py"]
    return xxhash.xxh32_hexdigest(b"".join([*map(Path.read_bytes, sources), bytes([CHECKED])]))


_DIGEST = _digest()


def kernel(*arguments: Any, inline: bool = False, exported: bool = False) -> Callable[[Function], Function]:
    """Compiles for these argument types, at once. Only an `exported` kernel can be called from Python.

    Kernels cannot allocate: without numba's runtime, passing an array costs no reference counting.
    """
    options = {
        "nogil": exported,
        "forceinline": inline,
        "no_cpython_wrapper": not exported,
        "no_cfunc_wrapper": True,
        "error_model": "numpy",
        "_nrt": False,
    }

    def compile_now(function: Function) -> Function:
        function.__qualname__ += f"_{_DIGEST}"  # It names the cache's files.
        try:
            return cast(Function, numba.njit([arguments], cache=True, **options)(function))
        except numba.core.errors.NumbaError:
            raise
        except Exception:  # No folder is writable, the disk is full, or a cached file is damaged.
            with contextlib.suppress(Exception):
                FunctionCache(function).flush()  # So that the next process writes it anew.
            return cast(Function, numba.njit([arguments], **options)(function))

    return compile_now
