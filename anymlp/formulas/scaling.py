"""Between the user's units and the scaled units in which a network trains."""

from typing import Any, NamedTuple

import numpy as np

from ..backends import Array, Namespace
from .architecture import Parameters


class Scale(NamedTuple):
    """Rows with an entry for each column, in the widest float dtype at hand. A deviation may be infinite."""

    mean: Array
    deviation: Array


# float32 has about 7 digits. When a mean takes up 3 of them, numbers in the user's units need float64.
_LARGEST_FLOAT32_OFFSET = 1000


def exact_dtype(dtype: str, *scales: Scale | None) -> str:
    """The dtype that does justice, in the user's units, to a network of `dtype` with these host scales."""
    is_offset = any(s and (abs(s.mean) > _LARGEST_FLOAT32_OFFSET * s.deviation).any() for s in scales)
    return "float64" if is_offset else dtype


class Scaling(NamedTuple):
    inputs: Scale | None = None
    targets: Scale | None = None


def to_scaled(xp: Namespace, values: Array, scale: Scale | None, dtype: Any) -> Array:
    """The cast comes last, so that a large offset costs no precision."""
    if scale is not None:
        values = (xp.astype(values, scale.mean.dtype, copy=False) - scale.mean) / scale.deviation
    return xp.astype(values, dtype, copy=False)


def to_user(xp: Namespace, values: Array, scale: Scale | None, dtype: Any) -> Array:
    if scale is not None:
        values = xp.astype(values, scale.mean.dtype, copy=False) * scale.deviation + scale.mean
    return xp.astype(values, dtype, copy=False)


def slopes_to_user(xp: Namespace, slopes: Array, scaling: Scaling, dtype: Any) -> Array:
    """Derivatives of outputs by inputs, (..., outputs, inputs)."""
    if scaling.inputs is not None:
        slopes = xp.astype(slopes, scaling.inputs.mean.dtype, copy=False) / scaling.inputs.deviation
    if scaling.targets is not None:
        slopes = slopes * scaling.targets.deviation.mT
    return xp.astype(slopes, dtype, copy=False)


def fold(parameters: Parameters, scaling: Scaling) -> Parameters:
    """Parameters that compute the same function from and to the user's units."""
    weights, biases = list(parameters["weights"]), list(parameters["biases"])
    if scaling.inputs is not None:
        weights[0] = weights[0] / scaling.inputs.deviation.mT
        biases[0] = biases[0] - scaling.inputs.mean @ weights[0]
    if scaling.targets is not None:
        weights[-1] = weights[-1] * scaling.targets.deviation
        biases[-1] = biases[-1] * scaling.targets.deviation + scaling.targets.mean
    return {"weights": tuple(weights), "biases": tuple(biases)}


def on_logits(scaling: Scaling, kind: str | None) -> Scaling:
    """The host scaling whose target side applies to the last z. A factor on exp(z) is a shift of z."""
    if kind != "exp" or scaling.targets is None:
        return scaling
    factor = scaling.targets.deviation
    return scaling._replace(targets=Scale(np.log(factor), np.ones_like(factor)))


def between(old: Scale | None, new: Scale | None) -> Scale | None:
    """The host scale with which `fold` leads from the units of `old` (None: the user's) to `new`'s."""
    if new is None:
        return old
    mean, deviation = old or (0.0, 1.0)
    ratio = np.where(deviation == new.deviation, 1.0, deviation / new.deviation)  # both may be infinite
    return Scale((mean - new.mean) / new.deviation, ratio)
