"""Explicit SIMD vectors and atomic operations for numba kernels.

LLVM's loop vectorizer cannot keep a sum of matrix rows in registers, and it skips short loops. These
intrinsics emit LLVM's portable vector types, which it splits to fit any processor. Vectors support +, -, *
and / with a vector or a scalar on the right. Bounds are checked only under NUMBA_BOUNDSCHECK=1, so allocate
arrays with `allocate_padded`, which leaves space for complete vectors.

The first parameter of each intrinsic is numba's typing context, which kernels do not pass. The other
parameters are numba types. The nested `emit_code` receives their LLVM values.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike, NDArray

from dcq_dask.linalg.jit import jitable, subroutine

STRIP = 64  # The number of columns that the row kernels hold in registers.
PANEL_WIDTH = 32  # The number of columns per panel of a panel-major matrix. See `panels`.
PREFETCH_DISTANCE = 48  # A sparse product prefetches the row of a panel this many entries ahead.
TILE = 16  # The side length of a square that is transposed in registers.
_CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)


@jitable
def round_up_to_strips(count: int) -> int:
    """Round `count` up to a multiple of STRIP."""
    return -(-count // STRIP) * STRIP


@jitable
def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return a contiguous array of zeros that starts on a cache line."""
    entry_count = 1
    for length in shape:
        entry_count *= length
    buffer = np.zeros(entry_count + _CACHE_LINE_BYTES, dtype)
    offset = int(_CACHE_LINE_BYTES - buffer.ctypes.data % _CACHE_LINE_BYTES) // buffer.itemsize
    return buffer[offset : offset + entry_count].reshape(shape)


@jitable
def allocate_padded(row_count: int, column_count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return a zero matrix whose rows start on a cache line and are padded to complete strips.

    TILE extra columns keep the row stride from being a power of two, at which all entries of a column would
    map to the same cache set.
    """
    return allocate_aligned((row_count, round_up_to_strips(column_count) + TILE), dtype)


class Vector(types.Type):
    """The numba type of a SIMD vector with `lanes` elements of `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Represents a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lanes))


def _emit_address(
    context: Any, builder: Any, signature: Any, values: Any, access_shape: tuple[int, ...] = ()
) -> Any:
    """Emit the address of `array[index]`, where `array` and `index` are an intrinsic's first two arguments.

    If numba checks bounds, also check a block of `access_shape` along the last axes, starting at `index`.
    """
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, types.BaseTuple):
        raw_indices = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
    else:
        raw_indices = zip([values[1]], [index_type], strict=True)
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in raw_indices]
    array = context.make_array(array_type)(context, builder, values[0])
    if access_shape and context.enable_boundscheck:
        extents = (1,) * (len(indices) - len(access_shape)) + access_shape
        lengths = cgutils.unpack_tuple(builder, array.shape)
        for start, extent, length in zip(indices, extents, lengths, strict=True):
            last = builder.add(start, start.type(extent - 1))
            cgutils.do_boundscheck(context, builder, start, length)
            cgutils.do_boundscheck(context, builder, last, length)
    return cgutils.get_item_pointer(context, builder, array_type, array, indices)


def _emit_load(builder: Any, address: Any, vector_type: Any) -> Any:
    return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=4)


def _emit_store(builder: Any, address: Any, value: Any) -> Any:
    return builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)


def _emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: list[int]) -> Any:
    """Emit the vector of the lanes at `lane_indices` in the concatenation of `first` and `second`."""
    mask = ir.Constant(ir.VectorType(_INT32, len(lane_indices)), lane_indices)
    return builder.shuffle_vector(first, second, mask)


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Emit a scalar `value` broadcast to the type `vector`. A vector is returned unchanged."""
    if isinstance(value_type, Vector):
        return value
    zeros = ir.Constant(context.get_value_type(vector), None)
    element = context.cast(builder, value, value_type, vector.dtype)
    with_first_lane = builder.insert_element(zeros, element, _INT32(0))
    return _emit_shuffle(builder, with_first_lane, zeros, [0] * vector.lanes)


def _emit_llvm_call(builder: Any, name: str, return_type: Any, *values: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`, overloaded for the vector type of the last value."""
    vector_type = values[-1].type
    suffix = f"v{vector_type.count}{vector_type.element.intrinsic_name}"
    signature = ir.FunctionType(return_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, values, fastmath=("reassoc",))


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load `lanes` consecutive entries, starting at `array[index]`. `lanes` must be a constant."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_address(context, builder, signature, values, (vector.lanes,))
        return _emit_load(builder, address, context.get_value_type(vector))

    return vector(array, index, lanes), emit_code


@intrinsic(prefer_literal=True)
def make_zero_vector(_: Any, array: Any, lanes: Any) -> Any:
    """Return a vector of `lanes` zeros with the dtype of `array`."""
    vector = Vector(array.dtype, lanes.literal_value)
    return vector(array, lanes), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store the lanes of `vector` in consecutive entries, starting at `array[index]`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, signature, values, (vector.lanes,))
        _emit_store(builder, address, values[2])

    return types.void(array, index, vector), emit_code


@intrinsic
def convert_vector(_: Any, vector: Any, template: Any) -> Any:
    """Convert `vector` to the dtype of the array `template`. Floats are truncated to become integers."""
    result = Vector(template.dtype, vector.lanes)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(vector.dtype, types.Integer):
            convert = builder.sitofp
        elif isinstance(result.dtype, types.Integer):
            convert = builder.fptosi
        else:
            convert = builder.fpext if result.dtype.bitwidth > vector.dtype.bitwidth else builder.fptrunc
        return convert(values[0], context.get_value_type(result))

    return result(vector, template), emit_code


def _make_binary_intrinsic(emit_operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic of a vector and a vector or scalar, which calls `emit_operation(builder, a, b)`."""

    @intrinsic
    def apply_operation(_: Any, vector: Any, other: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            second = _emit_broadcast(context, builder, values[1], other, vector)
            return emit_operation(builder, values[0], second)

        return vector(vector, other), emit_code

    return apply_operation


def _define_operator(python_operator: Any, instruction: str) -> None:
    """Overload `python_operator` for vectors with an LLVM `instruction`, which may fuse into an FMA."""
    apply_operation = _make_binary_intrinsic(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )

    @overload(python_operator)
    def _(a, b):  # type: ignore[no-untyped-def]  # numba compares the two signatures.
        return (lambda a, b: apply_operation(a, b)) if isinstance(a, Vector) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
# max_lanes(a, b) is the lane-wise maximum. Where either is NaN, it returns the lane of `a`.
max_lanes = _make_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a)
)
min_lanes = _make_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a)
)


def _make_unary_intrinsic(name: str) -> Any:
    """Return an intrinsic that applies the LLVM intrinsic `name` to each lane of a vector."""

    @intrinsic
    def apply_function(_: Any, vector: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _emit_llvm_call(builder, name, values[0].type, values[0])

        return vector(vector), emit_code

    return apply_function


abs_lanes = _make_unary_intrinsic("fabs")
sqrt_lanes = _make_unary_intrinsic("sqrt")


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in an unspecified order."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element_type = values[0].type.element
        return _emit_llvm_call(builder, "vector.reduce.fadd", element_type, element_type(0), values[0])

    return vector.dtype(vector), emit_code


@intrinsic
def max_of_lanes(_: Any, vector: Any) -> Any:
    """Return the largest lane of a vector without NaN."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_llvm_call(builder, "vector.reduce.fmax", values[0].type.element, values[0])

    return vector.dtype(vector), emit_code


@intrinsic
def mask_greater(_: Any, vector: Any, threshold: Any) -> Any:
    """Return an int64 in which bit k is set if lane k is greater than `threshold`, a scalar or a vector."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        thresholds = _emit_broadcast(context, builder, values[1], threshold, vector)
        flags = builder.fcmp_ordered(">", values[0], thresholds)
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector, threshold), emit_code


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`, which must not be 0."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.true_bit)

    return types.int64(types.int64), emit_code


@intrinsic
def transpose_tile(_: Any, source: Any, source_index: Any, target: Any, target_index: Any) -> Any:
    """Transpose the TILE x TILE square at `source[source_index]` into `target[target_index]`.

    One perfect shuffle interleaves the lanes of rows r and r + TILE / 2 into rows 2r and 2r + 1, and
    log2(TILE) of them are a transpose. With TILE = 4:

        a0 a1 a2 a3      a0 c0 a1 c1      a0 b0 c0 d0
        b0 b1 b2 b3  ->  a2 c2 a3 c3  ->  a1 b1 c1 d1
        c0 c1 c2 c3      b0 d0 b1 d1      a2 b2 c2 d2
        d0 d1 d2 d3      b2 d2 b3 d3      a3 b3 c3 d3
    """

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def emit_row_addresses(argument_index: int) -> list[Any]:
            argument_types = signature.args[argument_index:]
            arguments = values[argument_index:]
            corner = _emit_address(context, builder, types.void(*argument_types), arguments, (TILE, TILE))
            array = context.make_array(argument_types[0])(context, builder, arguments[0])
            stride = builder.extract_value(array.strides, argument_types[0].ndim - 2)
            return [
                cgutils.pointer_add(builder, corner, builder.mul(stride, stride.type(r))) for r in range(TILE)
            ]

        vector_type = context.get_value_type(Vector(signature.args[0].dtype, TILE))
        rows = [_emit_load(builder, address, vector_type) for address in emit_row_addresses(0)]
        half = TILE // 2
        masks = [[lane // 2 + TILE * (lane % 2) + offset for lane in range(TILE)] for offset in (0, half)]
        for _ in range(TILE.bit_length() - 1):
            rows = [
                _emit_shuffle(builder, rows[r], rows[r + half], mask) for r in range(half) for mask in masks
            ]
        for address, row in zip(emit_row_addresses(2), rows, strict=True):
            _emit_store(builder, address, row)

    return types.void(source, source_index, target, target_index), emit_code


@intrinsic(prefer_literal=True)
def prefetch(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Start loading `lanes` entries from `array[index]` into the cache. An out-of-bounds index is safe."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_emit_address(context, builder, signature, values), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        byte_count = lanes.literal_value * array.dtype.bitwidth // 8
        for offset in range(0, byte_count, _CACHE_LINE_BYTES):
            # The constants mean: for reading, with maximum temporal locality, into the data cache.
            builder.call(function, [builder.gep(address, [_INT32(offset)]), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, index, lanes), emit_code


@intrinsic
def _fetch_increment(_: Any, counters: Any, index: Any) -> Any:
    """Atomically add 1 to `counters[index]`, and return its previous value."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_address(context, builder, signature, values)
        return builder.atomic_rmw("add", address, context.get_constant(counters.dtype, 1), "seq_cst")

    return counters.dtype(counters, index), emit_code


@subroutine
def claim_item(queue: NDArray[Any]) -> int:
    """Return the next work item of a queue from `ThreadPool.run_queue`, or -1 if there is none."""
    item: int = _fetch_increment(queue, 0)
    return item if item < queue[1] else -1
