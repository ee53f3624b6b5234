"""The rounds of trained networks: each adds units, and training points where the error is large."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..solvers.levenberg_marquardt import LevenbergMarquardt
from .candidate import Candidate
from .checking import SAFETY_FACTOR, Checker
from .fitted import Fitted
from .function import Rows, SampledFunction
from .goal import Goal

_GROWTH = 1.4  # of the parameters, in a round
_POINTS_PER_PARAMETER = 4
_HELD_OUT = 0.3  # as many as the training points. The next round trains on them
_PEAK_TO_RMS = (20.0, 200.0)  # of the error that a fit allows for. A higher peak lies between the points
_DEPTH_CHOICE_PARAMETERS = 200  # past this size, only the better depth goes on
_DEPTH_BONUS = 10  # divides the loss for each layer, since a deeper network gains more from later units
_STALLED_ROUNDS, _STALLED_PARAMETERS = 6, 400


class Training:
    """The candidates, their size, and the rows that they train on."""

    def __init__(
        self, f: SampledFunction, checker: Checker, candidates: list[Candidate], max_units: float
    ) -> None:
        self._f, self._checker, self._candidates, self._max_units = f, checker, candidates, max_units
        self._outputs = f.y.shape[1]
        self.parameters = 6.0 * (f.box.inputs + 1 + self._outputs)  # of the next round
        self._rows, self._peak_to_rms = f.spread[:0], _PEAK_TO_RMS[0]
        self.errors: list[float] = []  # the least of each round, in tolerances
        self.stop_reason: str | None = None

    def round(
        self, goal: Callable[[], Goal], seconds: Callable[[], float], on_progress: Callable[[], None]
    ) -> Iterator[Fitted]:
        """Grow each candidate and fit it. The caller checks each network that it gets."""
        f, unknowns = self._f, self.parameters / self._outputs
        wanted = int(_POINTS_PER_PARAMETER * unknowns)
        f.cover(int((1 + _HELD_OUT) * wanted), self._checker.spare(unknowns) / 2)
        count = min(wanted, math.ceil(len(f.spread) / (1 + _HELD_OUT / 2)))
        self._rows = np.union1d(self._rows, f.spread[:count])
        for candidate in self._candidates:
            candidate.grow(candidate.max_width(self.parameters, self._max_units), self._rows, goal())
            for _ in range(3):
                now = goal()
                target = now.scaled_tolerance / SAFETY_FACTOR / self._peak_to_rms
                fitted = candidate.fit(self._rows, now, target, seconds(), on_progress)
                peaks = self._checker.quick_check(fitted, now, wanted / 4)
                if not self._add_points(fitted, now, peaks) or seconds() <= 0:
                    break
            yield fitted
            self._add_worst(fitted.errors(goal()))
        errors = min((each.fitted.errors(goal()) for each in self._candidates if each.fitted), key=np.max)
        self.errors.append(errors.max())
        if self.parameters >= _DEPTH_CHOICE_PARAMETERS:
            self._candidates = [min(self._candidates, key=lambda each: each.loss / _DEPTH_BONUS**each.depth)]
        self.stop_reason = self._stop_reason(errors[f.spread].mean() * goal().scaled_tolerance < 0.1)
        self.parameters = min(self.parameters * _GROWTH, LevenbergMarquardt.max_parameters)

    def _add_worst(self, errors: np.ndarray) -> float:
        """Train on the worst of the other samples too. Return the RMS error of the training points."""
        rmse, others = math.sqrt(np.mean(errors[self._rows] ** 2)), errors.copy()
        others[self._rows] = 0
        worst = np.argsort(-others)[: len(self._rows) // 8 + 1]
        self._rows = np.union1d(self._rows, worst[others[worst] > 3 * rmse])
        return rmse

    def _add_points(self, fitted: Fitted, goal: Goal, peaks: Rows) -> bool:
        """Add training points at the error's peaks. Return whether they are so high as to need a new fit."""
        f, box, errors = self._f, self._f.box, fitted.errors(goal)
        if SAFETY_FACTOR * errors.max() <= 1:
            return False
        rmse = self._add_worst(errors)
        self._peak_to_rms = float(np.clip(4 * errors.max() / max(rmse, 1e-100), *_PEAK_TO_RMS))
        # A very high peak is narrow, but its width is unknown, so it gets points at many distances.
        sharp = np.repeat(f.x[peaks[errors[peaks] > 10 * rmse][:4]], 8, axis=0)
        radii = 1e-3 ** box.random.random((len(sharp), 1)) * len(self._rows) ** (-1 / box.inputs)
        near = box.perturbed(sharp, 2 * radii * box.random.normal(size=sharp.shape))
        count = int(min(len(near), self._checker.spare(fitted.unknowns) / 5))
        self._rows = np.union1d(self._rows, f.valid(f.at(near[:count])))
        return bool(errors.max() > 30 * rmse)

    def _stop_reason(self, is_roughly_fitted: bool) -> str | None:
        """The budget that has run out, or "stalled", or None to go on."""
        found = self.errors
        if self.parameters > len(self._rows) * self._outputs:
            return "max_evaluations" if self._f.max_evaluations < math.inf else "stalled"
        is_full = all(
            each.width == each.max_width(LevenbergMarquardt.max_parameters, self._max_units)
            for each in self._candidates
        )
        if is_full and len(found) > 2 and found[-1] > 0.7 * found[-3]:
            return "max_units"
        is_large = self.parameters > _STALLED_PARAMETERS and len(found) > _STALLED_ROUNDS
        if is_roughly_fitted and is_large and min(found[-3:]) > 0.5 * found[-1 - _STALLED_ROUNDS]:
            return "stalled"
        return None
