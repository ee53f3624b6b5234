"""Seconds to a test accuracy of 0.90 on Fashion-MNIST, for 784-256-128-10, by library and by method.

Each recipe trains for ever more epochs, from the start each time, until its mean accuracy over three seeds
is there. All get the same scaled float32 pixels. Times are warm, and anymlp's include its checks of the data.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from report import child, hardware, is_installed, print_table, sized
from workloads import fashion_mnist

SIZES, GOAL, SEEDS = sized(((784, 256, 128, 10), 0.90, (0, 1, 2)), ((16, 16, 10), 0.0, (0,)))
WARMUP = 0.05


class Recipe(NamedTuple):
    solver: str  # "adam" has a cosine schedule and AdamW's decay; "muon" a constant rate and averaging
    batch_size: int
    rate: float
    decay: float
    first_epochs: int  # at which the search starts


MUON = Recipe("muon", 1024, 0.03, 0.0, 2)
# The quickest of those tried: batches of 128 to 1,024, rates of 0.001 to 0.008 and decays of 0 to 0.3.
ADAM = Recipe("adam", 256, 3e-3, 0.1, 9)
Trainer = Callable[[int], Callable[[Any], Any]]  # from a seed to the trained network's function


def with_anymlp(recipe: Recipe, epochs: int, X: Any, y: Any) -> Trainer:
    import anymlp

    def train(seed: int) -> Any:
        if recipe.solver == "muon":
            solver = anymlp.Muon(recipe.rate, momentum=0.8, average=True)
        else:
            solver = anymlp.Adam(anymlp.CosineDecay(recipe.rate, warmup=WARMUP), weight_decay=recipe.decay)
        net = anymlp.MLP(SIZES, output="softmax", standardize=False, seed=seed)
        net.fit(X, y, solver=solver, batch_size=recipe.batch_size, epochs=epochs, progress=False)
        return net.predict

    return train


def with_torch(recipe: Recipe, epochs: int, X: Any, y: Any) -> Trainer:
    import array_api_compat.torch as xp
    import torch
    from torch import nn

    import anymlp

    torch.set_flush_denormal(True)
    X, y, total = torch.from_numpy(X), torch.from_numpy(y).long(), epochs * -(-len(X) // recipe.batch_size)
    is_muon, schedule = recipe.solver == "muon", anymlp.CosineDecay(1, warmup=WARMUP)

    def train(seed: int) -> Any:
        torch.manual_seed(seed)
        linears = [nn.Linear(*pair) for pair in itertools.pairwise(SIZES)]
        model = nn.Sequential(*[each for linear in linears for each in (linear, nn.ReLU(True))][:-1])
        hidden = [linear.weight for linear in linears[:-1]] * is_muon
        others = [each for each in model.parameters() if not any(each is matrix for matrix in hidden)]
        adam = torch.optim.AdamW(
            others, recipe.rate * (0.2 if is_muon else 1), weight_decay=recipe.decay, fused=True
        )
        momenta, averages = ([each.detach() * 0 for each in group] for group in (hidden, model.parameters()))
        batches = (rows for _ in range(epochs) for rows in torch.randperm(len(X)).split(recipe.batch_size))
        for step, (rows, factor) in enumerate(
            zip(batches, schedule(np.arange(total), total), strict=True), 1
        ):
            adam.param_groups[0]["lr"] = adam.defaults["lr"] * (1 if is_muon else factor)
            model.zero_grad()
            nn.functional.cross_entropy(model(X.index_select(0, rows)), y.index_select(0, rows)).backward()
            adam.step()
            with torch.no_grad():  # the same rounds as anymlp's, which are cheaper than torch.optim.Muon's
                for matrix, momentum in zip(hidden, momenta, strict=True):
                    ahead = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.2), 0.8)
                    matrix.add_(anymlp.solvers.muon.orthogonalize(xp, ahead), alpha=-recipe.rate)
                if is_muon:
                    torch._foreach_lerp_(averages, list(model.parameters()), 8 / (step + 7))
        if is_muon:
            model.load_state_dict(dict(zip(model.state_dict(), averages, strict=True)))
        return lambda rows: model(torch.from_numpy(rows)).numpy(force=True)

    return train


def with_jax(recipe: Recipe, epochs: int, X: Any, y: Any) -> Trainer:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    import optax

    steps, X, y = len(X) // recipe.batch_size, jax.numpy.asarray(X), jax.numpy.asarray(y)
    schedule = optax.warmup_cosine_decay_schedule(
        0, recipe.rate, int(WARMUP * epochs * steps), epochs * steps
    )
    optimizer = optax.adamw(schedule, weight_decay=recipe.decay)

    def logits(parameters: Any, x: Any) -> Any:
        for weights, biases in parameters:
            x = jax.nn.relu(z := x @ weights + biases)
        return z

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(state: Any, X: Any, y: Any, order: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            loss = optax.softmax_cross_entropy_with_integer_labels
            gradient = jax.grad(lambda parameters: loss(logits(parameters, X[rows]), y[rows]).mean())(
                state[0]
            )
            updates, moments = optimizer.update(gradient, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), None

        return jax.lax.scan(step, state, order)[0]

    def train(seed: int) -> Any:
        random = np.random.default_rng(seed)
        parameters = [  # as PyTorch starts
            [
                jax.numpy.array(random.uniform(-1, 1, shape) / inputs**0.5, "float32")
                for shape in ((inputs, n), n)
            ]
            for inputs, n in itertools.pairwise(SIZES)
        ]
        state = parameters, optimizer.init(parameters)
        for _ in range(epochs):
            order = random.permutation(len(X))[: steps * recipe.batch_size].astype(np.int32)
            state = epoch(state, X, y, order.reshape(steps, -1))
        return functools.partial(logits, jax.block_until_ready(state[0]))

    return train


LIBRARIES = {"anymlp": with_anymlp, "PyTorch": with_torch, "JAX": with_jax}
ROWS = [("anymlp", MUON), ("PyTorch", MUON), ("anymlp", ADAM), ("JAX", ADAM), ("PyTorch", ADAM)]


def pixels() -> list[Any]:
    (X, y), (X_test, y_test) = fashion_mnist("train"), fashion_mnist("t10k")
    mean, deviation = X.mean(axis=0, dtype=np.float32), np.maximum(X.std(axis=0, dtype=np.float32), 16)
    return [(X - mean) / deviation, y.astype(np.int32), (X_test - mean) / deviation, y_test]


def run(library: str, recipe: Recipe, epochs: int, data: list[Any]) -> tuple[float, float]:
    """Return the mean test accuracy, and the seconds of the quickest run: the first one compiles."""
    train, accuracies, times = LIBRARIES[library](recipe, epochs, *data[:2]), [], []
    for seed in SEEDS:
        started = time.perf_counter()
        function = train(seed)
        times.append(time.perf_counter() - started)
        accuracies.append(float(np.mean(np.asarray(function(data[2])).argmax(axis=1) == data[3])))
    return statistics.mean(accuracies), min(times)


def measure(library: str, recipe: Recipe) -> list[float]:
    data = pixels()
    for epochs in range(recipe.first_epochs, 40):
        accuracy, seconds = run(library, recipe, epochs, data)
        if accuracy >= GOAL:
            break
    return [epochs, accuracy, seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", type=int, help="measure this row alone, and print it as JSON")
    if (row := parser.parse_args().row) is not None:
        print(json.dumps(measure(*ROWS[row])))
    else:
        numbers = [row for row, (library, _) in enumerate(ROWS) if is_installed(library)]
        found = ((ROWS[row], json.loads(child("accuracy.py", f"--row={row}"))) for row in numbers)
        rows = (
            [library, recipe.solver, n, f"{mean:.4f}", seconds]
            for (library, recipe), (n, mean, seconds) in found
        )
        print_table(hardware(), ["Library", "Solver", "Epochs", "Accuracy", "Seconds"], rows)
