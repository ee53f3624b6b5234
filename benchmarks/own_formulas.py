"""A training step with a user's formula whose derivative is worked out, against one written by hand."""

import statistics
import time
from collections.abc import Callable

import numpy as np
from report import hardware, print_table, ratio, sized

import anymlp

SHAPES = sized([((8, 32, 32), 32), ((20, 100), 200), ((50, 256, 256), 256)], [((4, 8), 16)])
ROUNDS, SECONDS, STEPS = sized((9, 0.04, 100), (1, 0.001, 2))


def gaussian(xp, a, y):
    half = y.shape[-1]
    return ((y - a[..., :half]) * xp.exp(-a[..., half:])) ** 2 / 2 + a[..., half:]


def gaussian_gradient(xp, a, y):
    half = y.shape[-1]
    precision = xp.exp(-a[..., half:])
    z = (y - a[..., :half]) * precision
    return xp.concat([-z * precision, 1 - z * z], axis=-1)


def levels(xp, a):
    return (xp.astype(xp.arange(a.shape[-1]), a.dtype) + 0.5) / a.shape[-1]


def pinball(xp, a, y):
    return xp.maximum(levels(xp, a) * (y - a), (levels(xp, a) - 1) * (y - a))


def pinball_gradient(xp, a, y):
    return xp.astype(a > y, a.dtype) - levels(xp, a)


def log_sum_exp(xp, z):
    top = xp.max(z, axis=-1, keepdims=True)
    return top + xp.log(xp.sum(xp.exp(z - top), axis=-1, keepdims=True))


def mixture_parts(xp, a, y):
    """The three components' logits, log joint densities, standardised errors and precisions."""
    logits, precision = a[..., :3], xp.exp(-a[..., 6:])
    z = (y - a[..., 3:6]) * precision
    return logits, logits - z * z / 2 - a[..., 6:], z, precision


def mixture(xp, a, y):
    logits, joint, _, _ = mixture_parts(xp, a, y)
    return log_sum_exp(xp, logits) - log_sum_exp(xp, joint)


def mixture_gradient(xp, a, y):
    logits, joint, z, precision = mixture_parts(xp, a, y)
    prior, posterior = (xp.exp(each - log_sum_exp(xp, each)) for each in (logits, joint))
    return xp.concat([prior - posterior, -posterior * z * precision, posterior * (1 - z * z)], axis=-1)


def mish(xp, z):
    return z * xp.tanh(xp.log1p(xp.exp(xp.minimum(z, 20.0))))


def mish_derivative(xp, z, a):
    e = xp.exp(xp.minimum(z, 20.0))
    t = xp.tanh(xp.log1p(e))
    return t + z * (1 - t * t) * e / (1 + e)


ACTIVATIONS = {
    "Softsign": (lambda xp, z: z / (1 + xp.abs(z)), lambda xp, z, a: (1 - xp.abs(a)) ** 2),
    "Mish": (mish, mish_derivative),
}
LOSSES = {  # with the numbers of outputs and of targets
    "Fourth power, 10 outputs": (lambda xp, a, y: (a - y) ** 4 / 4, lambda xp, a, y: (a - y) ** 3, 10, 10),
    "10 quantiles": (pinball, pinball_gradient, 10, 1),
    "A mean and a deviation": (gaussian, gaussian_gradient, 2, 1),
    "5 means and deviations": (gaussian, gaussian_gradient, 10, 5),
    "A mixture of 3": (mixture, mixture_gradient, 9, 1),
}


def training(name: str, sizes: tuple[int, ...], batch_size: int, by_hand: bool) -> Callable[[int], object]:
    value, derivative, outputs, targets = LOSSES.get(name) or (*ACTIVATIONS[name], 3, 3)
    kind = anymlp.Loss if name in LOSSES else anymlp.Activation
    formula = kind(name, value, derivative if by_hand else None)
    activation, loss = ("relu", formula) if name in LOSSES else (formula, None)
    random = np.random.default_rng(0)
    X, y = (random.standard_normal((STEPS * batch_size, n), np.float32) for n in (sizes[0], targets))
    net = anymlp.MLP([*sizes, outputs], activation=activation, seed=0)
    options = {"loss": loss, "batch_size": batch_size, "engine": "compiled", "progress": False}
    return lambda epochs: net.fit(X, y, solver=anymlp.Adam(1e-5), epochs=epochs, **options)


def derived_over_written(name: str, sizes: tuple[int, ...], batch_size: int) -> float:
    def seconds(train: Callable[[int], object], epochs: int) -> float:
        started = time.perf_counter()
        train(epochs)
        return time.perf_counter() - started

    pair = [training(name, sizes, batch_size, by_hand) for by_hand in (False, True)]
    for train in pair:
        train(2)
    more = 2
    while seconds(pair[1], more) < SECONDS:
        more *= 2
    # The set-up of a fit cancels in the difference between a long one and a short one.
    rounds = [[seconds(train, 2 + more) - seconds(train, 2) for train in pair] for _ in range(ROUNDS)]
    return ratio(*map(statistics.median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    header = ["Formula", *(f"{'-'.join(map(str, sizes))}, {rows}" for sizes, rows in SHAPES)]
    names = sized([*ACTIVATIONS, *LOSSES], ["Softsign", "A mixture of 3"])
    rows = ([name, *(derived_over_written(name, *shape) for shape in SHAPES)] for name in names)
    print_table(f"Step time, derived / written by hand, {hardware()}", header, rows)
