"""Minimises a surrogate of the six-hump camel function with SciPy, using the network's exact derivatives."""

import numpy as np
from scipy.optimize import OptimizeResult, minimize

import anymlp

BOX = [(-2, 2), (-1, 1)]


def camel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Its least value is -1.0316, at (0.0898, -0.7126) and (-0.0898, 0.7126)."""
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


def find_minimum(tolerance: float) -> OptimizeResult:
    net = anymlp.approximate(camel, BOX, tolerance=tolerance).network

    def value_and_slopes(point: np.ndarray) -> tuple[float, np.ndarray]:
        return net.predict([point])[0, 0], net.jacobian([point])[0, 0]

    starts = np.random.default_rng(0).uniform(*np.transpose(BOX), (8, 2))
    return min(
        (minimize(value_and_slopes, start, jac=True, bounds=BOX) for start in starts), key=lambda r: r.fun
    )


if __name__ == "__main__":
    best = find_minimum(tolerance=1e-8)
    print(f"the surrogate's minimum is {best.fun:.5f} at {best.x.round(4)}, where f is {camel(*best.x):.5f}")
