"""Solves Burgers' equation, whose solution steepens into a shock, and draws it beside its error."""

import sys

import numpy as np

import anymlp
from anymlp import Equation

NU = 0.01 / np.pi
EQUATIONS = [
    Equation(lambda xp, u, x, t: u.d(t) + u.value * u.d(x) - NU * u.d(x, x), [(-1, 1), (0, 1)]),
    Equation(lambda xp, u, x, t: u.value + xp.sin(xp.pi * x), [(-1, 1), 0]),
    Equation(lambda xp, u, x, t: u.value, [-1, (0, 1)]),
    Equation(lambda xp, u, x, t: u.value, [1, (0, 1)]),
]


def exact(x: np.ndarray, t: float) -> np.ndarray:
    """The Cole-Hopf solution: a weighted mean of the initial values."""
    z = np.linspace(-12, 12, 481)
    y = np.subtract.outer(x, np.sqrt(4 * NU * t) * z)
    logs = -np.cos(np.pi * y) / (2 * np.pi * NU) - z**2
    return np.average(-np.sin(np.pi * y), axis=1, weights=np.exp(logs - logs.max(axis=1, keepdims=True)))


def draw(net: anymlp.MLP, path: str) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    x, times = np.linspace(-1, 1, 801), np.linspace(0, 1, 101)
    found = np.column_stack([net.predict(np.column_stack([x, np.full_like(x, t)])) for t in times])
    errors = abs(found - np.column_stack([exact(x, t) for t in times]))
    figure = Figure((9, 3.2), layout="constrained")
    panels = [("The network's u", found, "RdBu_r", None), ("Its error", errors, "magma", LogNorm(1e-8, clip=True))]
    for ax, (title, values, colours, norm) in zip(figure.subplots(1, 2), panels, strict=True):
        figure.colorbar(ax.pcolormesh(times, x, values, cmap=colours, norm=norm))
        ax.set(title=title, xlabel="t", ylabel="x")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    result = anymlp.solve(EQUATIONS)
    print(result)
    draw(result.network, sys.argv[1] if sys.argv[1:] else "equations.png")
