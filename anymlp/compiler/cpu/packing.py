"""Copies a block of a matmul's operand into the order in which tiles will read it.

The block has `count` lines (the left matrix's rows, or the right one's columns) of `depth` terms. They are
grouped `width` at a time, and each group is stored element by element. The last group may be padded with
anything. An element is one term, or two that are rounded to a pair of bfloat16. An odd term pairs with 0.
"""

from collections.abc import Callable
from typing import NamedTuple

from .bfloat16 import to_pairs
from .ir import SIZES, FunctionBuilder, Module, Pointer, Value, concatenate

_ELEMENTS_AHEAD = 4  # to prefetch


class _Packing(NamedTuple):
    """The operands of a packing function."""

    source: Pointer
    packed: Pointer
    lines: Value
    depth: Value
    strides: tuple[int, int]  # between the source's lines, and between its terms
    terms: int  # in an element

    def elements(self, vector: Value) -> Value:
        """Turn a vector of consecutive terms into elements."""
        return vector if self.terms == 1 else to_pairs(vector)

    def elements_at(self, k: Value, at: Pointer, load: Callable[[Pointer], Value]) -> Value:
        """Make the elements that start at term k. `load` reads one term of some lines."""
        first = load(at)
        if self.terms == 1:
            return first
        has_next = k + 1 < self.depth
        second = has_next.select(load(at + has_next.select(at.code.index(self.strides[1]), 0)), 0)
        return to_pairs(first.shuffle([i + o for i in range(first.lanes) for o in (0, first.lanes)], second))


def emit_pack(
    module: Module,
    kind: str,
    width: int,
    group_stride: int,
    strides: tuple[int, int],
    lanes: int,
    terms: int = 1,
) -> str:
    """Define `f(source, packed, count, depth)`, for elements of `terms` terms each.

    `strides` are the source's, from line to line and from term to term.
    """
    code = FunctionBuilder(module)
    pointers = code.pointer_parameter(kind), code.pointer_parameter(kind)
    block = _Packing(*pointers, code.index_parameter(), code.index_parameter(), strides, terms)
    if strides[0] == 1:
        _copy(block, width, group_stride)
    elif width == 1 and strides[1] == 1:
        _copy_lines(block, group_stride, lanes)
    else:
        _transpose(block, width, group_stride, lanes)
    return module.define(code, "pack")


def _copy(block: _Packing, width: int, group_stride: int) -> None:
    """Pack lines that lie side by side, so that each element of a group is one contiguous copy."""
    source, packed, count, depth, (_, stride), terms = block
    code, full = source.code, count - count % width
    with code.loop(0, depth, terms) as k:
        row, out = source + k * stride, packed + k // terms * width
        with code.when(full > 0), code.loop(0, full // width) as group:
            at = row + group * width
            for term in range(terms):
                (at + (_ELEMENTS_AHEAD * terms + term) * stride).prefetch()
            (out + group * group_stride).store(block.elements_at(k, at, lambda at: at.load(width)))
        with code.when(full < count):
            padded = 1 << (width - 1).bit_length()
            last = block.elements_at(k, row + full, lambda at: at.load(padded, count - full))
            (out + full // width * group_stride).store(last, width)


def _copy_lines(block: _Packing, line_stride: int, lanes: int) -> None:
    """Pack contiguous lines one by one. Each is padded to whole vectors."""
    code, terms = block.source.code, block.terms
    with code.loop(0, block.lines) as line:
        source, packed = block.source + line * block.strides[0], block.packed + line * line_stride

        def copy(k: Value, count: Value | None) -> None:
            (packed + k // terms).store(block.elements((source + k).load(terms * lanes, count)))

        code.each_vector(block.depth, terms * lanes, copy)


def _transpose(block: _Packing, width: int, group_stride: int, lanes: int) -> None:
    """Pack `lanes` lines at a time, as squares of 16 bytes a side, which every processor shuffles cheaply."""
    source, packed, count, depth, strides, terms = block
    code, side = source.code, 16 // SIZES[source.kind]
    full = depth & -(side * terms) if strides[1] == 1 else code.index(0)
    whole = count & -lanes
    with code.when((whole > 0) & (full > 0)), code.loop(0, whole, lanes) as first:
        corner, out = source + first * strides[0], packed + first // width * group_stride + first % width
        with code.loop(0, full, side * terms) as k:
            at = corner + k
            pieces = [
                [(at + line * strides[0]).load(side * terms) for line in range(i, lanes, side)]
                for i in range(side)
            ]
            for i, vector in enumerate(_transpose_squares([block.elements(concatenate(p)) for p in pieces])):
                (out + (k // terms + i) * width).store(vector)
    with (
        code.when((whole < count) | (full < depth)),
        code.loop((full < depth).select(code.index(0), whole), count) as line,
    ):
        start, out = (line < whole).select(full, 0), packed + line // width * group_stride + line % width
        with code.loop(start, depth, terms) as k:
            at = source + line * strides[0] + k * strides[1]
            (out + k // terms * width).store(block.elements_at(k, at, lambda at: at.load(1)))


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
