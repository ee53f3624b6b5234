"""Checks weights and biases that a user brings."""

from collections.abc import Sequence
from typing import Any

from .. import backends
from ..backends import Backend
from ..formulas.architecture import Parameters, member_count, stack_members
from .inputs import open_array


def read_weights(weights: Sequence[Any], biases: Sequence[Any]) -> tuple[Parameters, list[int], Backend, str]:
    """Copies in the network's own layout, the layer sizes, and the arrays' backend and dtype."""
    if not isinstance(weights, list | tuple) or not isinstance(biases, list | tuple):
        raise TypeError("weights and biases must be lists with an array for each layer")
    if not weights or len(weights) != len(biases):
        raise ValueError(
            f"each layer needs weights and biases, but there are {len(weights)} and {len(biases)}"
        )
    backend = backends.of(weights[0])
    with backend.active():
        if getattr(weights[0], "ndim", None) == 3:
            return _read_members(weights, biases)
        matrices = [open_array(f"weights[{i}]", array, backend) for i, array in enumerate(weights)]
        vectors = [open_array(f"biases[{i}]", array, backend) for i, array in enumerate(biases)]
        # Lists have no dtype of their own, so they follow the arrays.
        given = zip((*matrices, *vectors), (*weights, *biases), strict=True)
        dtypes = {source.float_dtype for source, array in given if hasattr(array, "dtype")}
        dtype = "float32" if dtypes == {"float32"} else backend.widest_float
        sizes = [matrices[0].width]
        for matrix, vector in zip(matrices, vectors, strict=True):
            if matrix.was_vector or matrix.width != sizes[-1] or not matrix.width:
                shape = (matrix.rows,) if matrix.was_vector else (matrix.rows, matrix.width)
                inputs = "inputs" if matrix is matrices[0] else sizes[-1]
                raise ValueError(f"{matrix.name} must have shape (outputs, {inputs}), not {shape}")
            if (vector.rows, vector.width) != (matrix.rows, 1):
                raise ValueError(
                    f"{vector.name} must have shape ({matrix.rows},), one for each row of {matrix.name}, "
                    f"not {(vector.rows,) if vector.was_vector else (vector.rows, vector.width)}"
                )
            matrix.require_finite(dtype)
            vector.require_finite(dtype)
            sizes.append(matrix.rows)
        parameters = {
            name: tuple(backend.copy(source.array.mT, dtype) for source in sources)
            for name, sources in (("weights", matrices), ("biases", vectors))
        }
    return parameters, sizes, backend, dtype


def _read_members(
    weights: Sequence[Any], biases: Sequence[Any]
) -> tuple[Parameters, list[int], Backend, str]:
    count = weights[0].shape[0] and member_count(weights[0].shape[0])
    for arrays, rank in ((weights, 3), (biases, 2)):
        if not count or not all(getattr(a, "ndim", None) == rank and a.shape[0] == count for a in arrays):
            raise ValueError(
                f"weights[0] has {count} members on its first axis, so every array must have them"
            )
    members = [read_weights([w[k, ...] for w in weights], [c[k, ...] for c in biases]) for k in range(count)]
    _, sizes, backend, dtype = members[0]
    return stack_members(backend.xp, [member[0] for member in members]), sizes, backend, dtype
