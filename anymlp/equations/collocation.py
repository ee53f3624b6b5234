"""Equations at chosen points, as residuals with their Jacobian."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..formulas.layers import Activate, Dense
from ..surrogates import layout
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
from .derivatives import (
    Derivatives,
    dense_factors,
    dense_jacobian,
    derivatives,
    derivatives_step,
    factors_step,
    with_lower,
)
from .encoding import Encoding
from .equation import Term

_COEFFICIENTS = "coefficients"  # their name among the parameters, each divided by its magnitude at the start
_BATCH_ELEMENTS = 2**20  # the values of all units, in one batch
_DEEP_ITERATIONS = 20  # between two choices of points
_ENGINE_ROWS = 512  # in one step of the engine. A batch of fewer rows does not repay a compilation


class SolveContext(NamedTuple):
    """What stays the same throughout one call of `solve`."""

    terms: Sequence[Term]
    inputs: Scale  # maps the box around all equations to [-1, 1]
    encoding: Encoding
    guesses: Mapping[str, float]  # of the unknown coefficients, by name
    backend: Backend
    engine: Engine  # for the derivatives of deep networks
    budget: Budget
    random: np.random.Generator

    @property
    def has_data(self) -> bool:
        return any(term.is_measured for term in self.terms)

    @property
    def has_given_points(self) -> bool:
        """Whether a differential equation holds only at given points."""
        return any(term.table is not None and term.has_derivatives for term in self.terms)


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

    @property
    def iterations(self) -> int:
        """The most iterations of one fit. Each costs the cube of the weights."""
        return _DEEP_ITERATIONS if self.is_deep else min(max(2 * 10**9 // self.trained_count**3, 3), 100)

    def rescaled(self, targets: Scale) -> "Candidate":
        return self._replace(network=self.network.rescaled(targets))


class Linearized(NamedTuple):
    """An equation at some rows. Derivatives are in scaled units, and in the order of its `partials`."""

    residuals: Floats  # NaN where a slope is not finite
    derivatives: Floats  # (rows, derivatives, outputs)
    slopes: Floats  # of the residuals by those, in the same shape
    values: Floats  # the outputs, in the user's units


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
        encoding = context.encoding
        stack = [*filter(None, [encoding.layer]), *hidden, Dense(sizes[-1])]
        self.architecture = make_architecture(encoding.inputs, stack, "identity", "float64")
        self.magnitudes = np.where(candidate.coefficients == 0, 1.0, abs(candidate.coefficients))
        start = {_COEFFICIENTS: candidate.coefficients / self.magnitudes, **encoding.parameters}
        layers = zip(self.architecture.dense, network.weights, network.biases, strict=True)
        for (matrix, row), weights, biases in layers:
            start |= {matrix: weights.T, row: biases[None, :]}
        self.start = trees.map_leaves(put, start)
        self._dense = self.architecture.dense[0 if candidate.is_deep else -1 :]
        self.trained = [name for layer in self._dense for name in layer]
        self.trained += [_COEFFICIENTS] if context.guesses else []
        self.flattener = trees.Flattener(self.xp, {name: self.start[name] for name in self.trained})
        self._mean = put(network.targets.mean)
        # The factor that takes each derivative from scaled units to the user's.
        self._units = {
            partial: put(network.targets.deviation / context.inputs.deviation[0, list(partial)].prod())
            for term in context.terms
            for partial in term.partials
        }

    def batches(self, term: Term, rows: Floats, weights: Floats | float = 1.0) -> Iterator[Batch]:
        """Cut an equation's rows into batches, and put them on the backend."""
        size = max(_ENGINE_ROWS, _BATCH_ELEMENTS // self.architecture.unit_count)
        weights = np.full(len(rows), weights)
        for span in (slice(start, start + size) for start in range(0, len(rows), size)):
            piece = rows[span]
            x = to_scaled(np, piece[:, : term.inputs], self._context.inputs, float)
            yield Batch(term, self.backend.put(piece), self.backend.put(x), self.backend.put(weights[span]))

    def _derivatives(self, parameters: Parameters, batch: Batch) -> Derivatives:
        """Return the derivatives that an equation asks for, in scaled units."""
        partials = batch.term.partials
        if self._trains_hidden:
            return self._forward(parameters, batch)
        batch.features = batch.features or derivatives(
            self.xp, self.architecture, parameters, batch.x, partials, -2
        )
        weights, biases = (parameters[name] for name in self._dense[-1])
        return {part: each @ weights + (0.0 if part else biases) for part, each in batch.features.items()}

    def _forward(self, parameters: Parameters, batch: Batch) -> Derivatives:
        """Return the same through all layers, which is quicker for a batch that is used only once."""
        return dict(zip(batch.term.partials, self._run(derivatives_step, parameters, batch), strict=True))

    def _run(self, step: Any, parameters: Parameters, batch: Batch, *more: Array) -> Sequence[Array]:
        """Run `derivatives_step` or `factors_step` on a batch, compiled if that pays."""
        partials, rows = tuple(batch.term.partials), [batch.x, *more]
        constants = {name: parameters[name] for name in self.architecture.specs}
        is_repeated = self._trains_hidden and batch.term.has_derivatives and batch.x.shape[0] >= _ENGINE_ROWS
        is_large = 2 * batch.x.shape[0] * self.architecture.unit_count > _BATCH_ELEMENTS
        engine = self._context.engine if is_repeated or is_large else Engine(self.backend)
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
        found = self._in_user_units(xp, batch, scaled, multiples) * batch.weights
        if batch.term.can_vanish:  # as m u'' + k u does, so shrinking all its coefficients must gain nothing
            start = self._strength(self.xp, batch, self.start[_COEFFICIENTS])
            found = found * (start / self._strength(xp, batch, multiples))
        return found

    def _strength(self, xp: Namespace, batch: Batch, multiples: Array) -> Array:
        """Return the norm of a batch's residuals for an arbitrary u, which is the same in every call."""
        shape, random = (batch.x.shape[0], self.architecture.outputs), np.random.default_rng(0)
        arbitrary = {part: self.backend.put(random.random(shape)) for part in batch.term.partials}
        return xp.sqrt(xp.sum(self._in_user_units(xp, batch, arbitrary, multiples) ** 2))

    def _in_user_units(self, xp: Namespace, batch: Batch, scaled: Derivatives, multiples: Array) -> Array:
        """Call the user's residual."""
        found = {part: each * self._units[part] for part, each in scaled.items()}
        found[()] = found[()] + self._mean
        magnitudes = zip(self._context.guesses, self.magnitudes.tolist(), strict=True)
        coefficients = {name: multiples[index] * size for index, (name, size) in enumerate(magnitudes)}
        return batch.term(xp, batch.rows, found, coefficients)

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

    def linearized(self, term: Term, rows: Floats) -> Linearized:
        """Evaluate an equation for the candidate, with its slopes."""
        pieces = []
        for batch in self.batches(term, rows):
            found = self._forward(self.start, batch)
            r, by_found, _ = self._linearized(batch, found, self.start[_COEFFICIENTS])
            columns = (self.xp.stack([*each.values()], axis=1) for each in (found, by_found))
            pieces.append([*map(to_host, (r, *columns))])
        r, scaled, slopes = map(np.concatenate, zip(*pieces, strict=True))
        r = np.where(np.isfinite(slopes).all(axis=(1, 2)), r, math.nan)
        values = to_user(np, scaled[:, 0], self._candidate.network.targets, float)
        return Linearized(r, scaled, np.where(np.isfinite(r)[:, None, None], slopes, 0), values)

    def gradients(self, term: Term, rows: Floats) -> Floats:
        """Return the scaled first derivatives at the first batch of rows, as (rows, inputs, outputs)."""
        x, partials = next(self.batches(term, rows)).x, [(index,) for index in range(term.inputs)]
        found = derivatives(self.xp, self.architecture, self.start, x, partials)
        return to_host(self.xp.stack([*found.values()], axis=1))

    def output_jacobians(self, points: Floats) -> Iterator[Array]:
        """Yield each scaled output's derivatives at these points by the trained weights and biases."""
        xp, x = self.xp, self.backend.put(to_scaled(np, points, self._context.inputs, float))
        for unit in np.eye(self.architecture.outputs):
            slopes: Derivatives = {(): self.backend.put(np.tile(unit, (len(points), 1)))}
            factors = dense_factors(xp, self.architecture, self.start, x, slopes)[-len(self._dense) :]
            columns = [each for pair in factors for each in dense_jacobian(xp, *pair)]
            yield xp.concat([xp.reshape(each, (len(points), -1)) for each in columns], axis=1)

    def sweep(self, term: Term, rows: Floats) -> Floats:
        """Return an equation's residuals for the candidate, at any number of rows."""
        found = (
            self._residuals(self.xp, batch, self._forward(self.start, batch), self.start[_COEFFICIENTS])
            for batch in self.batches(term, rows)
        )
        return np.concatenate([*map(to_host, found)])

    def candidate(self, parameters: Parameters) -> Candidate:
        """Return the candidate that has these parameters."""
        found, dense = trees.map_leaves(to_host, dict(parameters)), self.architecture.dense
        network = self._candidate.network._replace(
            weights=[found[matrix].T for matrix, _ in dense], biases=[found[row][0] for _, row in dense]
        )
        return Candidate(network, found[_COEFFICIENTS] * self.magnitudes)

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
        columns += [by_coefficients, r] if self._context.guesses else [r]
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


def knots_of(network: ScaledNetwork) -> Floats | None:
    """Return the centres from -1 to 1 of a fixed layer on one input, or None for any other network."""
    if len(network.weights) > 2 or network.sizes[0] > 1:
        return None
    return (-network.biases[0] / network.weights[0][:, 0])[layout.CENTRES_PAST_END : -layout.CENTRES_PAST_END]


def rms(rows: Floats) -> Floats:
    """Return the root mean square over the first axis, without overflow or underflow."""
    largest = abs(rows).max(axis=0, initial=np.finfo(float).tiny)
    return largest * np.sqrt(np.sum((rows / largest) ** 2, axis=0) / (len(rows) or 1))
