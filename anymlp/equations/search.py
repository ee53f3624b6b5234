"""The networks that `solve` tries: first ever finer fixed hidden layers, and then a deep network that grows.

Each loop ends once `rounds.stop_reason` is set, and the result is then `rounds.best`.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..network import MLP
from ..surrogates import layout
from ..surrogates.box import Box, Floats
from ..surrogates.growth import grow
from ..surrogates.network import ScaledNetwork
from ..toolkit import Scale, has_levelled_off, to_scaled, to_user
from .collocation import Candidate, CheckedCandidate
from .rounds import WARM_START_RESIDUAL, Rounds

# The units of each fixed layer, by the number of inputs. With more inputs, one random layer finds the scale.
_FIXED_UNITS = {1: (40, 80, 160, 320, 640), 2: (200, 500, 1100, 2200), 3: (300, 1000, 2500)}
_RANDOM_UNITS = 100
# Output weights: a layer with over 700 is tried only while the residuals fall fast, and none with over 2,600.
_CHEAP_WEIGHTS, _MAX_WEIGHTS = 700, 2600
_BEYOND_TRAINING = 1e-8  # a deep network would not beat this relative residual
_DEPTH, _WIDTHS = 5, (8, 11, 15, 20)  # of the deep network
_ITERATIONS = 20  # of a deep network, between two choices of points
_SLOW_ROUNDS, _SLOW_RATIO = 4, 0.6  # widen it if 4 rounds leave over 0.6 of the residual
_MARCHING_TOLERANCE = 1e-3  # the relative residual at which a span of time counts as solved
_FIRST_STRIDE, _LEAST_STRIDE = 1 / 8, 1 / 200  # by which that span grows, as shares of the whole time


def search(rounds: Rounds, outputs: int, coefficients: Floats) -> None:
    """Run rounds until there is a reason to stop, or larger networks no longer help."""
    rounds.best = first = _first_candidate(rounds, outputs, coefficients)
    start = _try_fixed_layers(rounds, first.candidate)
    if not rounds.stop_reason and rounds.best.score > _BEYOND_TRAINING:
        _train_deep_network(rounds, start, rival=rounds.best.score)


def _first_candidate(rounds: Rounds, outputs: int, coefficients: Floats) -> CheckedCandidate:
    """Find a start, and its scale, from the equations without derivatives: boundary values and data."""
    scale = Scale(np.zeros((1, outputs)), np.ones((1, outputs)))
    zero = Candidate(next(_fixed_layers(rounds, scale)), coefficients)

    def constant(scale: Scale) -> Candidate:
        return zero._replace(network=zero.network._replace(targets=scale))

    candidates = [zero]  # the most promising first
    if conditions := [term for term in rounds.context.terms if not term.has_derivatives]:
        scale = rounds.fit_part(zero, conditions, damping=1e-10, iterations=8).output_scale()
        smooth = rounds.fit_part(constant(scale), conditions, damping=1e-4, iterations=2).candidate
        candidates = [smooth._replace(coefficients=coefficients), constant(scale)]
    rounds.find_sources(constant(scale))
    candidates.append(constant(scale._replace(mean=scale.mean + scale.deviation)))
    for checked in map(rounds.check, candidates):
        if math.isfinite(checked.score):
            return checked
    term, check = max(checked.checks.items(), key=lambda pair: pair[1].relative)
    point = check.rows[np.argmin(np.isfinite(check.residuals)), : term.inputs]
    raise ValueError(
        f"{term.name} or its slope is NaN or infinite at {tuple(point.tolist())}, for each first guess of u: "
        "see to its divisions, roots and logarithms, and multiply a singular equation through"
    )


def _fixed_layers(rounds: Rounds, targets: Scale) -> Iterator[ScaledNetwork]:
    """Yield networks with one ever wider hidden layer, and output weights of 0."""
    inputs, outputs = rounds.context.terms[0].inputs, targets.mean.size
    if inputs not in _FIXED_UNITS:
        yield _widened(rounds, ScaledNetwork.empty(inputs, 1, "tanh", targets), _RANDOM_UNITS)
    for index, units in enumerate(_FIXED_UNITS.get(inputs, ())):
        if not index or units * outputs <= _MAX_WEIGHTS:
            weights, biases = layout.even_layer(inputs, units)
            yield ScaledNetwork(
                [weights, np.zeros((outputs, units))], [biases, np.zeros(outputs)], "tanh", targets
            )


def _try_fixed_layers(rounds: Rounds, start: Candidate) -> Candidate:
    """Fit the output weights of ever finer fixed layers. Return the start for a deep network."""
    layers = _fixed_layers(rounds, start.network.targets)
    next(layers)  # `start` has a layer of the first size already
    last = _fit_fixed_layer(rounds, start, math.inf, sets_scale=True)
    start = start.rescaled(last.candidate.network.targets)
    marcher, error, error_before = _Marcher(rounds, start), last.worst(is_measured=False), math.inf
    for layer in layers:
        is_converging = error <= 0.1 * min(error_before, 0.1)
        is_worthwhile = is_converging or layer.weights[1].size <= _CHEAP_WEIGHTS
        seconds = rounds.iteration_seconds * (layer.sizes[1] / last.candidate.network.sizes[1]) ** 2.5
        if rounds.stop_reason or not is_worthwhile or 4 * seconds > rounds.context.budget.remaining():
            break
        source = last.candidate if error < WARM_START_RESIDUAL else start
        last = _fit_fixed_layer(rounds, _transferred(rounds, source, layer), error)
        if min(error, last.score) > _MARCHING_TOLERANCE and marcher.march(layer):
            last = _fit_fixed_layer(rounds, marcher.candidate, _MARCHING_TOLERANCE)
        error, error_before = last.worst(is_measured=False), error
    return last.candidate if error < WARM_START_RESIDUAL else start


def _fit_fixed_layer(
    rounds: Rounds, start: Candidate, error: float, *, sets_scale: bool = False
) -> CheckedCandidate:
    """Run rounds on one fixed layer while they help. `error` is about the start's relative residual."""
    found = rounds.check(start)
    damping = max(1e-14 * error**2, 1e-28) if error < WARM_START_RESIDUAL else 1e-8
    iterations = min(max(2 * 10**9 // start.trained_count**3, 3), 100)  # each costs the cube of the weights
    for _ in range(8):
        if rounds.stop_reason:
            break
        before, weight = found, rounds.data_weight
        found, fit = rounds.run(before, damping, iterations, sets_scale=sets_scale)
        damping = min(fit.damping, 1e-8)
        is_gaining = fit.has_run_out and found.score < 0.3 * before.score
        is_rescaled, is_reweighted = found.candidate is not fit.candidate, rounds.data_weight < weight / 2
        if not (is_gaining or is_rescaled or is_reweighted):
            break
    return found


def _transferred(
    rounds: Rounds, source: Candidate, layer: ScaledNetwork, span: tuple[float, float] | None = None
) -> Candidate:
    """Fit the source's function with another fixed layer. Outside a `span`, the result is about constant."""
    weights, biases, ones = layer.weights[0], layer.biases[0], np.ones(layer.sizes[0])
    x = Box(-ones, ones, rounds.context.random).quasi_random(2 * len(biases))
    y = source.network.to_mlp().predict(x.clip(*span or (-1, 1)), engine="array")
    features = MLP.from_weights([weights], [biases], output="tanh").predict(x, engine="array")
    found = layout.ridge_solution(
        np, np.column_stack([features, np.ones(len(x))]), y, 1e-4 if span else 1e-12
    )
    network = layer.with_output_layer(found[:-1].T, found[-1])
    return source._replace(network=network._replace(targets=source.network.targets))


class _Marcher:
    """Follows an initial value problem of one input through time, by solving it on ever longer spans.

    On a long span at once, least squares tends to break the equation early and then rest at an equilibrium.
    """

    def __init__(self, rounds: Rounds, start: Candidate) -> None:
        self._rounds, self.candidate = rounds, start
        self._share = 0.0  # of the time, that `candidate` has solved
        self._origins = {float(term.low[0]) for term in rounds.context.terms if not term.dimensions}

    def _span(self, share: float) -> Floats:
        """Return the scaled times up to this share of the way from the initial values to the farther end."""
        origin = to_scaled(np, np.array([[*self._origins]]), self._rounds.context.inputs, float)[0]
        return origin + np.array([-1, 1]) * share * (1 + abs(origin))

    def march(self, layer: ScaledNetwork) -> bool:
        """Go on as far as this fixed layer can. Return whether that reached the end."""
        if layer.sizes[0] > 1 or len(self._origins) != 1 or self._share == 1:
            return False
        rounds, stride = self._rounds, _FIRST_STRIDE
        while self._share < 1 and stride > _LEAST_STRIDE and not rounds.stop_reason:
            share = min(1.0, self._share + stride)
            begin, end = to_user(np, self._span(share), rounds.context.inputs, float)[0]
            terms = [part for term in rounds.context.terms if (part := term.within(begin, end))]
            start = _transferred(rounds, self.candidate, layer, tuple(self._span(self._share)))
            found = rounds.fit_part(start, terms, damping=1e-10, iterations=60, goal=_MARCHING_TOLERANCE / 3)
            if found.score < _MARCHING_TOLERANCE:
                self.candidate, self._share, stride = found.candidate, share, min(1.3 * stride, _FIRST_STRIDE)
            else:
                stride /= 3
        return self._share == 1


def _train_deep_network(rounds: Rounds, start: Candidate, rival: float) -> None:
    """Train all weights of a deep network, and widen it whenever progress slows.

    It takes only the scale and the coefficients from `start`. `rival` is the best score of a fixed layer.
    """
    rounds.data_weight = 1.0
    empty = ScaledNetwork.empty(start.network.sizes[0], _DEPTH, "tanh", start.network.targets)
    candidate, last, scores = start._replace(network=empty), None, list[float]()
    for width in _WIDTHS:
        wider = candidate._replace(network=_widened(rounds, candidate.network, width, last))
        last, score = _train_until_slow(rounds, wider)
        candidate, is_beaten = last.candidate, bool(scores) and score > 10 * rival
        scores.append(score)
        if rounds.stop_reason or is_beaten or has_levelled_off(scores, 2, 0.5):
            return


def _train_until_slow(rounds: Rounds, start: Candidate) -> tuple[CheckedCandidate, float]:
    """Run rounds until progress slows. Return the last candidate, and the best score on the way to it."""
    found, best_scores = rounds.check(start), list[float]()  # the best so far, after each round
    damping, best = min(max(1e-4 * found.score**2, 1e-14), 1e-3), math.inf
    while not (rounds.stop_reason or has_levelled_off(best_scores, _SLOW_ROUNDS, _SLOW_RATIO)):
        found, fit = rounds.run(found, damping, _ITERATIONS)
        damping, best = min(fit.damping, 1e-3), min(best, found.score)
        best_scores.append(best)
    return found, best


def _widened(
    rounds: Rounds, network: ScaledNetwork, width: int, checked: CheckedCandidate | None = None
) -> ScaledNetwork:
    """Add units without changing the function: where the residuals are large, if those are known."""
    context, inputs = rounds.context, network.sizes[0]
    x, errors = context.random.uniform(-1, 1, (512, inputs)), np.ones(512)
    if checked:
        checks = checked.checks.values()
        x = to_scaled(np, np.concatenate([c.rows[:, :inputs] for c in checks]), context.inputs, float)
        errors = np.nan_to_num(np.concatenate([abs(c.residuals / c.size) for c in checks]), posinf=0)
    return grow(network, width, x, errors, context.random)
