"""Copies a block of a product's operand into the order in which tiles will read it.

The block has `count` lines (the left matrix's rows, or the right one's columns) of `depth` terms. They are
grouped `width` at a time, and each group is stored term by term. The last group may be padded with anything.
"""

from .ir import SIZES, Function, Module, Pointer, Value

_TERMS_AHEAD = 4


def emit_pack(module: Module, kind: str, width: int, group_stride: int, strides: tuple[int, int]) -> str:
    """Define `f(source, packed, count, depth)`. `strides` lie between the source's lines and its terms."""
    code = Function(module)
    source, packed = code.pointer_parameter(kind), code.pointer_parameter(kind)
    count, depth = code.index_parameter(), code.index_parameter()
    if strides[0] == 1:
        _copy(source, packed, count, depth, width, group_stride, strides[1])
    else:
        _transpose(source, packed, count, depth, width, group_stride, strides)
    return module.define(code, "pack")


def _copy(
    source: Pointer, packed: Pointer, count: Value, depth: Value, width: int, group_stride: int, stride: int
) -> None:
    """Each term of a group is contiguous already. The source is read in its own order."""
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
) -> None:
    """Turns over squares of 16 bytes a side, which every processor can shuffle cheaply."""
    code, side = source.code, 16 // SIZES[source.kind]
    full = depth & -side if strides[1] == 1 else code.index(0)
    with code.loop(0, count, side) as first:
        lines = [source + (first + i).at_most(count - 1) * strides[0] for i in range(side)]
        out = packed + first // width * group_stride + first % width
        with code.when(full > 0), code.loop(0, full, side) as k:
            for i, vector in enumerate(_turn_over([(line + k).load(side) for line in lines])):
                (out + (k + i) * width).store(vector)
        with code.when(full < depth), code.loop(full, depth) as k:
            (out + k * width).store(code.vector([(line + k * strides[1]).load() for line in lines]))


def _turn_over(vectors: list[Value]) -> list[Value]:
    """Transpose a square by interleaving its halves, log₂(side) times."""
    side, half = len(vectors), len(vectors) // 2
    picks = [[lane for i in range(start, start + half) for lane in (i, side + i)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(lanes, vectors[i + half]) for i in range(half) for lanes in picks]
    return vectors
