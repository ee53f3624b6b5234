"""AVX-512's bfloat16 instructions, and the matmuls that gain from them.

Two neighbouring terms of a sum are rounded into one pair, which is as large as a float32 and is moved like
one. A tile of pairs is then an ordinary tile of half the depth, with a dot product for its multiply-add.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..graph import capacity
from ..kernels import Kernel, Matmul
from .ir import Value, concatenate
from .target import Target

ROUND, DOT = "llvm.x86.avx512bf16.cvtneps2bf16.512", "llvm.x86.avx512bf16.dpbf16ps.512"
_LANES = 16
_MIN_LENGTH = 64  # of the rows, the columns and the depth: less does not repay packing both operands


def mark_bfloat16(kernels: Sequence[Kernel], target: Target) -> list[Kernel]:
    """Clear the precision of each matmul, unless it allows bfloat16 and is quicker with it.

    The choice rests on the whole matmul, so that it does not depend on how threads share that.
    """

    def gains(matmul: Matmul) -> bool:
        is_large = min(map(capacity, (*matmul.shape[-2:], matmul.depth))) >= _MIN_LENGTH
        is_contiguous = all(1 in read.strides[-2:] for read in matmul.reads)
        return matmul.precision == "bf16" and target.has_fast_bfloat16 and is_large and is_contiguous

    return [replace(k, precision=None) if isinstance(k, Matmul) and not gains(k) else k for k in kernels]


def to_pairs(floats: Value) -> Value:
    """Round a vector of floats to nearest, and return its neighbours in pairs, in half as many lanes."""
    code, lanes = floats.code, floats.lanes
    pieces = (
        floats.shuffle([min(lane, lanes - 1) for lane in range(start, start + _LANES)])
        for start in range(0, lanes, _LANES)
    )
    # LLVM 14 has integers in these signatures, and later releases still read them.
    rounded = concatenate([code.call(ROUND, [piece], "i16", _LANES) for piece in pieces])
    return code.emit(
        f"bitcast {rounded.shuffle(range(lanes))} to <{lanes // 2} x float>", "float", lanes // 2
    )


def add_dots(left: Value, right: Value, sums: Value) -> Value:
    """Add to each sum the two products of the pairs in its lane."""
    pairs = [each.cast("bitcast", "i32") for each in (left, right)]
    return sums.code.call(DOT, [sums, *pairs], "float", _LANES)
