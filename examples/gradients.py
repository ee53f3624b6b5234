"""Fits a function to 30 samples, without their gradients and with them, and draws both fits and errors.

Usage: gradients.py [PICTURE]. The picture needs Matplotlib.
"""

import sys

import numpy as np

import anymlp

X = np.random.default_rng(0).uniform(-1, 1, (30, 2))
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2), axis=-1)


def f(points: np.ndarray) -> np.ndarray:
    return np.sin(3 * points[..., 0]) * np.cos(2 * points[..., 1])


def gradient(points: np.ndarray) -> np.ndarray:
    x, z = points.T
    return np.c_[3 * np.cos(3 * x) * np.cos(2 * z), -2 * np.sin(3 * x) * np.sin(2 * z)]


def fit_on_grid(gradients: np.ndarray | None) -> np.ndarray:
    net = anymlp.MLP([2, 16, 1], activation="tanh", dtype="float64", seed=0)
    net.fit(X, f(X), gradients=gradients, solver=anymlp.LevenbergMarquardt(evidence=True), epochs=200)
    return net.predict(GRID.reshape(-1, 2)).reshape(GRID.shape[:2])


def draw(fits: dict[str, np.ndarray], path: str) -> None:
    from matplotlib import colors, pyplot

    figure, axes = pyplot.subplots(2, 2, figsize=(7, 5.6), sharex=True, sharey=True, layout="constrained")
    placed = {"extent": (-1, 1, -1, 1), "origin": "lower"}
    for (name, fit), (above, below) in zip(fits.items(), axes.T, strict=True):
        values = above.imshow(fit, cmap="RdBu_r", vmin=-1.2, vmax=1.2, **placed)
        errors = below.imshow(
            abs(fit - f(GRID)), cmap="magma", norm=colors.LogNorm(1e-8, 1, clip=True), **placed
        )
        above.plot(*X.T, "k.")
        above.set(title=name.capitalize())
        below.set(xlabel="x")
    for row, image, label in zip(axes, (values, errors), ("fit, and the samples", "error"), strict=True):
        row[0].set(ylabel="z", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
        figure.colorbar(image, ax=row, label=label)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    fits = {"values only": fit_on_grid(None), "with gradients": fit_on_grid(gradient(X))}
    for name, fit in fits.items():
        print(f"{name}: RMS error {np.sqrt(np.mean((fit - f(GRID)) ** 2)):.1e}")
    if sys.argv[1:]:
        draw(fits, sys.argv[1])
