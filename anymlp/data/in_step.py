"""Checks and scales a batch inside a compiled step.

The step only notices that something is wrong. The host's checks, in `checks.py` and `dataset.py`, then have
the last word and name the cause. So all that those refuse must be noticed here, and noticing more is safe.
"""

import math

from array_api_compat import device

from ..backends import Array, Namespace, nan_unless_finite
from ..formulas.activations import exp_limit
from ..formulas.architecture import FLOAT32_INTEGERS, Architecture
from ..formulas.losses import Likelihood
from ..formulas.objective import Examples, Objective
from ..formulas.scaling import Scale, to_scaled
from .checks import SUM_TOLERANCE, are_labels


def _nan_if_any(xp: Namespace, is_wrong: Array, dtype: str) -> Array:
    return xp.sum(
        xp.where(is_wrong, math.nan, xp.asarray(0, dtype=getattr(xp, dtype), device=device(is_wrong)))
    )


def _overflows(xp: Namespace, given: Array, scaled: Array, dtype: str) -> Array:
    """Return NaN if an entry is not finite in this dtype, before or after scaling, and otherwise 0."""
    given, scaled = (xp.astype(each, getattr(xp, dtype)) for each in (given, scaled))
    return nan_unless_finite(xp, scaled * 0 * given)


def scaled_inputs(
    xp: Namespace, architecture: Architecture, x: Array, scale: Scale | None
) -> tuple[Array, Array]:
    """Return the scaled inputs, and a probe: 0 if they are sound, and otherwise NaN."""
    scaled = to_scaled(xp, x, scale, getattr(xp, architecture.input_dtype))
    probe = _overflows(xp, x, scaled, architecture.dtype)
    if architecture.log_inputs:
        probe = probe + _nan_if_any(xp, (x <= 0) & xp.asarray([architecture.log_inputs]), architecture.dtype)
    if architecture.id_counts:
        probe = probe + nan_if_bad_id(xp, architecture, x)
    return scaled, probe


def nan_if_bad_id(xp: Namespace, architecture: Architecture, x: Array) -> Array:
    """Return 0 if all the ids in the unscaled x are valid, and otherwise NaN."""
    exact = FLOAT32_INTEGERS if x.dtype == xp.float32 else math.inf
    limits = [min(architecture.id_counts.get(column, 0), exact) for column in range(architecture.inputs)]
    limit = xp.asarray([limits], dtype=x.dtype, device=device(x))
    return _nan_if_any(xp, (limit > 0) & ((x < 0) | (x >= limit) | (x != xp.floor(x))), architecture.dtype)


def scaled_targets(
    xp: Namespace, objective: Objective, batch: Examples[Array], scale: Scale | None
) -> tuple[Array, Array]:
    """Return the targets as the loss takes them, and a probe.

    Under a user's loss they keep their units, and `scale` is the one to undo on the last z.
    """
    (architecture, loss, _), y, weights = objective, batch.y, batch.target_weights
    dtype, kind, is_raw = architecture.dtype, architecture.output.kind, loss._takes_raw_targets
    probe: Array = 0.0
    if weights is not None:
        probe = _nan_if_any(xp, weights < 0, dtype) + _nan_if_any(xp, ~(xp.sum(weights) > 0), dtype)
        probe = probe + nan_unless_finite(xp, weights)
        if y.shape[-1] == architecture.outputs:  # a gap gets a target that any built-in loss can take
            filler = xp.astype(scale.mean + scale.deviation, y.dtype) if scale else 1.0
            y = xp.where((weights > 0) | xp.isfinite(y), y, filler)
    if are_labels(y.shape[-1], architecture):
        one_hot = xp.astype(y == xp.arange(architecture.outputs, dtype=y.dtype), getattr(xp, dtype))
        return one_hot, probe + _nan_if_any(xp, xp.sum(one_hot, axis=-1, keepdims=True) != 1, dtype)

    wanted = scale.mean.dtype if scale and is_raw else getattr(xp, dtype)
    scaled = to_scaled(xp, y, None if is_raw else scale, wanted)
    probe = probe + _overflows(xp, y, scaled, dtype)
    if isinstance(loss, Likelihood):
        probe = probe + _nan_if_any(xp, loss.refuses(y), dtype)
    elif kind == "sigmoid" and not is_raw:
        probe = probe + _nan_if_any(xp, (y < 0) | (y > 1), dtype)
    if kind == "exp":
        reach = math.exp(exp_limit(xp, dtype)) / 2  # the margin covers the rounding of the host's bound
        probe = probe + _nan_if_any(
            xp, scaled > (reach * xp.exp(scale.mean) if scale and is_raw else reach), dtype
        )
    if isinstance(loss, Likelihood) and kind == "softmax":
        sums = xp.sum(scaled, axis=-1, keepdims=True)
        scaled, probe = scaled / sums, probe + _nan_if_any(xp, abs(sums - 1) > 0.99 * SUM_TOLERANCE, dtype)
    return scaled, probe
