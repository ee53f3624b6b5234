"""From a graph to a plan: which operations share a loop, in what order, and in which buffers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from .graph import ELEMENTWISE, REDUCTIONS, SOURCES, VIEWS, DynamicDim, Graph, Node, Role, Shape, capacity
from .kernels import (
    Access,
    Buffer,
    EntryLoop,
    Gather,
    Instruction,
    Kernel,
    Loop,
    Matmul,
    Plan,
    Scatter,
    SparseMatmul,
    Store,
)
from .sparse_loops import with_sparse_loops

Item = TypeVar("Item")
_IN_LOOPS = {*ELEMENTWISE, "lookup"}


def make_plan(graph: Graph) -> Plan:
    """Fuse a graph's operations into kernels, order them, and give their values buffers."""
    return _Planner(graph).plan()


class _Planner:
    """Makes the plan of one graph. It refers to nodes by their positions."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.outputs = {*graph.updates, *graph.results}
        self.buffers: dict[int, Buffer] = {}
        # Only nodes that lead to an output count as consumers, so dead code is never planned.
        self.consumers: defaultdict[int, list[int]] = defaultdict(list)
        self.live = []
        for position in reversed(range(len(self.nodes))):
            if position in self.outputs or position in self.consumers:
                self.live.append(position)
                for arg in self.nodes[position].args:
                    self.consumers[arg].append(position)
        self.inlined = self._scalar_arithmetic()
        self.parts: dict[int, Access] = {}  # where each argument of a concat lies in the result
        for position in self.live:
            if self.nodes[position].op == "concat":
                self._place_parts(position)

    def plan(self) -> Plan:
        inputs: dict[Role, list[Buffer]] = {role: [] for role in Role}
        for position, node in enumerate(self.nodes):
            if node.op == "input":
                role, _ = node.detail
                self.buffers[position] = Buffer(node.shape, node.dtype, role)
                inputs[role].append(self.buffers[position])
            elif (node.op == "scatter_add" or node.detail == "scatter") and position in self.consumers:
                self.buffers[position] = Buffer(node.shape, node.dtype, Role.SUMS)
                inputs[Role.SUMS].append(self.buffers[position])
        kernels = [self._kernel(group) for group in self._fuse()]
        updates = (self.buffers[position] for position in self.graph.updates)
        kernels = _update_in_place(kernels, dict(zip(updates, inputs[Role.CARRIED], strict=True)))
        results = [self.buffers[position] for position in self.graph.results]
        return Plan(tuple(with_sparse_loops(kernels)), inputs, results, self.graph.members)

    def _scalar_arithmetic(self) -> set[int]:
        """Find the arithmetic on scalars, such as `1 - rate`, which each loop computes for itself."""
        inlined: set[int] = set()
        for position in reversed(self.live):
            node = self.nodes[position]
            if (
                node.op in ELEMENTWISE
                and node.shape == ()
                and position not in self.outputs
                and all(arg in inlined or self.nodes[arg].op in SOURCES for arg in node.args)
                and all(self.nodes[user].op in ELEMENTWISE for user in self.consumers[position])
            ):
                inlined.add(position)
        return inlined

    def _place_parts(self, position: int) -> None:
        """Give a concat its buffer, and each of its arguments a window on that."""
        node = self.nodes[position]
        self.buffers[position] = buffer = Buffer(node.shape, node.dtype, is_joined=True)
        offset, strides = 0, dense_strides(node.shape)
        for arg in node.args:
            shape = self.nodes[arg].shape
            self.parts[arg] = _window(buffer, offset, strides, shape)
            offset += capacity(shape[node.detail]) * strides[node.detail]

    def _fusible(self, producer: int, consumer: int) -> bool:
        first, second = self.nodes[producer], self.nodes[consumer]
        is_table = second.op == "lookup" and producer == second.args[0]
        if first.op not in _IN_LOOPS or producer in self.inlined or is_table:
            return False
        return second.op in REDUCTIONS or (second.op in _IN_LOOPS and first.shape == second.shape)

    def _fuse(self) -> list[list[int]]:
        """Return the nodes of each kernel, in running order.

        Each node runs as late as it can, so that it lands in the loop that uses its value. Its height is the
        number of kernels that must still follow it. Fusible neighbours of equal height share a loop.
        """
        height: dict[int, int] = {}
        computed, fused = [], []
        for position in self.live:
            users = self.consumers[position]
            height[position] = max((height[u] + (not self._fusible(position, u)) for u in users), default=0)
            if self.nodes[position].op in {*SOURCES, *VIEWS, "concat"} or position in self.inlined:
                continue
            computed.append(position)
            fused += [
                (position, u) for u in users if height[u] == height[position] and self._fusible(position, u)
            ]
        return sorted(connected_components(computed[::-1], fused), key=lambda group: -height[group[0]])

    def _kernel(self, group: list[int]) -> Kernel:
        node = self.nodes[group[0]]
        if node.op == "matmul":
            reads = tuple(_align(self._access(arg), node.shape) for arg in node.args)
            depth = self.nodes[node.args[0]].shape[-1]
            return Matmul(node.shape, reads, (self._access(group[0]),), depth, precision=node.detail)
        if node.op == "sparse_matmul":
            spans, *entries, dense = (_align(self._access(arg), node.shape) for arg in node.args)
            # No pointer into the entries moves with the kernel's rows, nor do the spans of a transpose.
            still = [each._replace(strides=(0,) * len(node.shape)) for each in (spans, *entries)]
            reads = (still[0] if node.detail else spans, *still[1:], dense)
            depth = self.nodes[node.args[3]].shape[-2]
            return SparseMatmul(node.shape, reads, (self._access(group[0]),), depth, node.detail)
        if node.op == "scatter_add":
            shape, sums = self.nodes[node.args[0]].shape, self._access(group[0]).at_first_entries()
            reads = tuple(_align(self._access(arg), shape) for arg in node.args)
            return Scatter(shape, reads, (sums,), len(reads) // 2, node.detail)
        if node.op == "entry_loop":
            return self._entry_loop(group[0])
        if node.op == "take":
            table, indices = map(self._access, node.args)
            column = indices._replace(strides=(*indices.strides, 0))
            return Gather(node.shape, (column, table), (self._access(group[0]),))
        return self._loop(group, self.nodes[node.args[0]].shape if node.op in REDUCTIONS else node.shape)

    def _entry_loop(self, position: int) -> EntryLoop:
        _, args, shape, _, job = self.nodes[position]
        spans, columns, values, *others = map(self._access, args)
        out = self._access(position)
        if job == "scatter":
            shape, out = self.nodes[args[3]].shape, out.at_first_entries()
        elif job == "product":
            others = [others[0].at_first_entries()]
        reads = (
            spans._replace(strides=(spans.strides[0], 0)),
            columns.at_first_entries(),
            values.at_first_entries(),
            *others,
        )
        return EntryLoop(shape, tuple(_align(read, shape) for read in reads), (out,), job)

    def _loop(self, group: list[int], shape: Shape) -> Loop:
        reads: list[Access] = []
        body: list[Instruction] = []
        values: dict[int, int] = {}
        inside = set(group)

        def value(wanted: int) -> int:
            pending = [wanted]  # depth first, without recursion: a chain can be of any length
            while pending:
                position = pending.pop()
                if position in values:
                    continue
                node = self.nodes[position]
                if position in inside or position in self.inlined:
                    args = node.args[node.op == "lookup" :]
                    if missing := [arg for arg in args if arg not in values]:
                        pending += [position, *reversed(missing)]
                        continue
                    instruction = Instruction(node.op, tuple(values[arg] for arg in args), node.dtype)
                    if node.op == "lookup":
                        instruction = instruction._replace(detail=len(reads))
                        reads.append(_align(self._access(node.args[0]).at_first_entries(), shape))
                elif node.op == "constant" and node.shape == ():
                    instruction = Instruction("constant", (), node.dtype, node.detail)
                else:
                    instruction = Instruction("load", (), node.dtype, len(reads))
                    reads.append(_align(self._access(position), shape))
                values[position] = len(body)
                body.append(instruction)
            return values[wanted]

        writes, stores = [], []
        for position in group:
            if position in self.outputs or not inside.issuperset(self.consumers[position]):
                node = self.nodes[position]
                reduces = node.op in REDUCTIONS
                stores.append(
                    Store(value(node.args[0]), node.op) if reduces else Store(value(position), None)
                )
                writes.append(_align(self._access(position), shape))
        return Loop(_as_matrix(shape), tuple(reads), tuple(writes), tuple(body), tuple(stores))

    def _access(self, position: int) -> Access:
        """Return where a node's values lie, with one stride for each of its own axes."""
        if position in self.parts:
            return self.parts[position]
        views = []
        while (node := self.nodes[position]).op in VIEWS:
            views.append(node)
            (position,) = node.args
        if position not in self.buffers:
            data = node.detail if isinstance(node.detail, bytes) else None
            self.buffers[position] = Buffer(node.shape, node.dtype, data=data)
        access = _whole_buffer(self.buffers[position])
        for view in reversed(views):
            access = _view(view, self.nodes[view.args[0]].shape, access)
        return access


def connected_components(items: Sequence[Item], links: Iterable[tuple[Item, Item]]) -> list[list[Item]]:
    """Return the groups of items that links join. Groups, and their items, keep the order of `items`."""
    group_of = {item: [item] for item in items}
    for first, second in links:
        if group_of[first] is not group_of[second]:
            smaller, larger = sorted((group_of[first], group_of[second]), key=len)
            larger += smaller
            group_of.update(dict.fromkeys(smaller, larger))
    ordered: defaultdict[Item, list[Item]] = defaultdict(list)
    for item in items:
        ordered[group_of[item][0]].append(item)
    return list(ordered.values())


def dense_strides(shape: Shape) -> tuple[int, ...]:
    """Return the strides of C order. An axis of length 1 has stride 0, so it broadcasts as it stands."""
    return tuple(0 if dim == 1 else math.prod(map(capacity, shape[i + 1 :])) for i, dim in enumerate(shape))


def _whole_buffer(buffer: Buffer) -> Access:
    return Access(buffer, 0, dense_strides(buffer.shape))


def _view(node: Node, source_shape: Shape, source: Access) -> Access:
    """Apply a view's node to the access of its source."""
    buffer, offset, old = source
    layout = node.detail
    strides: Sequence[int]
    if node.op == "permute":
        strides = [old[axis] for axis in layout]
    elif node.op == "broadcast":
        strides = (0,) * (len(node.shape) - len(old)) + old
    elif node.op == "slice":
        offset += sum(start * stride for (start, _), stride in zip(layout, old, strict=True))
        strides = [step * stride for (_, step), stride in zip(layout, old, strict=True)]
    elif [dim for dim in node.shape if dim != 1] == [dim for dim in source_shape if dim != 1]:
        kept = (stride for dim, stride in zip(source_shape, old, strict=True) if dim != 1)
        strides = [0 if dim == 1 else next(kept) for dim in node.shape]
    else:
        strides = dense_strides(node.shape)  # the recorder has made the source dense
    return _window(buffer, offset, strides, node.shape)


def _window(buffer: Buffer, offset: int, strides: Sequence[int], shape: Shape) -> Access:
    return Access(buffer, offset, tuple(0 if d == 1 else s for d, s in zip(shape, strides, strict=True)))


def _is_column(shape: Shape) -> bool:
    return len(shape) == 1 and isinstance(shape[0], DynamicDim)


def _as_matrix(shape: Shape) -> Shape:
    """Give a shape at least two axes. A vector over the batch's rows becomes a column, any other a row."""
    return (*shape, 1) if _is_column(shape) else (1,) * (2 - len(shape)) + shape


def _align(access: Access, shape: Shape) -> Access:
    """Broadcast an access to the axes of `_as_matrix(shape)`."""
    strides = (0,) * (len(shape) - len(access.strides)) + access.strides
    return access._replace(strides=(*strides, 0) if _is_column(shape) else (0,) * (2 - len(shape)) + strides)


def copy_kernel(source: Buffer, target: Buffer) -> Loop:
    """Return a loop that copies one buffer to another of the same shape."""
    read, write = (_align(_whole_buffer(buffer), buffer.shape) for buffer in (source, target))
    body = (Instruction("load", (), source.dtype, 0),)
    return Loop(_as_matrix(source.shape), (read,), (write,), body, (Store(0, None),))


def _update_in_place(kernels: list[Kernel], updates: dict[Buffer, Buffer]) -> list[Kernel]:
    """Write each new value straight over its carried input, or copy it last if the old is still needed."""
    writers = {write.buffer: index for index, kernel in enumerate(kernels) for write in kernel.writes}
    overwritten = {carried: writers[new] for new, carried in updates.items()}
    still_needed = {
        read.buffer
        for index, kernel in enumerate(kernels)
        for read in kernel.reads
        if (writer := overwritten.get(read.buffer, math.inf)) < index
        or (writer == index and read != _align(_whole_buffer(read.buffer), read.buffer.shape))
    }
    in_place = {new: carried for new, carried in updates.items() if carried not in still_needed}

    def redirect(accesses: tuple[Access, ...]) -> tuple[Access, ...]:
        return tuple(a._replace(buffer=in_place.get(a.buffer, a.buffer)) for a in accesses)

    return [
        *(
            replace(kernel, reads=redirect(kernel.reads), writes=redirect(kernel.writes))
            for kernel in kernels
        ),
        *(copy_kernel(new, carried) for new, carried in updates.items() if carried in still_needed),
    ]
