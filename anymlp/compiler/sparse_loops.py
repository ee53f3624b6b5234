"""Makes the work on a `scatter_add`'s result follow the entries that it touched, and not the table's size.

The sums live in a buffer of zeros, so nothing has to fill it. Their last reader puts the zeros back.
"""

from collections.abc import Sequence
from dataclasses import replace

from .graph import Role
from .kernels import Access, EntryLoop, Instruction, Kernel, Loop, Scatter, SparseLoop


def with_sparse_loops(kernels: Sequence[Kernel]) -> list[Kernel]:
    """End the uses of each `Scatter`'s sums with a `SparseLoop`.

    That is the last reader itself if it changes nothing where a sum is 0. Otherwise it only clears the sums.
    Sums that are merely added to a carried matrix need neither: the `Scatter` adds to that matrix itself.
    """
    found = list(kernels)
    for scatter in (kernel for kernel in kernels if kernel.writes[0].buffer.role is Role.SUMS):
        sums = scatter.writes[0]
        last = max(i for i, kernel in enumerate(found) if any(r.buffer is sums.buffer for r in kernel.reads))
        reader = found[last]
        if isinstance(scatter, EntryLoop):
            found.insert(last + 1, replace(scatter, job="clear"))
            continue
        assert isinstance(scatter, Scatter)
        if isinstance(reader, Loop) and _only_adds(reader, sums, found):
            found[found.index(scatter)] = replace(scatter, writes=(reader.writes[0].at_first_entries(),))
            del found[last]
        elif isinstance(reader, Loop) and _skips_zeros(reader, sums):
            found[last] = _sparse_loop(reader, scatter)
        else:
            found.insert(last + 1, _sparse_loop(Loop(sums.buffer.shape, (), (), (), ()), scatter))
    return found


def _sparse_loop(loop: Loop, scatter: Scatter) -> SparseLoop:
    reads = (*map(Access.at_first_entries, loop.reads), *scatter.reads[: scatter.terms])
    writes = (*map(Access.at_first_entries, loop.writes), *scatter.writes)
    return SparseLoop(scatter.shape, reads, writes, loop, scatter.groups)


def _only_adds(loop: Loop, sums: Access, kernels: Sequence[Kernel]) -> bool:
    """Whether the loop adds the sums to a matrix in place, and no other kernel reads either of them."""
    buffers = {sums.buffer, loop.writes[0].buffer}
    return (
        _skips_zeros(loop, sums)
        and sorted(each.op for each in loop.body) == ["add", "astype", "load", "load", "where"]
        and len({*loop.body[loop.body[-1].args[1]].args}) == 2
        and not any(read.buffer in buffers for k in kernels if k is not loop for read in k.reads)
    )


def _skips_zeros(loop: Loop, sums: Access) -> bool:
    """Whether each store is `where(astype(sums, bool), new, old)`, in place, and all have one layout."""
    body, layout = loop.body, loop.writes[0].strides

    def loaded(instruction: Instruction) -> Access | None:
        return loop.reads[instruction.detail] if instruction.op == "load" else None

    def is_guarded(value: Instruction, write: Access) -> bool:
        if value.op != "where" or (condition := body[value.args[0]]).op != "astype":
            return False
        return (
            loaded(body[condition.args[0]]) == (sums.buffer, 0, layout)
            and loaded(body[value.args[2]]) == write
        )

    return (
        loop.shape == sums.buffer.shape
        and all(each.op != "lookup" for each in body)
        and all(read.strides == layout or not read.strides[-2] for read in loop.reads)
        and all(read.strides == layout for read in loop.reads if read.buffer is sums.buffer)
        and all(
            not store.reduction and is_guarded(body[store.value], write)
            for store, write in zip(loop.stores, loop.writes, strict=True)
        )
    )
