"""Functions to approximate, each with its box and a tolerance as a share of its range."""

import numpy as np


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


FUNCTIONS = {
    "Runge's 1 / (1 + 25 x²)": (lambda x: 1 / (1 + 25 * x**2), [(-1, 1)], 1e-8),
    "sinc(10 x)": (lambda x: np.sinc(10 * x), [(-1, 1)], 1e-8),
    "narrow peak on a wave": (lambda x: np.sin(3 * x) + np.exp(-(((x - 0.7) / 0.01) ** 2)), [(-2, 2)], 1e-8),
    "Planck's law, in metres": (lambda w: 1.19e-16 / w**5 / np.expm1(2.49e-6 / w), [(1e-7, 3e-6)], 1e-8),
    "peaks, 2 inputs": (peaks, [(-3, 3), (-3, 3)], 1e-4),
    "Ishigami, 3 inputs": (
        lambda a, b, c: np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a),
        [(-np.pi, np.pi)] * 3,
        1e-4,
    ),
    "beam deflection, 4 inputs": (
        lambda load, length, modulus, inertia: load * length**3 / (3 * modulus * inertia),
        [(1e3, 5e3), (1, 3), (7e10, 2e11), (1e-6, 4e-6)],
        1e-4,
    ),
    "circuit, 6 inputs": (circuit, [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)], 1e-4),
}
