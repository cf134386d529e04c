"""Machine operations that numba lacks: unaligned loads and stores, bit counts and the CRC32C instruction.

Positions are in bytes. Under NUMBA_BOUNDSCHECK=1 every access is checked, as array indexing is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from tfio.data.formats.tfrecord.kernels.jit import BYTES, CHECKED, I64

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function that emits LLVM instructions callable from kernels."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(context, builder, *values)
            return context.get_dummy_value() if result is types.void else value

        typed = (result(*arguments), generate)
        by_count = {  # numba reads the number of arguments from this function's signature.
            1: lambda _, a: typed,
            2: lambda _, a, b: typed,
            3: lambda _, a, b, c: typed,
            5: lambda _, a, b, c, d, e: typed,
        }
        return intrinsic(by_count[len(arguments)])

    return define


def _address(context: Any, builder: Any, array: Any, position: Any, size: Any) -> Any:
    fields = context.make_array(BYTES)(context, builder, array)
    if CHECKED:
        cgutils.do_boundscheck(context, builder, size, builder.add(fields.nitems, _I64(1)))
        cgutils.do_boundscheck(
            context, builder, position, builder.add(builder.sub(fields.nitems, size), _I64(1))
        )
    return builder.gep(fields.data, [position])


def _load(context: Any, builder: Any, array: Any, position: Any, kind: Any, size: int) -> Any:
    address = _address(context, builder, array, position, _I64(size))
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _loader(size: int) -> Any:
    def emit(context: Any, builder: Any, array: Any, position: Any) -> Any:
        return builder.zext(_load(context, builder, array, position, ir.IntType(8 * size), size), _I64)

    return _operation(I64, BYTES, I64)(emit)


def _storer(size: int) -> Any:
    def emit(context: Any, builder: Any, array: Any, position: Any, value: Any) -> None:
        kind = ir.IntType(8 * size)
        address = _address(context, builder, array, position, _I64(size))
        builder.store(builder.trunc(value, kind), builder.bitcast(address, kind.as_pointer()), align=1)

    return _operation(types.void, BYTES, I64, I64)(emit)


load8, load32, load64 = _loader(1), _loader(4), _loader(8)
store8, store32, store64 = _storer(1), _storer(4), _storer(8)


@_operation(types.void, BYTES, I64, BYTES, I64, I64)
def copy(context: Any, builder: Any, target: Any, to: Any, source: Any, start: Any, size: Any) -> None:
    addresses = _address(context, builder, target, to, size), _address(context, builder, source, start, size)
    cgutils.raw_memcpy(builder, *addresses, size, 1)


def buffers_of(record_type: Any, addresses: str, sizes: str) -> Any:
    """An operation that gives buffer number `which` of a record, from two fields that list them all."""

    def emit(context: Any, builder: Any, record: Any, which: Any) -> Any:
        words = builder.gep(builder.bitcast(record, _I64.as_pointer()), [which])
        address, size = (
            builder.load(builder.gep(words, [_I64(record_type.offset(name) // 8)]))
            for name in (addresses, sizes)
        )
        array, data = context.make_array(BYTES)(context, builder), builder.inttoptr(address, _I8.as_pointer())
        context.populate_array(array, data=data, shape=[size], strides=[_I64(1)], itemsize=1, meminfo=None)
        return array._getvalue()

    return _operation(BYTES, record_type, I64)(emit)


@_operation(I64, BYTES, I64)
def varint_ends(context: Any, builder: Any, array: Any, position: Any) -> Any:
    """One bit for each of the next 64 bytes, set if the byte's top bit is clear."""
    vector = _load(context, builder, array, position, ir.VectorType(_I8, 64), 64)
    return builder.bitcast(builder.icmp_signed(">=", vector, vector.type(None)), _I64)


@_operation(types.void, BYTES, I64)
def prefetch(context: Any, builder: Any, array: Any, position: Any) -> None:
    """Only a hint to the CPU's cache, so any position is safe."""
    address = builder.gep(context.make_array(BYTES)(context, builder, array).data, [position])
    signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, _I32(0), _I32(3), _I32(1)])  # To read; to keep; data, not code.


@_operation(I64, I64, I64)
def shift_right(context: Any, builder: Any, value: Any, bits: Any) -> Any:
    """Shifts in zeros, where `>>` repeats the sign."""
    return builder.lshr(value, bits)


@_operation(I64, I64)
def trailing_zeros(context: Any, builder: Any, value: Any) -> Any:
    return builder.cttz(value, cgutils.false_bit)


@_operation(I64, I64)
def count_ones(context: Any, builder: Any, value: Any) -> Any:
    return builder.ctpop(value)


def _crc_instruction() -> tuple[str, Any] | None:
    """The name and checksum type of the instruction on the CPU that numba compiles for."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if triple.startswith("x86_64") and "+crc32" in features.split(","):
        return "llvm.x86.sse42.crc32.64.64", _I64
    if triple.startswith(("aarch64", "arm64")) and "+crc" in features.split(","):
        return "llvm.aarch64.crc32cx", _I32
    return None


CRC_INSTRUCTION = _crc_instruction()


@_operation(I64, I64, I64)
def crc_instruction(context: Any, builder: Any, crc: Any, word: Any) -> Any:
    assert CRC_INSTRUCTION
    name, kind = CRC_INSTRUCTION
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind, _I64]), name)
    return builder.zext(builder.call(function, [builder.trunc(crc, kind), word]), _I64)
