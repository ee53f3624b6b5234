"""Copies a block of a matmul's operand into the order in which tiles will read it.

The block has `count` lines (the left matrix's rows, or the right one's columns) of `depth` terms. They are
grouped `width` at a time, and each group is stored term by term. The last group may be padded with anything.
"""

from .ir import SIZES, FunctionBuilder, Module, Pointer, Value

_TERMS_AHEAD = 4


def emit_pack(
    module: Module, kind: str, width: int, group_stride: int, strides: tuple[int, int], lanes: int
) -> str:
    """Define `f(source, packed, count, depth)`. `strides` lie between the source's lines and its terms."""
    code = FunctionBuilder(module)
    source, packed = code.pointer_parameter(kind), code.pointer_parameter(kind)
    count, depth = code.index_parameter(), code.index_parameter()
    if strides[0] == 1:
        _copy(source, packed, count, depth, width, group_stride, strides[1])
    else:
        _transpose(source, packed, count, depth, width, group_stride, strides, lanes)
    return module.define(code, "pack")


def _copy(
    source: Pointer, packed: Pointer, count: Value, depth: Value, width: int, group_stride: int, stride: int
) -> None:
    """Pack lines that lie side by side, so that each term of a group is one contiguous copy."""
    code = source.code
    full = count - count % width
    with code.loop(0, depth) as k:
        row, out = source + k * stride, packed + k * width
        with code.when(full > 0), code.loop(0, full // width) as group:
            (row + group * width + _TERMS_AHEAD * stride).prefetch()
            (out + group * group_stride).store((row + group * width).load(width))
        with code.when(full < count):
            padded = 1 << (width - 1).bit_length()
            (out + full // width * group_stride).store((row + full).load(padded, count - full), width)


def _transpose(
    source: Pointer,
    packed: Pointer,
    count: Value,
    depth: Value,
    width: int,
    group_stride: int,
    strides: tuple[int, int],
    lanes: int,
) -> None:
    """Pack `lanes` lines at a time, as squares of 16 bytes a side, which every processor shuffles cheaply."""
    code, side = source.code, 16 // SIZES[source.kind]
    full = depth & -side if strides[1] == 1 else code.index(0)
    whole = count & -lanes
    with code.when((whole > 0) & (full > 0)), code.loop(0, whole, lanes) as first:
        corner, out = source + first * strides[0], packed + first // width * group_stride + first % width
        with code.loop(0, full, side) as k:
            at = corner + k
            pieces = [
                [(at + line * strides[0]).load(side) for line in range(i, lanes, side)] for i in range(side)
            ]
            for i, vector in enumerate(_transpose_squares([*map(_concatenate, pieces)])):
                (out + (k + i) * width).store(vector)
    with (
        code.when((whole < count) | (full < depth)),
        code.loop((full < depth).select(code.index(0), whole), count) as line,
    ):
        start, out = (line < whole).select(full, 0), packed + line // width * group_stride + line % width
        with code.loop(start, depth) as k:
            (out + k * width).store((source + line * strides[0] + k * strides[1]).load())


def _concatenate(vectors: list[Value]) -> Value:
    while len(vectors) > 1:
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _transpose_squares(vectors: list[Value]) -> list[Value]:
    """Transpose each square that lies across the vectors, by interleaving its halves log₂(side) times."""
    side, half, lanes = len(vectors), len(vectors) // 2, vectors[0].lanes
    picks = [
        [
            square + i + other
            for square in range(0, lanes, side)
            for i in range(start, start + half)
            for other in (0, lanes)
        ]
        for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(order, vectors[i + half]) for i in range(half) for order in picks]
    return vectors
