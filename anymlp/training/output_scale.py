"""Finds the units of outputs that are no estimates of their targets, such as a log deviation or a logit.

Only the loss knows what such an output means. Its offset is that of the best constant outputs, and its scale
is how far it must move from there to be best for a single row. For a squared error, these would be the
targets' mean and deviation.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..backends import Backend, to_host
from ..data.statistics import Floats
from ..formulas.losses import output_delta, row_losses
from ..formulas.objective import Objective
from ..formulas.scaling import Scale

_ITERATIONS, _GROWTH = 300, 1.5  # of Rprop, whose steps then span all units of float32
_NOISE = 0.01  # a mean gradient below this share of the rows' own is as near 0 as a sample can tell
_ROUNDING = 1e3  # epsilons of the loss: a smaller change is none
_MAX_EXPONENT, _BISECTIONS = 128, 13  # they find a distance from 2⁻¹²⁸ to 2¹²⁸, to 2%
_ELEMENTS, _MIN_ROWS = 2**16, 8  # of the arrays that the loss is given at a time; for each output


class SampledLoss:
    """An objective's loss on a sample of targets, as a function of the last layer's z, on the host."""

    def __init__(self, objective: Objective, backend: Backend, targets: Floats) -> None:
        self._objective, self._backend, self.outputs = objective, backend, objective.architecture.outputs
        self.y = targets[: max(_MIN_ROWS, _ELEMENTS // self.outputs)]
        self.rounding = _ROUNDING * float(np.finfo(backend.widest_float).eps)

    def _call(self, formula: Callable[..., Floats], z: Floats, y: Floats) -> Floats:
        backend, (architecture, loss, _) = self._backend, self._objective
        arrays = (backend.put(a, backend.widest_float) for a in (z + np.zeros((len(y), 1)), y))
        return to_host(formula(backend.xp, architecture.output, loss, *arrays)).astype(float)

    def values(self, z: Floats, y: Floats) -> Floats:
        return self._call(row_losses, z, y)

    def size(self, z: Floats) -> float:
        """Return the mean magnitude of the rows' losses, against which rounding is measured."""
        return float(abs(self.values(z, self.y)).mean())

    def gradients(self, z: Floats, y: Floats | None = None) -> Floats:
        return self._call(output_delta, z, self.y if y is None else y)

    def estimates_targets(self) -> bool:
        """Whether each output has a column of targets, and in most rows the loss is least at that target."""
        if self.y.shape[1] != self.outputs:
            return False
        if self._objective.architecture.output.kind == "exp" or self._objective.loss._mixes_rows():
            return True
        nudge = _NOISE * np.where(np.ptp(self.y, axis=0), self.y.std(axis=0), abs(self.y[0]) + 1)
        is_least = (self.gradients(self.y + nudge) >= 0) & (self.gradients(self.y - nudge) <= 0)
        return bool((is_least.mean(axis=0) > 0.5).all())


def output_scale(loss: SampledLoss, kind: str | None) -> Scale:
    """Return each output's offset and scale. One with no best value, such as a logit, keeps 0 and 1."""
    if loss.y.shape[1] != loss.outputs and not np.ptp(loss.y, axis=0).any():
        raise ValueError(
            "y is the same in every row of the first fit, so the loss cannot tell the units of the outputs. "
            "Begin with rows that differ, or make the network with standardize=False"
        )
    offsets = _best_constant(loss)
    distances = _distances_to_best(loss, offsets)
    gradients = loss.gradients(offsets)
    has_best = distances * abs(gradients).mean(axis=0) > loss.rounding**0.5 * loss.size(offsets)
    offsets = offsets + distances * _spread_among_equals(gradients)
    offsets, distances = np.where(has_best, offsets, 0.0)[None], np.where(has_best, distances, 1.0)[None]
    return Scale(np.zeros_like(offsets), np.exp(offsets)) if kind == "exp" else Scale(offsets, distances)


def _spread_among_equals(gradients: Floats) -> Floats:
    """Give outputs with the same gradient in every row distinct numbers from -1 to 1, and the others 0.

    The components of a mixture are such outputs. While they are alike, they lie at a saddle of the loss.
    """
    shares = (gradients / abs(gradients).max(axis=0)).astype(np.float32)  # equal but for rounding is equal
    _, groups, counts = np.unique(shares, axis=1, return_inverse=True, return_counts=True)
    spread = np.zeros(gradients.shape[1])
    for group in np.flatnonzero(counts > 1):
        spread[groups.ravel() == group] = np.linspace(-1, 1, counts[group])
    return spread


def _best_constant(loss: SampledLoss) -> Floats:
    """Minimise the loss over constant outputs by Rprop (Riedmiller and Braun, 1993).

    It reads only the gradient's signs, so it needs neither units nor smoothness. All outputs move at once, so
    the components of a mixture stay alike, and none is left without rows.
    """
    largest = float(abs(loss.y).max())
    starts = [np.full(loss.outputs, each) for each in (0.0, 1.0, math.log1p(largest), largest)]
    best = z = next((each for each in starts if math.isfinite(loss.size(each))), starts[0])
    steps, last = np.ones_like(z), np.zeros_like(z)
    for _ in range(_ITERATIONS):
        gradients, size = loss.gradients(z), loss.size(z)
        mean, spread = gradients.mean(axis=0), abs(gradients).mean(axis=0)
        if np.isfinite(spread + size).all():
            is_done = (abs(mean) <= _NOISE * spread) | (spread * steps <= loss.rounding * size)
            best, direction = z, np.where(is_done, 0, -np.sign(mean))
            steps *= np.select([direction * last > 0, direction * last < 0], [_GROWTH, 0.5], 1)
            last = direction
        else:  # the step has left the loss's domain
            steps /= 2
        if not last.any():
            break
        z = best + last * steps
    return best


def _distances_to_best(loss: SampledLoss, offsets: Floats) -> Floats:
    """Return, for each output, the RMS distance at which a row's gradient by it changes its sign.

    Rows whose loss falls without end do not count. If all are such, the result is NaN. The distance is halved
    while twice as far the loss is not finite, or has risen faster than a cubic: training would start there.
    """
    count = loss.outputs
    sample = loss.y[: max(_MIN_ROWS, _ELEMENTS // count**2)]
    gradients, least = loss.gradients(offsets, sample), loss.values(offsets, sample).mean()

    def of_outputs(outputs: NDArray[np.intp]) -> Floats:
        """Search for each row with each of these outputs, as one batch."""
        y, signs = np.tile(sample, (len(outputs), 1)), -np.sign(gradients[:, outputs].T.ravel())
        is_moved = np.repeat(outputs, len(sample))[:, None] == np.arange(count)

        def moved(steps: Floats) -> Floats:
            return np.where(is_moved, offsets + steps[:, None], offsets)

        def slopes(exponents: Floats) -> Floats:
            return signs * loss.gradients(moved(signs * 2**exponents), y)[is_moved]

        def rise(distances: Floats) -> Floats:
            sides = [loss.values(moved(np.repeat(side * distances, len(sample))), y) for side in (-1, 1)]
            return np.reshape(sides, (2, len(outputs), -1)).mean(axis=2).max(axis=0) - least

        low, high = np.full((2, len(y)), [[-_MAX_EXPONENT], [_MAX_EXPONENT]], float)
        for _ in range(_BISECTIONS):
            falls = slopes(middle := (low + high) / 2) < 0
            low, high = np.where(falls, middle, low), np.where(falls, high, middle)
        has_best, squares = (a.reshape(len(outputs), -1) for a in (slopes(high) > 0, 4**high))
        distances = np.sqrt((squares * has_best).sum(axis=1) / has_best.sum(axis=1))
        for _ in range(2 * _MAX_EXPONENT):
            far, near = rise(2 * distances), rise(distances) + distances * abs(gradients[:, outputs]).mean(0)
            if not (is_steep := np.isfinite(distances) & ~(np.isfinite(far) & (far <= 2**3 * near))).any():
                break
            distances = np.where(is_steep, distances / 2, distances)
        return distances

    pieces = min(count, math.ceil(len(sample) * count**2 / _ELEMENTS))
    return np.concatenate([*map(of_outputs, np.array_split(np.arange(count), pieces))])
