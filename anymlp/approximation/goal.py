"""The error that each output is allowed, and the scaled targets and weights of a least-squares fit."""

from typing import Any, NamedTuple

import numpy as np

from ..surrogates.box import Floats, unit_scale
from ..toolkit import Scale, arguments, to_scaled

_DEFAULT_TOLERANCE = 1e-6  # of each output's size
_TINY = np.finfo(float).tiny
_MAX_WEIGHT = 1e12  # the largest factor on a sample's error, relative to the least


class Tolerance(NamedTuple):
    """What the user has asked for: |error| <= absolute + relative |f|."""

    absolute: float | tuple[float, ...] | None
    relative: float | tuple[float, ...]

    @classmethod
    def checked(cls, absolute: Any, relative: Any) -> "Tolerance":
        relative = arguments.each(
            relative, lambda each: arguments.real("relative_tolerance", each, at_least=0, below=1)
        )
        if absolute is not None:
            limit = {"at_least": 0.0} if np.any(relative) else {"above": 0.0}
            absolute = arguments.each(absolute, lambda each: arguments.real("tolerance", each, **limit))
        return cls(absolute, relative)


def _for_each_output(name: str, value: float | tuple[float, ...], outputs: int) -> Floats:
    if isinstance(value, tuple) and len(value) != outputs:
        raise ValueError(f"{name} has {len(value)} entries, but f has {outputs} outputs")
    return np.full(outputs, value, float)


class Goal:
    """A tolerance with its defaults filled in, and the scale of the outputs, from the samples y so far."""

    def __init__(self, tolerance: Tolerance, y: Floats) -> None:
        low, high, self.outputs = y.min(axis=0), y.max(axis=0), y.shape[1]
        self.largest = np.maximum(high, -low)
        self._relative = _for_each_output("relative_tolerance", tolerance.relative, self.outputs)
        if tolerance.absolute is None:  # an output that hardly varies is not asked for less than its rounding
            sizes = np.maximum(high / 2 - low / 2, _DEFAULT_TOLERANCE * self.largest)
            is_relative = (self._relative > 0) & ((low > 0) | (high < 0))
            self.absolute = np.where(is_relative, 0, _DEFAULT_TOLERANCE * np.where(sizes > 0, sizes, 1.0))
        else:
            self.absolute = _for_each_output("tolerance", tolerance.absolute, self.outputs)
        if not (self.absolute + self._relative).all():
            raise ValueError("each output needs a tolerance or a relative_tolerance above 0")
        # A relative error of values decades apart is an absolute error of their logarithm.
        spans_decades = (high > 10 * low) & (self.absolute <= self._relative * np.maximum(low, 1e-3 * high))
        self.is_logarithmic = bool((low > 0).all() and spans_decades.any())
        low, high = np.log([low, high]) if self.is_logarithmic else (low, high)
        # The outputs are scaled so that each is allowed the same typical error, `scaled_tolerance`.
        allowed = self._allowed_in_fit(y)
        self._typical = allowed.min(axis=0) / np.sqrt(np.mean((allowed.min(axis=0) / allowed) ** 2, axis=0))
        middle, half_range = unit_scale(low, high)
        size = max(float((half_range / self._typical).max()), 1.0)
        self.scaled_tolerance = 1 / size
        self.scale = Scale(middle, size * self._typical[None])

    def allowed(self, y: Floats) -> Floats:
        """Return the error that is allowed at each value of f."""
        return np.maximum(self.absolute + self._relative * abs(y), _TINY)

    def _allowed_in_fit(self, y: Floats) -> Floats:
        """Return the error that is allowed in what the network fits, which is y or its logarithm."""
        if self.is_logarithmic:
            return np.logaddexp(0, np.log(self.allowed(y)) - np.log(np.maximum(y, _TINY)))
        return np.maximum(self.allowed(y), self.allowed(self.largest + (self.largest == 0)) / _MAX_WEIGHT)

    def targets(self, y: Floats) -> tuple[Floats, Floats | None]:
        """Return the scaled targets and, with a relative tolerance, the factor on each one's error."""
        fitted = np.log(np.maximum(y, _TINY)) if self.is_logarithmic else y
        factors = self._typical / self._allowed_in_fit(y)
        return to_scaled(np, fitted, self.scale, float), None if np.allclose(factors, 1) else factors
