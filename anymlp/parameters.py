"""Converts between a network's parameters, in scaled units, and the arrays that users read and set."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import arguments, backends, trees
from .backends import Array, Backend, nan_unless_finite
from .data.dataset import scale_on
from .data.inputs import open_array, require_no_mask
from .formulas import propagation
from .formulas.architecture import Architecture, member_count
from .formulas.initialization import stack_members
from .formulas.layers import Parameters
from .formulas.scaling import Scale, Scaling, between, exact_dtype, fold, fold_gradient, on_logits
from .state import Model, State

_NARROW = 32  # units in the last hidden layer


def _next_to_dense(architecture: Architecture, scaling: Scaling) -> Scaling:
    """Return the sides of a scaling that lie next to a dense layer, restated for the last z."""
    dense = architecture.dense
    inputs = scaling.inputs if dense and architecture.input_map == dense[0] else None
    return on_logits(Scaling(inputs, architecture.output_map and scaling.targets), architecture.output.kind)


def _placed(model: Model, scaling: Scaling, dtype: str | None = None) -> Scaling:
    inputs, targets = _next_to_dense(model.architecture, scaling)
    return Scaling(scale_on(model.backend, inputs, dtype), scale_on(model.backend, targets, dtype))


def in_user_units(model: Model) -> Parameters:
    """Fold the scaling into the dense layers next to it, in the widest dtype: large offsets cancel there."""
    state = model.state  # read once, since another thread may replace it
    return fold(model.architecture, state.parameters, _placed(model, state.scaling or Scaling()))


def gradient_in_user_units(model: Model, gradient: Parameters, scaling: Scaling) -> Parameters:
    """Turn a gradient by the parameters inside a finite scaling into that by `in_user_units`."""
    return fold_gradient(
        model.architecture, gradient, _placed(model, scaling, _user_dtype(model, model.backend))
    )


def _user_dtype(model: Model, backend: Backend) -> str:
    return (
        exact_dtype(model.architecture.dtype, *model.state.scaling or ())
        if backend.has_float64
        else "float32"
    )


def _finite(scale: Scale) -> Scale:
    """Give constant columns, whose deviation is infinite, a deviation of their own size."""
    return Scale(
        scale.mean, np.where(np.isinf(scale.deviation), np.maximum(abs(scale.mean), 1), scale.deviation)
    )


def with_finite_scaling(model: Model) -> tuple[Parameters, Scaling]:
    """Return the same network with constant columns ignored by weights of 0, not infinite deviations."""
    architecture, state = model.architecture, model.state
    parameters, scaling = state.parameters, state.scaling or Scaling()
    inputs = scaling.inputs and _next_to_dense(architecture, scaling).inputs
    if not inputs or backends.extremes(inputs.deviation)[1] < math.inf:
        return parameters, scaling
    name = architecture.dense[0].matrix
    varies = model.backend.put(np.isfinite(inputs.deviation).mT, architecture.dtype)
    return {**parameters, name: parameters[name] * varies}, scaling._replace(inputs=_finite(inputs))


def as_lists(
    model: Model, arrays: Parameters, backend: Backend, copies: bool
) -> tuple[list[Array], list[Array]]:
    """Put the dense layers' entries on a backend, in the shapes of `MLP.weights` and `MLP.biases`.

    Without `copies`, the weights are transposed views, which are far quicker to make.
    """
    dense, dtype = model.architecture.dense, _user_dtype(model, backend)
    if copies:
        weights = [backend.copy(arrays[w].mT, dtype) for w, _ in dense]
        return weights, [backend.copy(arrays[c][..., 0, :], dtype) for _, c in dense]
    weights = [backend.take_back(arrays[w], dtype).mT for w, _ in dense]
    return weights, [backend.take_back(arrays[c], dtype)[..., 0, :] for _, c in dense]


def with_weights(model: Model, weights: Sequence[Any], biases: Sequence[Any], description: str) -> State:
    """Return the state with a user's weights and biases. A weight makes a constant input count."""
    architecture, state = model.architecture, model.state
    read, sizes, _, _ = read_weights(weights, biases, is_chain=architecture.is_sizes_only)
    names = [name for column in zip(*architecture.dense, strict=True) for name in column]
    if [tuple(a.shape) for a in read.values()] != [tuple(state.parameters[name].shape) for name in names]:
        members = f"{read['weights.0'].shape[0]} members of " if read["weights.0"].ndim == 3 else ""
        raise ValueError(f"these weights make {members}the sizes {sizes}, but the network is {description}")
    given = {
        name: backends.host().put(array, "float64") for name, array in zip(names, read.values(), strict=True)
    }
    scaling = state.scaling or Scaling()
    dense = _next_to_dense(architecture, scaling)
    if inputs := dense.inputs:
        finite = _finite(inputs)
        has_weight = given[names[0]].any(axis=-1).reshape(-1, architecture.inputs).any(axis=0)
        scaling = scaling._replace(
            inputs=Scale(inputs.mean, np.where(has_weight, finite.deviation, inputs.deviation))
        )
        dense = dense._replace(inputs=finite)
    change = Scaling(*(between(None, scale) for scale in dense))
    return _with_arrays(model, fold(architecture, given, change), "these weights")._replace(scaling=scaling)


def with_parameters(model: Model, values: Mapping[str, Any]) -> State:
    if not isinstance(values, Mapping):
        raise TypeError(f"values must be a dict of arrays by name, not {type(values).__name__}")
    known = model.state.parameters
    given = {
        name: _read_array(
            name, array, tuple(known[arguments.choice("a parameter's name", name, known)].shape)
        )
        for name, array in values.items()
    }
    return _with_arrays(model, given, "these parameters")


def _read_array(name: str, data: Any, shape: tuple[int, ...]) -> Array:
    """Return a user's finite numbers as a host array of float64."""
    require_no_mask(name, data)
    array = backends.to_host(backends.detached(data) if backends.is_foreign(data) else data)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    opened = open_array(name, array.reshape(-1, shape[-1]), backends.host())
    opened.require_finite("float64")
    return np.array(opened.array, float).reshape(shape)


def _with_arrays(model: Model, arrays: Parameters, what: str) -> State:
    placed = {name: model.backend.copy(array, model.architecture.dtype) for name, array in arrays.items()}
    require_finite(placed, model.backend, what)
    return model.state._replace(parameters={**model.state.parameters, **placed})


def require_finite(arrays: Any, backend: Backend, what: str) -> None:
    """Refuse a tree of arrays in which a cast to float32 has made infinities."""
    with backend.computing():
        if float(sum(nan_unless_finite(backend.xp, array) for array in trees.leaves(arrays))) != 0:
            raise ValueError(f"{what} overflow float32")


def require_no_cancellation(model: Model) -> None:
    """Refuse to round a network to float32 if that may move its outputs by 1e-4 of their scale.

    A narrow network is seldom that precise itself, and is allowed 1e-3. Only a network with a target scale
    says how much its outputs vary.
    """
    architecture, state, last = model.architecture, model.state, model.architecture.output_map
    if not (last and state.scaling and state.scaling.targets) or architecture.tables or architecture.guards:
        return
    x = np.random.default_rng(0).uniform(-1, 1, (64, architecture.inputs))
    exact = {name: backends.to_host(each) for name, each in state.parameters.items()}
    rounded = {name: each.astype("float32") for name, each in exact.items()}
    with np.errstate(all="ignore"):
        if architecture.log_inputs:  # it is their logarithms that lie between -1 and 1
            x = np.where(architecture.log_inputs, np.exp(x / exact["log_factors.0"]), x)
        *_, hidden, z = propagation.forward(np, architecture, exact, x)
        found = abs(propagation.forward(np, architecture, rounded, x.astype("float32"))[-1] - z)
        # A long sum may round worse at other rows, or in another order.
        bound = np.finfo("float32").eps * abs(hidden) @ abs(exact[last.matrix])
        share = np.maximum(found, bound).max() / abs(z).max(initial=1)
    if share > (1e-4 if hidden.shape[-1] > _NARROW else 1e-3):
        raise ValueError(
            f"this network has large weights that cancel, so float32 may change its outputs by {share:.0e} "
            "of their scale: keep it in float64, or ask approximate for a small one with max_units="
        )


def read_scaling(
    architecture: Architecture, standardize: bool, input_scale: Any, target_scale: Any
) -> Scaling | None:
    """Check the scaling that a user brings with weights. Returns None if the first fit is to learn one."""

    def scale(name: str, given: Any, width: int) -> Scale | None:
        if given is None:
            return None
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError(f"{name} must be the pair (mean, deviation)")
        mean, deviation = (_read_array(f"{name}[{i}]", each, (width,))[None] for i, each in enumerate(given))
        arguments.real(f"each deviation of {name}", deviation.min(), above=0)
        return Scale(mean, deviation)

    scaling = Scaling(
        scale("input_scale", input_scale, architecture.inputs),
        scale("target_scale", target_scale, architecture.outputs),
    )
    if scaling.targets and architecture.output.kind != "identity":
        raise ValueError("target_scale needs output='identity'")
    if not arguments.flag("standardize", standardize):
        return scaling
    if any(scaling):
        raise ValueError("standardize=True learns a scaling, so leave out input_scale and target_scale")
    return None


def read_weights(
    weights: Sequence[Any], biases: Sequence[Any], is_chain: bool = True
) -> tuple[Parameters, list[int], Backend, str]:
    """Check a user's weights. Returns copies as parameters, the sizes, and the arrays' backend and dtype.

    In a chain, each layer takes as many inputs as the one before has outputs.
    """
    if not isinstance(weights, list | tuple) or not isinstance(biases, list | tuple):
        raise TypeError("weights and biases must be lists with an array for each layer")
    if not weights or len(weights) != len(biases):
        raise ValueError(
            f"each layer needs weights and biases, but there are {len(weights)} and {len(biases)}"
        )
    weights, biases = ([*map(backends.readable, arrays)] for arrays in (weights, biases))
    backend = backends.of(weights[0])
    with backend.active():
        if getattr(weights[0], "ndim", None) == 3:
            return _read_members(weights, biases, is_chain)
        matrices = [open_array(f"weights[{i}]", array, backend) for i, array in enumerate(weights)]
        vectors = [open_array(f"biases[{i}]", array, backend) for i, array in enumerate(biases)]
        # Lists have no dtype of their own, so they follow the arrays.
        given = zip((*matrices, *vectors), (*weights, *biases), strict=True)
        dtypes = {source.float_dtype for source, array in given if hasattr(array, "dtype")}
        dtype = "float32" if dtypes == {"float32"} else backend.widest_float
        sizes = [matrices[0].width]
        for matrix, vector in zip(matrices, vectors, strict=True):
            if matrix.was_vector or (is_chain and matrix.width != sizes[-1]) or not matrix.width:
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
            f"{name}.{index}": backend.copy(source.array.mT, dtype)
            for name, sources in (("weights", matrices), ("biases", vectors))
            for index, source in enumerate(sources)
        }
    return parameters, sizes, backend, dtype


def _read_members(
    weights: Sequence[Any], biases: Sequence[Any], is_chain: bool
) -> tuple[Parameters, list[int], Backend, str]:
    count = weights[0].shape[0] and member_count(weights[0].shape[0])
    for arrays, rank in ((weights, 3), (biases, 2)):
        if not count or not all(getattr(a, "ndim", None) == rank and a.shape[0] == count for a in arrays):
            raise ValueError(
                f"weights[0] has {count} members on its first axis, so every array must have them"
            )
    members = [
        read_weights([w[k, ...] for w in weights], [c[k, ...] for c in biases], is_chain)
        for k in range(count)
    ]
    _, sizes, backend, dtype = members[0]
    return stack_members(backend.xp, [member[0] for member in members]), sizes, backend, dtype
