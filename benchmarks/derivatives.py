"""Hessians and fits to gradients beside JAX and PyTorch, and the samples that gradients save.

Usage: derivatives.py [hessian] [step] [samples]
"""

import sys
import timeit
from collections.abc import Callable, Iterator

import numpy as np
from report import hardware, is_installed, print_table, sized

import anymlp

HESSIANS = [((3, 32, 32, 1), 1), ((3, 32, 32, 1), 10_000), ((10, 64, 64, 3), 1000)]  # sizes and rows
FITS = [((3, 32, 32, 1), 32), ((10, 64, 64, 1), 128), ((8, 128, 128, 4), 256)]  # sizes and batch size
HESSIANS, FITS, STEPS = sized((HESSIANS, FITS, 100), ([((2, 4, 1), 8)], [((2, 4, 1), 8)], 2))


def seconds(call: Callable[[], object]) -> float:
    """The best of several timings, after a call that compiles."""
    call()
    number = max(1, round(sized(0.05, 0) / timeit.timeit(call, number=1)))
    return min(timeit.repeat(call, number=number, repeat=3)) / number


def network(sizes: tuple[int, ...]) -> anymlp.MLP:
    return anymlp.MLP(sizes, activation="tanh", standardize=False, seed=0)


def predict(tanh: Callable, layers: list, x):
    for weights, biases in layers[:-1]:
        x = tanh(weights @ x + biases)
    return layers[-1][0] @ x + layers[-1][1]


def layers_of(net: anymlp.MLP, convert: Callable) -> list:
    return [(convert(w), convert(c)) for w, c in zip(net.weights, net.biases, strict=True)]


def jax_hessian(net: anymlp.MLP, X: np.ndarray) -> Callable[[], object]:
    import jax

    layers = layers_of(net, jax.numpy.asarray)
    hessian = jax.jit(jax.vmap(jax.hessian(lambda x: predict(jax.numpy.tanh, layers, x))))
    return lambda: np.asarray(hessian(X))


def torch_hessian(net: anymlp.MLP, X: np.ndarray) -> Callable[[], object]:
    import torch

    layers = layers_of(net, torch.tensor)
    hessian = torch.vmap(torch.func.hessian(lambda x: predict(torch.tanh, layers, x)))
    return lambda: hessian(torch.from_numpy(X))


def hessian_times(sizes: tuple[int, ...], rows: int) -> list[float | None]:
    net, X = network(sizes), np.random.default_rng(0).standard_normal((rows, sizes[0]), np.float32)
    makers = {"JAX": jax_hessian, "PyTorch": torch_hessian}
    peers = [make(net, X) if is_installed(name) else None for name, make in makers.items()]
    for call in filter(None, peers):
        np.testing.assert_allclose(call(), net.hessian(X), atol=1e-4)
    return [call and seconds(call) * 1e3 for call in (lambda: net.hessian(X), *peers)]


def loss(library, transforms, layers: list, X, y, dy):
    """The squared error of values and Jacobians. One reverse pass for each output suits all of `FITS`."""

    def twice(x):
        return (predict(library.tanh, layers, x),) * 2

    jacobian, a = transforms.vmap(transforms.jacrev(twice, has_aux=True))(X)
    return (((a - y) ** 2).sum() + ((jacobian - dy) ** 2).sum() / X.shape[1]) / (2 * len(X))


def jax_epoch(net: anymlp.MLP, batches: list[np.ndarray]) -> Callable[[], object]:
    import jax
    import optax

    layers, adam = layers_of(net, jax.numpy.asarray), optax.adam(1e-3)

    def step(carry, batch):
        layers, state = carry
        value, gradient = jax.value_and_grad(lambda p: loss(jax.numpy, jax, p, *batch))(layers)
        change, state = adam.update(gradient, state)
        return (optax.apply_updates(layers, change), state), value

    epoch = jax.jit(lambda carry, batches: jax.lax.scan(step, carry, batches))
    operands = jax.device_put(((layers, adam.init(layers)), batches))
    return lambda: jax.block_until_ready(epoch(*operands))


def torch_epoch(net: anymlp.MLP, batches: list[np.ndarray]) -> Callable[[], object]:
    import torch

    layers = layers_of(net, lambda array: torch.tensor(array, requires_grad=True))
    adam = torch.optim.Adam([array for layer in layers for array in layer], fused=True)

    def epoch() -> None:
        for batch in zip(*map(torch.from_numpy, batches), strict=True):
            adam.zero_grad()
            loss(torch, torch.func, layers, *batch).backward()
            adam.step()

    return epoch


def step_times(sizes: tuple[int, ...], batch_size: int) -> list[float | None]:
    random, epochs = np.random.default_rng(0), 10
    shapes = [sizes[:1], sizes[-1:], (sizes[-1], sizes[0])]
    batches = [random.standard_normal((STEPS, batch_size, *shape), np.float32) for shape in shapes]
    X, y, dy = map(np.concatenate, batches)

    def ours(gradients: np.ndarray | None) -> float:
        net = network(sizes)
        return (
            seconds(lambda: net.fit(X, y, gradients=gradients, batch_size=batch_size, epochs=epochs)) / epochs
        )

    peers = [
        seconds(make(network(sizes), batches)) if is_installed(name) else None
        for name, make in {"JAX": jax_epoch, "PyTorch": torch_epoch}.items()
    ]
    return [time and time / STEPS * 1e6 for time in (ours(dy), *peers, ours(None))]


def borehole(rw, r, tu, hu, tl, hl, length, kw):
    """The flow of water through a borehole, a usual test of surrogates."""
    log = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (log * (1 + 2 * length * tu / (log * rw**2 * kw) + tu / tl))


LOW, HIGH = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855], [0.15, 5e4, 115600, 1110, 116, 820, 1680, 12045]


def surrogate_errors() -> Iterator[list[float]]:
    """The median error of three fits. It is the lower of those with and without the evidence rule."""
    fresh = np.random.default_rng(100).uniform(LOW, HIGH, (5000, 8))
    truth = borehole(*fresh.T)

    def error(rows: int, seed: int, has_gradients: bool, evidence: bool) -> float:
        X = np.random.default_rng(seed).uniform(LOW, HIGH, (rows, 8))
        dy = np.stack([borehole(*(X + 1e-30j * unit).T).imag * 1e30 for unit in np.eye(8)], axis=1)
        net = anymlp.MLP([8, sized(16, 2), 1], activation="tanh", dtype="float64", seed=seed)
        solver = anymlp.LevenbergMarquardt(evidence=evidence)
        net.fit(X, borehole(*X.T), gradients=dy if has_gradients else None, solver=solver, engine="array")
        return float(np.sqrt(np.mean((net.predict(fresh, engine="array")[:, 0] - truth) ** 2)) / truth.std())

    def best(rows: int, has_gradients: bool) -> float:
        seeds = range(sized(3, 1))
        return min(np.median([error(rows, s, has_gradients, e) for s in seeds]) for e in (False, True))

    return ([rows, best(rows, False), best(rows, True)] for rows in sized([10, 20, 40, 80, 160, 320], [10]))


def main(parts: list[str]) -> None:
    print(hardware())
    if "hessian" in parts:
        found = (["-".join(map(str, sizes)), rows, *hessian_times(sizes, rows)] for sizes, rows in HESSIANS)
        print_table("Hessians, in ms", ["Network", "Rows", "anymlp", "JAX", "PyTorch"], found)
    if "step" in parts:
        found = (["-".join(map(str, sizes)), batch, *step_times(sizes, batch)] for sizes, batch in FITS)
        header = ["Network", "Batch", "anymlp", "JAX", "PyTorch", "anymlp, values only"]
        print_table("A step of Adam on values and gradients, in µs", header, found)
    if "samples" in parts:
        header = ["Samples", "Values only", "With gradients"]
        print_table("The borehole's RMS error, as a share of its deviation", header, surrogate_errors())


if __name__ == "__main__":
    main(sys.argv[1:] or ["hessian", "step", "samples"])
