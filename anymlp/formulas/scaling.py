"""Converts between the user's units and the scaled units in which a network trains."""

from typing import Any, NamedTuple

import numpy as np

from ..backends import Array, Namespace
from .architecture import Architecture
from .layers import Parameters


class Scale(NamedTuple):
    """Each column's mean and deviation, as rows in the widest float dtype. A deviation may be infinite."""

    mean: Array
    deviation: Array


# float32 has about 7 digits. When a mean takes up 3 of them, numbers in the user's units need float64.
_LARGEST_FLOAT32_OFFSET = 1000
# Deviations under 1e-30 need float64 too: float32 ends near 1e-38, below which compiled code gives 0.
_SMALLEST_FLOAT32_DEVIATION = 1e-30


def exact_dtype(dtype: str, *scales: Scale | None) -> str:
    """Return `dtype`, or "float64" if values in the user's units have a large offset or a tiny deviation."""
    for mean, deviation in filter(None, scales) if dtype == "float32" else ():
        least = np.maximum(abs(mean) / _LARGEST_FLOAT32_OFFSET, _SMALLEST_FLOAT32_DEVIATION)
        if np.count_nonzero(deviation < least):
            return "float64"
    return dtype


class Scaling(NamedTuple):
    """The scales of a network's two sides. None leaves a side as it is."""

    inputs: Scale | None = None
    targets: Scale | None = None


def box_scale(box: Any) -> Scale:
    """Return the scale that maps a (low, high) for each column to 0 and 1, as a `HashGrid` needs."""
    low, high = np.array(box, float).T[:, None].copy()
    return Scale(low, high - low)


def to_scaled(xp: Namespace, values: Array, scale: Scale | None, dtype: Any) -> Array:
    """Return (values - mean) / deviation. The cast comes last, so that a large offset costs no precision."""
    if scale is not None:
        values = (values - scale.mean) / scale.deviation  # in the scale's dtype, which is the widest
    return values if values.dtype == dtype else xp.astype(values, dtype)


def to_user(xp: Namespace, values: Array, scale: Scale | None, dtype: Any) -> Array:
    if scale is not None:
        values = xp.astype(values, scale.mean.dtype, copy=False) * scale.deviation + scale.mean
    return xp.astype(values, dtype, copy=False)


def jacobian_to_user(xp: Namespace, jacobian: Array, scaling: Scaling, dtype: Any) -> Array:
    """Convert derivatives of outputs by inputs, (..., outputs, inputs), to the user's units."""
    if scaling.inputs is not None:
        jacobian = xp.astype(jacobian, scaling.inputs.mean.dtype, copy=False) / scaling.inputs.deviation
    if scaling.targets is not None:
        jacobian = jacobian * scaling.targets.deviation.mT
    return xp.astype(jacobian, dtype, copy=False)


def hessian_to_user(xp: Namespace, hessian: Array, scaling: Scaling, dtype: Any) -> Array:
    """Convert second derivatives, (rows, outputs, inputs, inputs), to the user's units."""
    if scaling.inputs is not None:
        deviation = scaling.inputs.deviation
        hessian = xp.astype(hessian, deviation.dtype, copy=False) / deviation / deviation.mT
    if scaling.targets is not None:
        hessian = hessian * scaling.targets.deviation.mT[..., None]
    return xp.astype(hessian, dtype, copy=False)


def fold(architecture: Architecture, parameters: Parameters, scaling: Scaling) -> Parameters:
    """Return parameters that take and give the user's units, at each end that is an affine map."""
    folded = dict(parameters)
    if scaling.inputs and architecture.input_map:
        matrix, row = architecture.input_map
        folded[matrix] = folded[matrix] / scaling.inputs.deviation.mT
        folded[row] = folded[row] - scaling.inputs.mean @ folded[matrix]
    if scaling.targets and architecture.output_map:
        matrix, row = architecture.output_map
        folded[matrix] = folded[matrix] * scaling.targets.deviation
        folded[row] = folded[row] * scaling.targets.deviation + scaling.targets.mean
    return folded


def fold_gradient(architecture: Architecture, gradient: Parameters, scaling: Scaling) -> Parameters:
    """Turn a gradient by some parameters into that by `fold`'s result, by the chain rule."""
    folded = dict(gradient)
    if scaling.inputs and architecture.input_map:
        matrix, row = architecture.input_map
        folded[matrix] = folded[matrix] * scaling.inputs.deviation.mT + scaling.inputs.mean.mT * folded[row]
    if scaling.targets and architecture.output_map:
        for name in architecture.output_map:
            folded[name] = folded[name] / scaling.targets.deviation
    return folded


def on_logits(scaling: Scaling, kind: str | None) -> Scaling:
    """Restate a host scaling so that its target side applies to the last z: a factor on exp(z) shifts z."""
    if kind != "exp" or scaling.targets is None:
        return scaling
    factor = scaling.targets.deviation
    return scaling._replace(targets=Scale(np.log(factor), np.ones_like(factor)))


def between(old: Scale | None, new: Scale | None) -> Scale | None:
    """Return the scale with which `fold` leads from the units of `old` (None: the user's) to `new`'s."""
    if new is None:
        return old
    mean, deviation = old or (0.0, 1.0)
    ratio = np.where(deviation == new.deviation, 1.0, deviation / new.deviation)  # both may be infinite
    return Scale((mean - new.mean) / new.deviation, ratio)
