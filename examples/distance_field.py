"""Fits the signed distance to a bumpy ball with a hash grid, from points on its surface and their normals.

A scanner gives just those. The distance is 0 at each point, and its gradient there is the normal.
"""

import numpy as np

import anymlp

RANDOM = np.random.default_rng(0)


def scan(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Points on the surface r = 0.7 + 0.03 Σ sin(9 u), for the direction u, and their outward normals."""
    u = RANDOM.standard_normal((count, 3))
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    radius, slope = 0.7 + 0.03 * np.sin(9 * u).sum(axis=1, keepdims=True), 0.27 * np.cos(9 * u)
    normals = u - (slope - u * (slope * u).sum(axis=1, keepdims=True)) / radius
    return radius * u, normals / np.linalg.norm(normals, axis=1, keepdims=True)


def fit(points: np.ndarray, normals: np.ndarray, uses_normals: bool, epochs: int) -> anymlp.MLP:
    # A short way along a normal, the distance is the length of the way.
    distances = RANDOM.uniform(-0.03, 0.03, (8, len(points), 1))
    X, slopes = (points + distances * normals).reshape(-1, 3), np.tile(normals, (8, 1))
    grid = anymlp.HashGrid(levels=8, table_size=2**15, coarsest=4, finest=48, box=[(-1, 1)] * 3)
    net = anymlp.MLP([3, 64, 1], encoding=grid, activation="softplus", seed=0)
    solver = anymlp.Adam(anymlp.CosineDecay(1e-3))
    net.fit(X, distances.ravel(), gradients=slopes if uses_normals else None, solver=solver, epochs=epochs)
    return net


def main(count: int = 10_000, epochs: int = 10) -> dict[str, tuple[float, float]]:
    known, (points, normals), errors = scan(count), scan(5000), {}
    for name, uses_normals in {"distances alone": False, "with normals": True}.items():
        net = fit(*known, uses_normals, epochs)
        slopes = net.jacobian(points)[:, 0]
        cosines = (slopes * normals).sum(axis=1) / np.linalg.norm(slopes, axis=1)
        errors[name] = abs(net.predict(points)).mean(), np.degrees(np.arccos(cosines.clip(-1, 1))).mean()
        print("{}: the surface is off by {:.1e}, and its normals by {:.1f}°".format(name, *errors[name]))
    return errors


if __name__ == "__main__":
    main()
