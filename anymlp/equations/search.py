"""The networks that `solve` tries: first ever finer laid-out layers, and then a deep network that grows."""

import math
from collections.abc import Iterator

import numpy as np

from ..approximation import layout
from ..approximation.box import Box, Floats
from ..approximation.growth import LayerWeights, grow
from ..formulas.activations import find_activation
from ..formulas.scaling import Scale, to_scaled, to_user
from ..network import MLP
from .collocation import Guess
from .rounds import NEAR, Finished, Judged, Rounds

# The units of the laid-out layers, for one, two and three inputs. With more, one small layer finds the scale.
_LAID_OUT_UNITS = {1: (40, 80, 160, 320, 640), 2: (200, 500, 1100, 2200), 3: (300, 1000, 2500)}
_PILOT_UNITS, _CHEAP_WEIGHTS, _MAX_WEIGHTS = 100, 700, 2600
_DEPTH, _WIDTHS = 5, (8, 11, 15, 20)
_ITERATIONS = 20  # of a deep network, between two choices of points
_SLOW_ROUNDS, _SLOW_RATIO = 4, 0.6  # widen if so many rounds leave this share of the residual
# Relative residuals:
_FOLLOWED = 1e-3  # a solution has been followed so far in time
_BEYOND_TRAINING = 1e-8  # a deep network would not do better
_FIRST_STRIDE, _LEAST_STRIDE = 1 / 8, 1 / 200  # shares of the time span


def search(rounds: Rounds, outputs: int, coefficients: Floats) -> tuple[Judged, str]:
    """Return the best guess, and the reason to stop."""
    reason = "stalled"
    try:
        rounds.best = start = _first_guess(rounds, outputs, coefficients)
        guess = _try_laid_out_layers(rounds, start.guess)
        if rounds.best.score > _BEYOND_TRAINING:
            _train(rounds, guess)
    except Finished as finished:
        reason = str(finished)
    except KeyboardInterrupt:
        if rounds.best is None:
            raise
        reason = "interrupted"
    assert rounds.best
    return rounds.best, "time_limit" if reason == "stalled" and rounds.seconds_left <= 0 else reason


def _laid_out_layers(rounds: Rounds, outputs: int) -> Iterator[LayerWeights]:
    inputs = rounds.setting.terms[0].inputs
    if inputs not in _LAID_OUT_UNITS:
        yield _widened(rounds, LayerWeights.empty(inputs, 1, outputs), _PILOT_UNITS)
    for index, units in enumerate(_LAID_OUT_UNITS.get(inputs, ())):
        if not index or units * outputs <= _MAX_WEIGHTS:
            weights, biases = layout.laid_out(inputs, units)
            yield LayerWeights([weights, np.zeros((outputs, units))], [biases, np.zeros(outputs)])


def _widened(rounds: Rounds, layers: LayerWeights, width: int, judged: Judged | None = None) -> LayerWeights:
    """Add units without changing the function: where the residuals are large, if those are known."""
    x, errors = rounds.random.uniform(-1, 1, (512, layers.weights[0].shape[1])), np.ones(512)
    if judged:
        checks = judged.checks.values()
        x = to_scaled(
            np, np.concatenate([c.rows[:, : x.shape[1]] for c in checks]), rounds.setting.inputs, float
        )
        errors = np.nan_to_num(np.concatenate([abs(c.residuals / c.size) for c in checks]), posinf=0)
    return grow(layers, width, find_activation("tanh"), x, errors, rounds.random)


def _first_guess(rounds: Rounds, outputs: int, coefficients: Floats) -> Judged:
    """Find a start, and its scale, from the equations without derivatives: boundary values and data."""
    scale = Scale(np.zeros((1, outputs)), np.ones((1, outputs)))
    zero = Guess(next(_laid_out_layers(rounds, outputs)), scale, coefficients)
    guesses = [zero]  # the best first
    if plain := [term for term in rounds.setting.terms if not term.has_derivatives]:
        scale = rounds.attempt(rounds.judge(zero, plain), 1e-10, 8, 0.0).scale()
        level = zero._replace(targets=scale)
        smooth = rounds.attempt(rounds.judge(level, plain), 1e-4, 2, 0.0).guess
        guesses = [smooth._replace(coefficients=coefficients), level]
    rounds.find_sources(guesses[-1])
    guesses.append(zero._replace(targets=scale._replace(mean=scale.mean + scale.deviation)))
    for judged in map(rounds.judge, guesses):
        if math.isfinite(judged.score):
            return judged
    term, check = max(judged.checks.items(), key=lambda pair: pair[1].relative)
    point = check.rows[np.argmin(np.isfinite(check.residuals)), : term.inputs]
    raise ValueError(
        f"{term.name} or its slope is NaN or infinite at {tuple(point.tolist())}, for each first guess of u: "
        "see to its divisions, roots and logarithms, and multiply a singular equation through"
    )


def _try_laid_out_layers(rounds: Rounds, start: Guess) -> Guess:
    """Fit the output weights of ever finer fixed tanh layers. Returns the start for a deep network."""
    last, errors = None, [math.inf]
    for layers in _laid_out_layers(rounds, start.sizes[-1]):
        if last is None:
            found = _converge(rounds, start, math.inf, is_pilot=True)
            start = start.rescaled(found.guess.targets)
            marcher = _Marcher(rounds, start)
        else:
            is_large = layers.weights[1].size > _CHEAP_WEIGHTS
            seconds = rounds.iteration_seconds * (len(layers.biases[0]) / last.guess.sizes[1]) ** 2.5
            is_converging = errors[-1] <= 0.1 * min(errors[-2], 0.1)
            if 4 * seconds > rounds.seconds_left or (is_large and not is_converging):
                break
            source = last.guess if errors[-1] < NEAR else start
            found = _converge(rounds, _copied(rounds, source, layers), errors[-1])
            if min(errors[-1], found.score) > _FOLLOWED and marcher.march(layers):
                found = _converge(rounds, marcher.guess, _FOLLOWED)
        last = found
        errors.append(found.worst(is_measured=False))
    assert last
    return last.guess if errors[-1] < NEAR else start


def _converge(rounds: Rounds, guess: Guess, error: float, *, is_pilot: bool = False) -> Judged:
    """Run rounds on a laid-out layer while they help. `error` is about the guess's relative residual."""
    judged = rounds.judge(guess)
    damping = max(1e-14 * error**2, 1e-28) if error < NEAR else 1e-8
    iterations = min(max(2 * 10**9 // guess.trained_count**3, 3), 100)
    for _ in range(8):
        before, weight = judged, rounds.data_weight
        judged, fitted = rounds.improve(before, damping, iterations, is_pilot=is_pilot)
        is_moving = fitted.has_run_out and judged.score < 0.3 * before.score
        damping = min(fitted.damping, 1e-8)
        if not (is_moving or judged.guess is not fitted.guess or rounds.data_weight < weight / 2):
            break
    return judged


def _copied(
    rounds: Rounds, source: Guess, layers: LayerWeights, span: tuple[float, float] | None = None
) -> Guess:
    """Return the source's function on another laid-out layer. Outside a `span`, it is about constant."""
    (weights, _), (biases, _) = layers
    x = Box([(-1, 1)] * source.sizes[0], rounds.random).quasi_random(2 * len(biases))
    y = MLP.from_weights(*source.layers, activation="tanh").predict(x.clip(*span or (-1, 1)), engine="array")
    features = MLP.from_weights([weights], [biases], output="tanh").predict(x, engine="array")
    found = layout.ridge_solution(
        np, np.column_stack([features, np.ones(len(x))]), y, 1e-4 if span else 1e-12
    )
    return source._replace(layers=LayerWeights([weights, found[:-1].T], [biases, found[-1]]))


def _train(rounds: Rounds, start: Guess) -> None:
    """Train all weights of a deep network, and widen it whenever progress slows."""
    assert rounds.best
    rounds.data_weight, rival, reached = 1.0, rounds.best.score, []
    layers = _widened(rounds, LayerWeights.empty(start.sizes[0], _DEPTH, start.sizes[-1]), _WIDTHS[0])
    judged, score = _train_until_slow(rounds, start._replace(layers=layers))
    for width in _WIDTHS[1:]:
        reached.append(score)
        is_beaten = len(reached) > 1 and score > 10 * rival
        if is_beaten or (len(reached) > 2 and score > 0.5 * reached[-3]):
            return
        wider = judged.guess._replace(layers=_widened(rounds, judged.guess.layers, width, judged))
        judged, score = _train_until_slow(rounds, wider)


def _train_until_slow(rounds: Rounds, guess: Guess) -> tuple[Judged, float]:
    """Run rounds until progress slows. Returns the last guess, and the best score on the way to it."""
    judged, scores = rounds.judge(guess), list[float]()
    damping = min(max(1e-4 * judged.score**2, 1e-14), 1e-3)
    while len(scores) <= _SLOW_ROUNDS or min(scores[-_SLOW_ROUNDS:]) < _SLOW_RATIO * min(
        scores[:-_SLOW_ROUNDS]
    ):
        judged, fitted = rounds.improve(judged, damping, _ITERATIONS)
        damping = min(fitted.damping, 1e-3)
        scores.append(judged.score)
    return judged, min(scores)


class _Marcher:
    """Follows an initial value problem of one input through time, by solving it on ever longer spans.

    On a long span at once, least squares finds it cheaper to break the equation early and then to rest.
    """

    def __init__(self, rounds: Rounds, start: Guess) -> None:
        self._rounds, self.guess, self._share = rounds, start, 0.0
        self._origins = {float(term.low[0]) for term in rounds.setting.terms if not term.dimensions}

    def _span(self, share: float) -> Floats:
        """Return the scaled times up to this share of the way from the initial values to the farther end."""
        origin = to_scaled(np, np.array([[*self._origins]]), self._rounds.setting.inputs, float)[0]
        return origin + np.array([-1, 1]) * share * (1 + abs(origin))

    def march(self, layers: LayerWeights) -> bool:
        """Go on as far as this laid-out layer can. Returns whether that reached the end."""
        if self.guess.sizes[0] > 1 or len(self._origins) != 1 or self._share == 1:
            return False
        rounds, stride = self._rounds, _FIRST_STRIDE
        while self._share < 1 and stride > _LEAST_STRIDE:
            share = min(1.0, self._share + stride)
            start, stop = to_user(np, self._span(share), rounds.setting.inputs, float)[0]
            terms = [part for term in rounds.setting.terms if (part := term.within(start, stop))]
            guess = _copied(rounds, self.guess, layers, tuple(self._span(self._share)))
            found = rounds.attempt(rounds.judge(guess, terms), 1e-10, 60, _FOLLOWED / 3)
            if found.score < _FOLLOWED:
                self.guess, self._share, stride = found.guess, share, min(1.3 * stride, _FIRST_STRIDE)
            else:
                stride /= 3
        return self._share == 1
