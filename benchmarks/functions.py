"""Functions to approximate, in groups that share a tolerance and a time to meet it in."""

from typing import NamedTuple

import numpy as np


class Group(NamedTuple):
    tolerance: float
    seconds: float | None  # the target, on two cores
    functions: dict[str, tuple]  # each with its box
    is_absolute: bool = False  # or else the tolerance is a share of the function's range


def wave(x, z):
    return np.sin(x) / np.exp(z)


def franke(x, y):
    x, y = 9 * x, 9 * y
    return (
        0.75 * np.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * np.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * np.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * np.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )


def branin(x, y):
    return (y - 5.1 * x**2 / (4 * np.pi**2) + 5 * x / np.pi - 6) ** 2 + (10 - 1.25 / np.pi) * np.cos(x) + 10


def ishigami(a, b, c):
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def beam(load, length, modulus, inertia):
    return load * length**3 / (3 * modulus * inertia)


def peaks(x, y):
    return (
        3 * (1 - x) ** 2 * np.exp(-(x**2) - (y + 1) ** 2)
        - 10 * (x / 5 - x**3 - y**5) * np.exp(-(x**2) - y**2)
        - np.exp(-((x + 1) ** 2) - y**2) / 3
    )


def circuit(b1, b2, feedback, c1, c2, gain):
    """The midpoint voltage of a push-pull amplifier without a transformer."""
    base, loop = 12 * b2 / (b1 + b2), gain * (c2 + 9)
    return ((base + 0.74) * loop + 11.35 * feedback + 0.74 * feedback * loop / c1) / (loop + feedback)


WAVE_BOX = [(-2, 2), (-3, 3)]
ONE_INPUT = {
    "Runge's 1 / (1 + 25 x²)": (lambda x: 1 / (1 + 25 * x**2), [(-1, 1)]),
    "sinc(10 x)": (lambda x: np.sinc(10 * x), [(-1, 1)]),
    "A narrow peak on a wave": (lambda x: np.sin(3 * x) + np.exp(-(((x - 0.7) / 0.01) ** 2)), [(-2, 2)]),
    "Planck's law, in metres": (lambda w: 1.19e-16 / w**5 / np.expm1(2.49e-6 / w), [(1e-7, 3e-6)]),
    "A resonance": (lambda w: 1 / np.hypot(1 - w**2, 0.02 * w), [(0, 3)]),
    "sin(1 / x)": (lambda x: np.sin(1 / x), [(0.02, 1)]),
}
TWO_INPUTS = {
    "Peaks": (peaks, [(-3, 3)] * 2),
    "Franke's": (franke, [(0, 1)] * 2),
    "Branin's": (branin, [(-5, 10), (0, 15)]),
    "A heat kernel": (lambda x, t: np.exp(-(x**2) / (4 * t)) / np.sqrt(t), [(-2, 2), (0.1, 1)]),
}
THREE_INPUTS = {
    "exp(a b / 2) cos(a + c)": (lambda a, b, c: np.exp(a * b / 2) * np.cos(a + c), [(-1, 1)] * 3),
    "Ishigami": (ishigami, [(-np.pi, np.pi)] * 3),
    "A damped swing": (lambda t, w, d: np.exp(-d * t) * np.cos(w * t), [(0, 5), (1, 3), (0.1, 1)]),
    "A point charge": (lambda x, y, z: (x**2 + y**2 + z**2) ** -0.5, [(0.5, 2), (-1, 1), (-1, 1)]),
}
MORE_INPUTS = {
    "Beam deflection": (beam, [(1e3, 5e3), (1, 3), (7e10, 2e11), (1e-6, 4e-6)]),
    "A circuit": (circuit, [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)]),
}
GROUPS = {
    "rough": Group(1e-3, None, {"sin(x) / exp(z)": (wave, WAVE_BOX)}, is_absolute=True),
    "wave": Group(1e-10, 5, {"sin(x) / exp(z)": (wave, WAVE_BOX)}, is_absolute=True),
    "one": Group(1e-12, 1, ONE_INPUT),
    "two": Group(1e-9, 15, TWO_INPUTS),
    "three": Group(1e-7, 30, THREE_INPUTS),
    "more": Group(1e-4, None, MORE_INPUTS),
    "cone": Group(1e-2, None, {"A cone": (np.hypot, [(-1, 2), (-1, 1)])}),
}
