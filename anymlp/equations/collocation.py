"""Equations at chosen points, as residuals with their Jacobian."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..formulas.layers import Activate, Dense
from ..surrogates.box import Floats
from ..surrogates.network import ScaledNetwork, parameter_count
from ..toolkit import (
    Array,
    Backend,
    Budget,
    Engine,
    Namespace,
    Operands,
    Parameters,
    Scale,
    StepKey,
    jvp,
    make_architecture,
    to_host,
    to_scaled,
    to_user,
    trees,
)
from .derivatives import Derivatives, dense_jacobian, derivatives, derivatives_step, factors_step, with_lower
from .equation import Term

_COEFFICIENTS = "coefficients"  # their name among the parameters, each divided by its magnitude at the start
_BATCH_ELEMENTS = 2**22  # the values and derivatives of all units, in one batch
_ENGINE_ROWS = 512  # in one step of the engine. A batch of fewer rows does not repay a compilation
LEAST_DATA_WEIGHT = 1e-3  # the factor on the residuals of noisy data, beside 1 for the other equations


class SolveContext(NamedTuple):
    """What stays the same throughout one call of `solve`."""

    terms: Sequence[Term]
    inputs: Scale  # maps the box around all equations to [-1, 1]
    names: Sequence[str]  # of the unknown coefficients
    backend: Backend
    engine: Engine  # for the derivatives of deep networks
    budget: Budget
    random: np.random.Generator


class Candidate(NamedTuple):
    """A candidate solution: a tanh network, and the values of the unknown coefficients."""

    network: ScaledNetwork
    coefficients: Floats

    @property
    def is_deep(self) -> bool:
        """Whether it has several hidden layers, which are all trained. A single hidden layer is fixed."""
        return len(self.network.weights) > 2

    @property
    def trained_count(self) -> int:
        """The number of weights and biases that a fit changes."""
        return parameter_count(self.network.sizes[0 if self.is_deep else -2 :])

    def rescaled(self, targets: Scale) -> "Candidate":
        return self._replace(network=self.network.rescaled(targets))


class Check(NamedTuple):
    """How well a candidate meets one equation at some rows."""

    rows: Floats
    residuals: Floats
    size: float  # the magnitude of the equation's terms. A residual divided by it has no units
    values: Floats  # the outputs, in the user's units
    steepness: Floats  # the norm of each row's scaled value and derivatives

    @property
    def rms(self) -> float:
        return self.relative * self.size

    @property
    def relative(self) -> float:
        """The RMS of the relative residuals, or infinity if any is not finite."""
        found = math.sqrt(np.mean((self.residuals / self.size) ** 2))
        return found if math.isfinite(found) else math.inf


class CheckedCandidate(NamedTuple):
    """A candidate, with a check of each equation on new points."""

    candidate: Candidate
    checks: dict[Term, Check]

    def worst(self, *, is_measured: bool) -> float:
        """Return the largest relative residual of the equations with data, or of the others."""
        return max((c.relative for t, c in self.checks.items() if t.is_measured == is_measured), default=0.0)

    @property
    def score(self) -> float:
        """The relative residual by which candidates are ranked. Data count little, since they are noisy."""
        return math.hypot(self.worst(is_measured=False), LEAST_DATA_WEIGHT * self.worst(is_measured=True))

    def output_scale(self) -> Scale:
        """Return each output's mean, and its largest deviation in an equation or else its magnitude."""
        values = [check.values for check in self.checks.values()]
        mean = np.mean([each.mean(axis=0, keepdims=True) for each in values], axis=0)
        deviation = np.sqrt(
            np.max([((each - mean) ** 2).mean(axis=0, keepdims=True) for each in values], axis=0)
        )
        deviation = np.where(deviation > 1e-7 * abs(mean), deviation, abs(mean))
        return Scale(mean, np.where(deviation > 0, deviation, self.candidate.network.targets.deviation))


class Batch:
    """Some rows of one equation on the backend, with their unit coordinates x and their weights."""

    def __init__(self, term: Term, rows: Array, x: Array, weights: Array) -> None:
        self.term, self.rows, self.x, self.weights = term, rows, x, weights
        self.features: Derivatives | None = None  # a fixed layer's outputs and their derivatives, once known


class Collocation:
    """The weighted residuals of equations, as a function of the parameters of a candidate.

    It has the form of `Residuals`, which is how Levenberg-Marquardt asks for them and their Jacobian.
    """

    per_row, is_linear_in_output_layer = 1, False

    def __init__(self, context: SolveContext, candidate: Candidate) -> None:
        self._context, self._candidate, self._trains_hidden = context, candidate, candidate.is_deep
        self.backend, self.xp = context.backend, context.backend.xp
        network, sizes, put = candidate.network, candidate.network.sizes, context.backend.put
        hidden = [layer for units in sizes[1:-1] for layer in (Dense(units), Activate(network.activation))]
        self.architecture = make_architecture(sizes[0], [*hidden, Dense(sizes[-1])], "identity", "float64")
        self._magnitudes = np.where(candidate.coefficients == 0, 1.0, abs(candidate.coefficients))
        start = {_COEFFICIENTS: candidate.coefficients / self._magnitudes}
        layers = zip(self.architecture.dense, network.weights, network.biases, strict=True)
        for (matrix, row), weights, biases in layers:
            start |= {matrix: weights.T, row: biases[None, :]}
        self.start = trees.map_leaves(put, start)
        self._dense = self.architecture.dense[0 if candidate.is_deep else -1 :]
        self.trained = [name for layer in self._dense for name in layer]
        self.trained += [_COEFFICIENTS] if context.names else []
        self.flattener = trees.Flattener(self.xp, {name: self.start[name] for name in self.trained})
        self._mean = put(network.targets.mean)
        # The factor that takes each derivative from scaled units to the user's.
        self._units = {
            partial: put(network.targets.deviation / context.inputs.deviation[0, list(partial)].prod())
            for term in context.terms
            for partial in term.partials
        }

    def batches(self, term: Term, rows: Floats, weights: Floats) -> Iterator[Batch]:
        """Cut an equation's rows into batches, and put them on the backend."""
        size = max(256, _BATCH_ELEMENTS // self.architecture.unit_count // 4)
        for span in (slice(start, start + size) for start in range(0, len(rows), size)):
            piece = rows[span]
            x = to_scaled(np, piece[:, : term.inputs], self._context.inputs, float)
            yield Batch(term, self.backend.put(piece), self.backend.put(x), self.backend.put(weights[span]))

    def _derivatives(self, parameters: Parameters, batch: Batch) -> Derivatives:
        """Return the derivatives that an equation asks for, in scaled units."""
        partials = batch.term.partials
        if self._trains_hidden:
            return dict(zip(partials, self._run(derivatives_step, parameters, batch), strict=True))
        batch.features = batch.features or derivatives(
            self.xp, self.architecture, parameters, batch.x, partials, -2
        )
        weights, biases = (parameters[name] for name in self._dense[-1])
        return {part: each @ weights + (0.0 if part else biases) for part, each in batch.features.items()}

    def _run(self, step: Any, parameters: Parameters, batch: Batch, *more: Array) -> Sequence[Array]:
        """Run `derivatives_step` or `factors_step` on a batch. Compiling pays only with derivatives."""
        partials, rows = tuple(batch.term.partials), [batch.x, *more]
        constants = {name: parameters[name] for name in self.architecture.specs}
        compiles = batch.term.has_derivatives and batch.x.shape[0] >= _ENGINE_ROWS
        engine = self._context.engine if compiles else Engine(self.backend)
        scan = engine.scan(
            functools.partial(step, self.architecture, partials),
            lambda: Operands((), constants, None, rows, None),
            _ENGINE_ROWS,
            StepKey((step, self.architecture.sizes, partials), self.architecture),
        )
        scan.load(())
        scan.bind(constants)
        found = scan.run(rows, None)
        scan.release()
        return found

    def _residuals(self, xp: Namespace, batch: Batch, scaled: Derivatives, multiples: Array) -> Array:
        """Return a batch's weighted residuals, from the scaled derivatives and the scaled coefficients."""
        found = {part: each * self._units[part] for part, each in scaled.items()}
        found[()] = found[()] + self._mean
        magnitudes = zip(self._context.names, self._magnitudes.tolist(), strict=True)
        coefficients = {name: multiples[index] * size for index, (name, size) in enumerate(magnitudes)}
        return batch.term(xp, batch.rows, found, coefficients) * batch.weights

    def _value(self, parameters: Parameters, batch: Batch) -> Array:
        return self._residuals(
            self.xp, batch, self._derivatives(parameters, batch), parameters[_COEFFICIENTS]
        )

    def _linearized(
        self, batch: Batch, scaled: Derivatives, multiples: Array
    ) -> tuple[Array, Derivatives, Array]:
        """Return the residuals, with each one's slopes by the scaled derivatives and by the coefficients."""
        outputs, count = self.architecture.outputs, len(scaled) * self.architecture.outputs
        directions = self.backend.put(np.eye(count + multiples.shape[0]))
        spans = {part: slice(index * outputs, (index + 1) * outputs) for index, part in enumerate(scaled)}
        tangents = {part: directions[:, None, span] for part, span in spans.items()}, directions[:, count:]
        r, slopes = jvp(
            self.xp, lambda xp, at: self._residuals(xp, batch, *at), (scaled, multiples), tangents
        )
        return r, {part: slopes[span, :].mT for part, span in spans.items()}, slopes[count:, :].mT

    def check(self, term: Term, rows: Floats) -> Check:
        """Evaluate an equation for the candidate. A residual whose slope is not finite counts as NaN."""
        pieces = []
        for batch in self.batches(term, rows, np.ones(len(rows))):
            found = self._derivatives(self.start, batch)
            r, by_found, _ = self._linearized(batch, found, self.start[_COEFFICIENTS])
            columns = (self.xp.concat([*each.values()], axis=1) for each in (found, by_found))
            pieces.append([*map(to_host, (r, found[()], *columns))])
        r, values, scaled, slopes = map(np.concatenate, zip(*pieces, strict=True))
        r = np.where(np.isfinite(slopes).all(axis=1), r, math.nan)
        # The size is the change in r if each derivative changed by its own typical magnitude, or at least 1.
        changes = slopes[np.isfinite(r)] * np.sqrt(1 + np.mean(scaled**2, axis=0))
        size = _norm(changes) or _norm(r[np.isfinite(r)]) or 1.0
        values = to_user(np, values, self._candidate.network.targets, float)
        return Check(rows, r, size, values, np.linalg.norm(scaled, axis=1))

    def candidate(self, parameters: Parameters) -> Candidate:
        """Return the candidate that has these parameters."""
        found, dense = trees.map_leaves(to_host, dict(parameters)), self.architecture.dense
        network = self._candidate.network._replace(
            weights=[found[matrix].T for matrix, _ in dense], biases=[found[row][0] for _, row in dense]
        )
        return Candidate(network, found[_COEFFICIENTS] * self._magnitudes)

    def _rows(self, xp: Namespace, parameters: Parameters, batch: Batch) -> Array:
        """Return [J r] for one batch."""
        scaled = self._derivatives(parameters, batch)
        r, slopes, by_coefficients = self._linearized(batch, scaled, parameters[_COEFFICIENTS])
        factors: Sequence[tuple[Derivatives, Derivatives]] = [(batch.features or {}, slopes)]
        if self._trains_hidden:
            found = self._run(factors_step, parameters, batch, *map(self.backend.put, slopes.values()))
            form = dict.fromkeys(with_lower(slopes), 0)
            factors = trees.with_leaves(((form, form),) * len(self._dense), found)
        columns = [each for pair in factors for each in dense_jacobian(xp, *pair)]
        columns += [by_coefficients, r] if self._context.names else [r]
        return xp.concat([xp.reshape(each, (r.shape[0], -1)) for each in columns], axis=1)

    # The solver gets all batches as one, since it would spend a factorisation on each.

    def values(self, parameters: Parameters, batches: Sequence[Batch]) -> Array:
        return self.xp.concat([self._value(parameters, batch) for batch in batches])

    def rows(self, xp: Namespace, parameters: Parameters, batches: Sequence[Batch]) -> Array:
        self._last_rows = xp.concat([self._rows(xp, parameters, batch) for batch in batches])
        return self._last_rows

    def geodesic_rhs(self, xp: Namespace, path: Sequence[Parameters], batches: Sequence[Batch]) -> Parameters:
        """Return Jᵀ (r₋ - 2 r + r₊). `rows` must last have been called at the middle of the path."""
        bend = self.values(path[0], batches) - 2 * self._last_rows[:, -1] + self.values(path[2], batches)
        return self.flattener.unflatten((bend @ self._last_rows)[:-1])


def _norm(rows: Floats) -> float:
    """Return the root of the mean squared length of the rows, without overflow or underflow."""
    largest = float(abs(rows).max(initial=0))
    return largest and largest * math.sqrt(np.sum((rows / largest) ** 2) / len(rows))
