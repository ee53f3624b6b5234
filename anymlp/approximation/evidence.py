"""Fits a wide layer of random units to few samples, with the evidence deciding how smooth the fit is.

The model is a plane, plus tanh units whose output weights have a Gaussian prior, plus noise. That is a
Gaussian process (Neal 1996) whose mean is itself a network. Each input has one factor on all its weights, and
these slopes maximise the evidence, so an input that matters little gets a small one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..surrogates.box import Floats
from ..surrogates.network import ScaledNetwork
from ..toolkit import Scale

MAX_SAMPLES = 2000  # and as many units: time grows with the cube
_UNITS_PER_SAMPLE = 20
_SAMPLES_FOR_SLOPES, _SAMPLES_PER_INPUT = 300, 10  # the slopes are set on this many samples, by the larger
_STEPS, _LONGEST_STEP, _STEP_GROWTH = 30, 0.5, 1.2  # of Rprop, on the logarithms of the slopes
_SLOPE_SPREAD = 2.0  # the deviation of the prior on those logarithms, about their mean
_FIRST_SLOPES = 2.0 ** np.arange(4)  # Rprop starts from the best of these, the same for all inputs
# The variances of the noise that are tried, as shares of the kernel's largest eigenvalue. The kernel's own
# rounding hides the lower ones, which only the singular values of the units' outputs resolve.
_NOISES = 10.0 ** np.arange(-28, 2, 0.25)
_RESOLVED_NOISES = _NOISES[_NOISES > 1e-14]
_SMALL_NOISES = _RESOLVED_NOISES[_RESOLVED_NOISES < 1e-5]
_LINEAR = 2.0**-17  # a unit with this slope is linear to 2e-11, and loses as little to rounding


class _Posterior(NamedTuple):
    """For each output, the noise of the greatest evidence, in the basis of the kernel's eigenvectors."""

    precisions: Floats  # (samples, outputs): the inverse of each eigenvalue plus the noise
    duals: Floats  # (samples, outputs): the precisions times the targets
    variances: Floats  # (outputs,): the factor on the kernel and the noise
    evidence: float  # its logarithm, summed over the outputs

    @classmethod
    def best(cls, eigenvalues: Floats, targets: Floats, noises: Floats) -> "_Posterior":
        tried = 1 / (eigenvalues + noises[:, None] * eigenvalues.max())
        variances = tried @ targets**2 / len(targets) + np.finfo(float).tiny
        evidence = np.log(tried).sum(axis=1, keepdims=True) - len(targets) * np.log(variances)
        precisions = tried[best := evidence.argmax(axis=0)].T
        variances = variances[best, np.arange(len(best))]
        return cls(precisions, precisions * targets, variances, evidence.max(axis=0).sum() / 2)


class _RandomLayer:
    """Units with random directions, each of which is steepest near a random point of the box."""

    def __init__(self, units: int, inputs: int, random: np.random.Generator) -> None:
        directions = random.normal(size=(units, inputs))
        self._directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self._centres = random.uniform(-1, 1, (units, inputs))
        self._offsets = random.normal(size=units)  # without them, gentle units would all be odd functions

    def weights(self, slopes: Floats) -> tuple[Floats, Floats]:
        weights = self._directions * slopes
        return weights, self._offsets - (weights * self._centres).sum(axis=1)

    def outputs(self, slopes: Floats, points: Floats) -> Floats:
        weights, biases = self.weights(slopes)
        return np.asarray(np.tanh(points @ weights.T + biases))

    def best_slopes(self, points: Floats, targets: Floats, goes_on: Callable[[], bool]) -> Floats:
        """Climb the evidence by Rprop, which uses only the gradient's signs and so ignores its rounding."""
        inputs, basis = points.shape[1], _beyond_plane(points)
        curved = basis.T @ targets
        curved = curved[:, abs(curved).max(axis=0) > _LINEAR**2 * abs(targets).max(axis=0)]
        starts = np.outer(_FIRST_SLOPES, np.ones(inputs))
        slopes = max(starts, key=lambda each: self._evidence(each, points, basis, curved, _SMALL_NOISES)[0])
        steps, last = np.full(inputs, _LONGEST_STEP), np.zeros(inputs)
        for step in range(_STEPS):
            if not goes_on():
                break
            # While the slopes are still poor, all of f would pass for noise.
            noises = _SMALL_NOISES if step < _STEPS / 3 else _RESOLVED_NOISES
            gradient, logs = self._evidence(slopes, points, basis, curved, noises)[1], np.log(slopes)
            signs = np.sign(gradient - (logs - logs.mean()) / _SLOPE_SPREAD**2) if curved.size else last
            steps = np.where(signs * last < 0, steps / 2, np.minimum(steps * _STEP_GROWTH, _LONGEST_STEP))
            slopes, last = slopes * np.exp(steps * signs), signs
        return np.asarray(slopes)

    def _evidence(
        self, slopes: Floats, points: Floats, basis: Floats, curved: Floats, noises: Floats
    ) -> tuple[float, Floats]:
        """Return the log evidence of the targets `curved`, and its gradient by the slopes' logarithms."""
        a = self.outputs(slopes, points)
        eigenvalues, vectors = np.linalg.eigh(basis.T @ (a @ a.T) @ basis)
        posterior = _Posterior.best(eigenvalues.clip(0), vectors.T @ curved, noises)
        vectors = basis @ vectors
        duals, precisions = vectors @ posterior.duals, posterior.precisions.sum(axis=1)
        by_kernel = duals / posterior.variances @ duals.T - vectors * precisions @ vectors.T
        by_z = by_kernel @ a * (1 - a * a)
        by_weights = by_z.T @ points - by_z.sum(axis=0)[:, None] * self._centres
        return posterior.evidence, slopes * (by_weights * self._directions).sum(axis=0)


def _with_ones(points: Floats) -> Floats:
    return np.column_stack([points, np.ones(len(points))])


def _beyond_plane(points: Floats) -> Floats:
    """Return an orthonormal basis, as columns, of the values at these points that no plane explains."""
    return np.asarray(np.linalg.svd(terms := _with_ones(points))[0][:, np.linalg.matrix_rank(terms) :])


def samples_for_slopes(inputs: int) -> int:
    """Return the number of samples on which the slopes are set. A fit to no more than these is quick."""
    return max(_SAMPLES_FOR_SLOPES, _SAMPLES_PER_INPUT * inputs)


def fit_by_evidence(
    points: Floats, targets: Floats, scale: Scale, random: np.random.Generator, goes_on: Callable[[], bool]
) -> tuple[ScaledNetwork, Floats]:
    """Fit a tanh network to targets on this scale. Return it, and its leave-one-out errors on that scale.

    The slopes are improved for as long as `goes_on` allows.
    """
    (count, inputs), basis = points.shape, _beyond_plane(points)
    layer = _RandomLayer(min(_UNITS_PER_SAMPLE * count, MAX_SAMPLES) if basis.size else 0, inputs, random)
    slopes, last, errors = np.ones(inputs), np.zeros((0, targets.shape[1])), targets - targets.mean(axis=0)
    if basis.size:  # or else a plane passes through all samples, and only their spread hints at its error
        some = slice(samples_for_slopes(inputs))
        slopes = layer.best_slopes(points[some], targets[some], goes_on)
        last, errors = _output_weights(layer.outputs(slopes, points), basis, targets)
    rest = targets - layer.outputs(slopes, points) @ last
    plane = np.linalg.lstsq(points - points.mean(axis=0), rest - rest.mean(axis=0))[0]
    weights, biases = layer.weights(slopes)
    network = ScaledNetwork(
        [np.concatenate([weights, _LINEAR * np.eye(inputs)]), np.concatenate([last, plane / _LINEAR]).T],
        [np.append(biases, np.zeros(inputs)), (rest - points @ plane).mean(axis=0)],
        "tanh",
        scale,
    )
    return network, errors


def _output_weights(a: Floats, basis: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Return the weights of the units whose outputs are `a`, and the leave-one-out errors with the plane."""
    vectors, singular, directions = np.linalg.svd(basis.T @ a, full_matrices=False)
    vectors, tiny = basis @ vectors, np.finfo(float).tiny
    curved = vectors.T @ targets
    posterior = _Posterior.best(singular**2, curved, _NOISES)
    errors = vectors @ posterior.duals / (vectors**2 @ posterior.precisions + tiny)
    plane_errors = vectors @ curved / ((vectors**2).sum(axis=1, keepdims=True) + tiny)
    # The units count only by the share of the plane's squared error that they remove at samples left out.
    # So where the samples show no more than a plane, the fit is that plane. The slopes and the noise, which
    # are as many as the plane's terms, have seen those samples: generalised cross-validation allows for that.
    optimism = (len(basis) / basis.shape[1]) ** 2
    share = (1 - optimism * (errors**2).sum(axis=0) / ((plane_errors**2).sum(axis=0) + tiny)).clip(0)
    weights = directions.T @ (singular[:, None] * posterior.duals)
    return share * weights, share * errors + (1 - share) * plane_errors
