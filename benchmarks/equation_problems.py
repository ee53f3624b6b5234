"""Differential equations with known solutions, for `equations.py`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from report import sized
from scipy.integrate import solve_ivp
from scipy.interpolate import RectBivariateSpline
from scipy.optimize import brentq


class Problem(NamedTuple):
    equations: list[tuple[Callable[..., Any], list[Any]]]  # residuals and boxes. The first is the domain
    exact: Callable[..., Any]
    seconds: float = 60
    units: Sequence[float] = ()  # each residual's natural size, which only PyTorch is told. Else it sits out
    outputs: int = 1
    periodic: Sequence[int] = ()

    def errors(self, predict: Callable[[Any], Any]) -> tuple[float, Any]:
        """Return the worst output's relative L2 error on random points, and each output's largest error."""
        low, high = np.transpose(self.equations[0][1])
        x = np.random.default_rng(1).uniform(low, high, (10_000, len(low)))
        exact = np.reshape(self.exact(*x.T), (self.outputs, -1)).T
        errors = predict(x) - exact
        relative = np.linalg.norm(errors, axis=0) / np.linalg.norm(exact, axis=0)
        return float(relative.max()), abs(errors).max(axis=0)


def zero(xp, u, *inputs):
    return u.value


def poisson():
    def residual(xp, u, x, y):
        return u.d(x, x) + u.d(y, y) + 5 * math.pi**2 * xp.sin(math.pi * x) * xp.sin(2 * math.pi * y)

    edges = [(zero, box) for end in (0, 1) for box in ([end, (0, 1)], [(0, 1), end])]
    equations = [(residual, [(0, 1), (0, 1)]), *edges]
    return Problem(equations, lambda x, y: np.sin(np.pi * x) * np.sin(2 * np.pi * y), 10, [10, 1, 1, 1, 1])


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
    return Problem(equations, exact, 60, [1] * 4)


def integrated(slopes, start, end, method="DOP853"):
    return solve_ivp(slopes, (0, end), start, method, dense_output=True, rtol=1e-13, atol=1e-20).sol


def oscillator():
    """Van der Pol's, over three cycles."""
    equations = [
        (lambda xp, u, t: u.d(t, t) - (1 - u.value**2) * u.d(t) + u.value, [(0, 20)]),
        (lambda xp, u, t: u.value - 2, [0]),
        (lambda xp, u, t: u.d(t), [0]),
    ]
    path = integrated(lambda t, y: [y[1], (1 - y[0] ** 2) * y[1] - y[0]], [2, 0], 20)
    return Problem(equations, lambda t: path(t)[0], 30, [1] * 3)


def front():
    """Fisher's equation, with the travelling wave of Ablowitz and Zeppetella."""

    def wave(xp, x, t):
        return (1 + xp.exp(x / math.sqrt(6) - 5 * t / 6)) ** -2

    edges = [[(-20, 30), 0], [-20, (0, 8)], [30, (0, 8)]]
    equations = [
        (lambda xp, u, x, t: u.d(t) - u.d(x, x) - u.value * (1 - u.value), [(-20, 30), (0, 8)]),
        *[(lambda xp, u, x, t: u.value - wave(xp, x, t), box) for box in edges],
    ]
    return Problem(equations, lambda x, t: wave(np, x, t), 30, [1] * 4)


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
    return Problem(equations, lambda x, t: temperature(np, x, t), 30, units)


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
    return Problem(equations, integrated(lambda t, y: rates(*y), [5000, 1], 12), 30, [2000, 1, 2000, 1], 2)


def advection():
    def wave(xp, x, t):
        return xp.exp(xp.sin(2 * math.pi * (x - t)))

    equations = [
        (lambda xp, u, x, t: u.d(t) + u.d(x), [(0, 1), (0, 1)]),
        (lambda xp, u, x, t: u.value - wave(xp, x, t), [(0, 1), 0]),
    ]
    return Problem(equations, lambda x, t: wave(np, x, t), periodic=[0])


def ring():
    """Heat spreads round a ring."""

    def temperature(xp, x, t):
        return sum(xp.sin(k * x + k) * xp.exp(-0.5 * k**2 * t) / k for k in (1, 2, 3))

    equations = [
        (lambda xp, u, x, t: u.d(t) - 0.5 * u.d(x, x), [(0, 2 * math.pi), (0, 1)]),
        (lambda xp, u, x, t: u.value - temperature(xp, x, t), [(0, 2 * math.pi), 0]),
    ]
    return Problem(equations, lambda x, t: temperature(np, x, t), periodic=[0])


def split_steps(box, start, diffusivity, react):
    """Solve u_t = diffusivity u_xx + f(u) on a periodic box, where `react(u, dt)` solves u_t = f(u)."""
    (low, high), (_, end) = box
    count, rows, between = sized((4096, 400, 20), (16, 4, 1))
    x, dt = np.linspace(low, high, count + 1), end / rows / between
    spread = np.exp(-diffusivity * dt * (2 * np.pi * np.fft.fftfreq(count, x[1] - x[0])) ** 2)
    found = [u := start(np, x[:-1]) + 0j]
    for _ in range(rows):
        for _ in range(between):
            u = react(np.fft.ifft(spread * np.fft.fft(react(u, dt / 2))), dt / 2)
        found.append(u)
    grid = np.pad(np.transpose(found), ((0, 1), (0, 0)), "wrap")
    return [RectBivariateSpline(x, np.linspace(0, end, rows + 1), part).ev for part in (grid.real, grid.imag)]


def allen_cahn(diffusivity=1e-3):
    """With the numbers of DeepXDE's example, but periodic."""
    box = [(-1, 1), (0, 1)]

    def start(xp, x):
        return x**2 * xp.cos(math.pi * x)

    def react(u, dt):
        return u / np.sqrt(u**2 + (1 - u**2) * math.exp(-10 * dt))

    equations = [
        (lambda xp, u, x, t: u.d(t) - diffusivity * u.d(x, x) - 5 * (u.value - u.value**3), box),
        (lambda xp, u, x, t: u.value - start(xp, x), [box[0], 0]),
    ]
    return Problem(equations, split_steps(box, start, diffusivity, react)[0], periodic=[0])


def schrodinger():
    """DeepXDE's example, i h_t + h_xx / 2 + |h|² h = 0, for h's real and imaginary parts."""
    box = [(-5, 5), (0, math.pi / 2)]

    def start(xp, x):
        return 2 / xp.cosh(x)

    def energy(u, part, x):
        return u[part].d(x, x) / 2 + (u[0].value ** 2 + u[1].value ** 2) * u[part].value

    equations = [
        (lambda xp, u, x, t: u[0].d(t) + energy(u, 1, x), box),
        (lambda xp, u, x, t: u[1].d(t) - energy(u, 0, x), box),
        (lambda xp, u, x, t: u[0].value - start(xp, x), [box[0], 0]),
        (lambda xp, u, x, t: u[1].value, [box[0], 0]),
    ]
    parts = split_steps(box, start, 0.5j, lambda h, dt: h * np.exp(1j * abs(h) ** 2 * dt))
    return Problem(equations, lambda x, t: [part(x, t) for part in parts], outputs=2, periodic=[0])


def foil():
    """A copper foil of 10 µm cools in air. Its higher modes die within a microsecond, and are left out."""
    length, diffusivity = 1e-5, 1.1e-4
    root = brentq(lambda z: z * math.tan(z) - 10 * length / 400, 0, 1, xtol=1e-20)
    height, k = 60 * 4 * math.sin(root) / (2 * root + math.sin(2 * root)), root / length
    equations = [
        (lambda xp, u, x, t: u.d(t) - diffusivity * u.d(x, x), [(0, length), (0, 10)]),
        (lambda xp, u, x, t: u.value - 353, [(0, length), 0]),
        (lambda xp, u, x, t: u.d(x), [0, (0, 10)]),
        (lambda xp, u, x, t: 400 * u.d(x) + 10 * (u.value - 293), [length, (0, 10)]),
    ]
    return Problem(equations, lambda x, t: 293 + height * np.cos(k * x) * np.exp(-diffusivity * k**2 * t))


def initial_value_problem(rates, start, end, method="DOP853"):
    def equation(output):
        return lambda xp, u, t: u[output].d(t) - rates(*(each.value for each in u))[output], [(0, end)]

    def condition(output):
        return lambda xp, u, t: u[output].value - start[output], [0]

    equations = [make(output) for make in (equation, condition) for output in range(len(start))]
    return Problem(equations, integrated(lambda t, y: rates(*y), start, end, method), outputs=len(start))


def stiff():
    """A slow decay beside an exchange that is a million times as fast."""
    return initial_value_problem(lambda a, b: (1e6 * (b - a) - a, 1e6 * (a - b)), [1, 1], 1, "Radau")


def epidemic():
    """The SIR model, from one case in a million."""
    return initial_value_problem(lambda s, i: (-3e-7 * s * i, 3e-7 * s * i - 0.1 * i), [1e6, 1], 200)


def pendulum():
    """It starts 1e-9 from the top, so float64 cannot give the time of its fall."""
    equations = [
        (lambda xp, u, t: u.d(t, t) + xp.sin(u.value), [(0, 30)]),
        (lambda xp, u, t: u.value - (math.pi - 1e-9), [0]),
        (lambda xp, u, t: u.d(t), [0]),
    ]
    from_top = integrated(lambda t, y: [y[1], np.sin(y[0])], [1e-9, 0], 30)
    return Problem(equations, lambda t: math.pi - from_top(t)[0])


_USUAL = (poisson, burgers, oscillator, front, heat, system)
_PERIODIC, _BADLY_SCALED = (advection, ring, allen_cahn, schrodinger), (foil, stiff, epidemic, pendulum)
PROBLEMS = {make.__name__: make for make in (*_USUAL, *_PERIODIC, *_BADLY_SCALED)}
