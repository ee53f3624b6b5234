"""Kolmogorov's form g(x) = Σ_j Ξ_j(Σ_i ψ_ij(x_i)), with a small sigmoid network for each function."""

import numpy as np

import anymlp

UNITS = 4


def g(X: np.ndarray) -> np.ndarray:
    return np.sin(X[:, :1]) * np.exp(-X[:, 1:])


class Kolmogorov:
    def __init__(self, inputs: int) -> None:
        seeds = iter(range(10**6))

        def function() -> anymlp.MLP:
            return anymlp.MLP([1, UNITS, 1], activation="sigmoid", standardize=False, seed=next(seeds))

        self.outer = [function() for _ in range(2 * inputs + 1)]
        self.inner = [[function() for _ in range(inputs)] for _ in self.outer]

    def sums(self, X: np.ndarray) -> list[np.ndarray]:
        return [sum(psi.predict(X[:, i], engine="array") for i, psi in enumerate(row)) for row in self.inner]

    def predict(self, X: np.ndarray) -> np.ndarray:
        return sum(xi.predict(s, engine="array") for xi, s in zip(self.outer, self.sums(X), strict=True))

    def step(self, X: np.ndarray, y: np.ndarray, solver: anymlp.Adam) -> None:
        """The error goes back through each outer function, and on through the inner ones that feed it."""
        error = (self.predict(X) - y) / len(y)
        for xi, row, s in zip(self.outer, self.inner, self.sums(X), strict=True):
            at_sum = xi.backward(s, error, solver=solver)
            for i, psi in enumerate(row):
                psi.backward(X[:, i], at_sum, solver=solver)


def size(*networks: anymlp.MLP) -> int:
    return sum(array.size for net in networks for array in (*net.weights, *net.biases))


def compare(steps: int) -> dict[str, tuple[int, float]]:
    """The size and the test RMSE of the form, and of a plain network after the same steps."""
    X, X_test = np.random.default_rng(0).uniform(-1.5, 1.5, (2, 400, 2))

    def rate(step: int) -> float:
        return 0.05 * (1 - step / steps)

    form = Kolmogorov(inputs=2)
    for step in range(steps):
        form.step(X, g(X), anymlp.Adam(rate(step), beta2=0.99))
    parameters = size(*form.outer, *(psi for row in form.inner for psi in row))

    plain = anymlp.MLP([2, round((parameters - 1) / 4), 1], activation="sigmoid", seed=0)
    plain.fit(X, g(X), solver=anymlp.Adam(rate, beta2=0.99), epochs=steps, batch_size=None)
    models = {"Kolmogorov's form": (form, parameters), "plain network": (plain, size(plain))}
    return {
        name: (n, np.sqrt(np.mean((m.predict(X_test) - g(X_test)) ** 2))) for name, (m, n) in models.items()
    }


if __name__ == "__main__":
    for name, (parameters, error) in compare(steps=1000).items():
        print(f"{name}: {parameters} parameters, test RMSE {error:.4f}")
