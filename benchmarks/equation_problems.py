"""Differential equations with known solutions, for `equations.py`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import solve_ivp


class Problem(NamedTuple):
    equations: list[tuple[Callable[..., Any], list[Any]]]  # residuals and boxes. The first is the domain
    exact: Callable[..., Any]
    seconds: float
    target: float
    units: list[float]  # each residual's natural size, which only PyTorch is told
    outputs: int = 1

    def error(self, predict: Callable[[Any], Any]) -> float:
        """Return the relative L2 error on random points, for the worst output."""
        low, high = np.transpose(self.equations[0][1])
        x = np.random.default_rng(1).uniform(low, high, (10_000, len(low)))
        exact = np.reshape(self.exact(*x.T), (self.outputs, -1)).T
        return float(np.max(np.linalg.norm(predict(x) - exact, axis=0) / np.linalg.norm(exact, axis=0)))


def zero(xp, u, *inputs):
    return u.value


def poisson():
    def residual(xp, u, x, y):
        return u.d(x, x) + u.d(y, y) + 5 * math.pi**2 * xp.sin(math.pi * x) * xp.sin(2 * math.pi * y)

    edges = [(zero, box) for end in (0, 1) for box in ([end, (0, 1)], [(0, 1), end])]
    equations = [(residual, [(0, 1), (0, 1)]), *edges]
    return Problem(equations, lambda x, y: np.sin(np.pi * x) * np.sin(2 * np.pi * y), 10, 1e-8, [10, 1, 1, 1, 1])


def burgers(nu=0.01 / math.pi):
    def exact(x, t):
        """The Cole-Hopf solution, whose integrals the trapezoidal rule gives to rounding."""
        z = np.linspace(-12, 12, 481)
        y = x[:, None] - np.sqrt(4 * nu * t)[:, None] * z
        exponent = -np.cos(np.pi * y) / (2 * np.pi * nu) - z**2
        weights = np.exp(exponent - exponent.max(axis=1, keepdims=True))
        return -(np.sin(np.pi * y) * weights).sum(axis=1) / weights.sum(axis=1)

    equations = [
        (lambda xp, u, x, t: u.d(t) + u.value * u.d(x) - nu * u.d(x, x), [(-1, 1), (0, 1)]),
        (lambda xp, u, x, t: u.value + xp.sin(math.pi * x), [(-1, 1), 0]),
        (zero, [-1, (0, 1)]),
        (zero, [1, (0, 1)]),
    ]
    return Problem(equations, exact, 60, 1e-5, [1] * 4)


def integrated(slopes, start, end):
    return solve_ivp(slopes, (0, end), start, "DOP853", dense_output=True, rtol=1e-13, atol=1e-14).sol


def oscillator():
    """Van der Pol's, over three cycles."""
    equations = [
        (lambda xp, u, t: u.d(t, t) - (1 - u.value**2) * u.d(t) + u.value, [(0, 20)]),
        (lambda xp, u, t: u.value - 2, [0]),
        (lambda xp, u, t: u.d(t), [0]),
    ]
    path = integrated(lambda t, y: [y[1], (1 - y[0] ** 2) * y[1] - y[0]], [2, 0], 20)
    return Problem(equations, lambda t: path(t)[0], 30, 1e-6, [1] * 3)


def front():
    """Fisher's equation, with the travelling wave of Ablowitz and Zeppetella."""

    def wave(xp, x, t):
        return (1 + xp.exp(x / math.sqrt(6) - 5 * t / 6)) ** -2

    edges = [[(-20, 30), 0], [-20, (0, 8)], [30, (0, 8)]]
    equations = [
        (lambda xp, u, x, t: u.d(t) - u.d(x, x) - u.value * (1 - u.value), [(-20, 30), (0, 8)]),
        *[(lambda xp, u, x, t: u.value - wave(xp, x, t), box) for box in edges],
    ]
    return Problem(equations, lambda x, t: wave(np, x, t), 30, 1e-6, [1] * 4)


def heat():
    """A steel wall of 5 mm, held at 300 K on one side and insulated on the other, in SI units."""
    conductivity, capacity, length = 45.0, 7850 * 490.0, 0.005

    def temperature(xp, x, t):
        modes = [(20, math.pi / 2 / length), (5, 3 * math.pi / 2 / length)]
        return 300 + sum(a * xp.sin(k * x) * xp.exp(-conductivity / capacity * k**2 * t) for a, k in modes)

    equations = [
        (lambda xp, u, x, t: capacity * u.d(t) - conductivity * u.d(x, x), [(0, length), (0, 2)]),
        (lambda xp, u, x, t: u.value - temperature(xp, x, t), [(0, length), 0]),
        (lambda xp, u, x, t: u.value - 300, [0, (0, 2)]),
        (lambda xp, u, x, t: conductivity * u.d(x), [length, (0, 2)]),
    ]
    units = [10 * conductivity / length**2 * 10, 10, 10, 10 * conductivity / length]
    return Problem(equations, lambda x, t: temperature(np, x, t), 30, 1e-6, units)


def system():
    """Lotka and Volterra's prey and predators, counted in very different units."""

    def rates(prey, hunters):
        return prey * (1 - hunters / 2), hunters * (prey / 4000 - 0.75)

    equations = [
        (lambda xp, u, t: u[0].d(t) - rates(u[0].value, u[1].value)[0], [(0, 12)]),
        (lambda xp, u, t: u[1].d(t) - rates(u[0].value, u[1].value)[1], [(0, 12)]),
        (lambda xp, u, t: u[0].value - 5000, [0]),
        (lambda xp, u, t: u[1].value - 1, [0]),
    ]
    return Problem(equations, integrated(lambda t, y: rates(*y), [5000, 1], 12), 30, 1e-6, [2000, 1, 2000, 1], 2)


PROBLEMS = {make.__name__: make for make in (poisson, burgers, oscillator, front, heat, system)}
