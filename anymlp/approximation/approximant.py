"""A fitted network in the user's units, with its errors at the samples."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from ..surrogates.box import Floats
from ..surrogates.network import ScaledNetwork, parameter_count
from ..toolkit import Backend, has_levelled_off, one_blas_thread
from .function import SampledFunction, SampleIds
from .goal import Goal

EPSILON = float(np.finfo(float).eps)
PEAK = 30.0  # an error of this many times the typical one is a narrow peak
_THREADED_UNKNOWNS = 1000


def threads_for(unknowns: float) -> contextlib.AbstractContextManager[None]:
    """Hold BLAS to one thread, unless the fit is so large that more of them pay.

    Threads change the rounding, which training magnifies. On a busy machine they also wait for each other.
    """
    return one_blas_thread() if unknowns <= _THREADED_UNKNOWNS else contextlib.nullcontext()


def has_stalled(errors: list[float], rounds: int) -> bool:
    """Return whether none of the last rounds has halved the error of the round before them."""
    return has_levelled_off(errors, rounds, 1 / 2, best_of=rounds)


class Design(NamedTuple):
    """What the user has said about the network."""

    activation: str
    depths: list[int]  # the numbers of hidden layers that may be tried
    max_units: float
    backend: Backend

    def converted(self, network: ScaledNetwork) -> ScaledNetwork:
        """Give a network with one layer of tanh units this activation, by tanh z = 2 sigmoid 2z - 1."""
        if self.activation == "tanh":
            return network
        (weights, last), (biases, offsets) = network.weights, network.biases
        return ScaledNetwork(
            [2 * weights, 2 * last], [2 * biases, offsets - last.sum(axis=1)], "sigmoid", network.targets
        )


class Approximant:
    """One round's network, with its errors at all samples of f, later ones included.

    It was fitted to the goal's targets at the samples `rows`. Unless it `is_trained`, it has a fixed layer.
    """

    def __init__(
        self, scaled: ScaledNetwork, f: SampledFunction, goal: Goal, rows: SampleIds, is_trained: bool
    ) -> None:
        self.scaled, self.rows, self.is_trained = scaled, rows, is_trained
        self._f, self._is_logarithmic, sizes = f, goal.is_logarithmic, scaled.sizes
        output = "exp" if goal.is_logarithmic else "identity"
        self.network = scaled.in_user_units(f.box.scale, f.box.encoding, output)
        # The parameters that were fitted, for each output.
        self.unknowns = parameter_count(sizes) // sizes[-1] if is_trained else sizes[1]
        # Other engines and exported code sum the last layer in another order, and so round differently.
        largest = abs(goal.targets(f.y[f.is_valid])[0]).max(axis=0)
        terms = abs(scaled.weights[-1]).sum(axis=1) + math.sqrt(sizes[-2]) * largest
        self._rounding = EPSILON * terms * goal.scale.deviation
        self._differences = np.empty((0, sizes[-1]))

    def differences(self) -> Floats:
        """Return the absolute errors, (samples, outputs), with a margin for rounding: 0 where f failed."""
        x, y = self._f.x[len(self._differences) :], self._f.y[len(self._differences) :]
        if len(x):
            rounding = self._rounding * (abs(y) if self._is_logarithmic else 1) + EPSILON * abs(y)
            with np.errstate(all="ignore"), threads_for(self.unknowns):
                predicted = self.network.predict(x, engine="array", check_finite=False)
                found = np.nan_to_num(abs(predicted - y) + rounding, nan=np.inf)  # overflow is a large error
            found[~np.isfinite(y).all(axis=1)] = 0
            self._differences = np.concatenate([self._differences, found])
        return self._differences

    def count_left_out(self, errors: Floats) -> None:
        """Raise the errors at `rows` to these leave-one-out errors, which are on the scale of the targets."""
        errors, differences = errors * self.scaled.targets.deviation, self.differences()
        with np.errstate(over="ignore"):
            errors = self._f.y[self.rows] * np.expm1(-errors) if self._is_logarithmic else errors
        differences[self.rows] = np.maximum(differences[self.rows], abs(errors))

    def errors(self, goal: Goal) -> Floats:
        """Return each sample's largest error over the outputs, as a multiple of the error that is allowed."""
        with np.errstate(over="ignore"):
            return (self.differences() / goal.allowed(np.nan_to_num(self._f.y))).max(axis=1).clip(max=1e100)
