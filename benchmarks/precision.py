"""`approximate` on fresh points, and Levenberg-Marquardt beside SciPy, PyTorch and fixed penalties."""

import argparse
import time
from pathlib import Path

import numpy as np
from functions import GROUPS, WAVE_BOX, Group, wave
from report import hardware, is_installed, print_table, sized
from scipy.optimize import least_squares

import anymlp

UNITS, SCIPY_EVALUATIONS, RACE_SECONDS = sized((30, 200, 3), (3, 3, 0.05))


def uniform(box: list, count: int) -> np.ndarray:
    return np.random.default_rng(1).uniform(*np.transpose(box), (count, len(box)))


def approximated(name: str, f, box: list, group: Group) -> list[object]:
    X = uniform(box, sized(300_000, 100))
    y = f(*X.T)
    unit = 1 if group.is_absolute else np.ptp(y)
    result = anymlp.approximate(f, box, tolerance=group.tolerance * unit, time_limit=sized(30, 0.05))
    errors = group.tolerance, result.max_error / unit, abs(result.network.predict(X)[:, 0] - y).max() / unit
    sizes = "-".join(map(str, result.network.sizes))
    work = f"{result.evaluations:,}", result.seconds, group.seconds
    return [name, *(f"{e:.1e}" for e in errors), result.converged, sizes, *work]


def race(seed: int) -> list[object]:
    """One network and one start, on scaled data. SciPy gets the exact Jacobian."""
    X = uniform(WAVE_BOX, 2048)
    X, y = ((a - a.mean(axis=0)) / a.std(axis=0) for a in (X, wave(*X.T)))

    def start() -> anymlp.MLP:
        return anymlp.MLP([2, UNITS, 1], activation="tanh", standardize=False, dtype="float64", seed=seed)

    def hidden(w: np.ndarray) -> np.ndarray:
        return np.tanh(X @ w[: 2 * UNITS].reshape(UNITS, 2).T + w[2 * UNITS : 3 * UNITS])

    def jacobian(w: np.ndarray) -> np.ndarray:
        a = hidden(w)
        error = (1 - a * a) * w[3 * UNITS : -1]
        return np.hstack(
            [(error[:, :, None] * X[:, None]).reshape(len(X), -1), error, a, np.ones((len(X), 1))]
        )

    w = np.concatenate(
        [a.ravel() for pair in zip(start().weights, start().biases, strict=True) for a in pair]
    )
    theirs = []
    for method in ("trf", "lm"):
        started = time.perf_counter()
        options = {
            "method": method,
            "max_nfev": SCIPY_EVALUATIONS,
            "ftol": 1e-15,
            "xtol": 1e-15,
            "gtol": 1e-15,
        }
        cost = least_squares(lambda w: hidden(w) @ w[3 * UNITS : -1] + w[-1] - y, w, jacobian, **options).cost
        seconds, goal = time.perf_counter() - started, cost / len(X)
        options = {"epochs": 1000, "callback": lambda history, goal=goal: bool(history.loss[-1] <= goal)}
        history = start().fit(X, y, solver=anymlp.LevenbergMarquardt(), **options)
        theirs += [(2 * goal) ** 0.5, seconds, history.seconds if history.loss[-1] <= goal else None]
    history = start().fit(X, y, solver=anymlp.LevenbergMarquardt(), epochs=10**6, time_limit=RACE_SECONDS)
    errors = [
        (2 * history.loss[-1]) ** 0.5,
        *(with_torch(start(), X, y, name) if is_installed("PyTorch") else None for name in ("LBFGS", "Adam")),
    ]
    return [seed, *theirs, *errors]


def with_torch(net: anymlp.MLP, X: np.ndarray, y: np.ndarray, name: str) -> float:
    import torch

    first, last, inner, outer = arrays = [
        torch.tensor(a, requires_grad=True) for a in net.weights + net.biases
    ]
    X, y = torch.tensor(X), torch.tensor(y)[:, None]
    exact = {"line_search_fn": "strong_wolfe", "tolerance_grad": 0, "tolerance_change": 0}
    optimizer = (
        torch.optim.LBFGS(arrays, **exact) if name == "LBFGS" else torch.optim.Adam(arrays, fused=True)
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = ((torch.tanh(X @ first.T + inner) @ last.T + outer - y) ** 2).mean()
        value.backward()
        return value

    started = time.perf_counter()
    while (share := (time.perf_counter() - started) / RACE_SECONDS) < 1:
        optimizer.param_groups[0]["lr"] = 1 if name == "LBFGS" else 0.03 * (1 - share)
        optimizer.step(loss)
    return loss().item() ** 0.5


def noisy_sine(points: int, noise: float, periods: int) -> list[object]:
    """The mean error, over 10 draws, of 40 units. The best fixed penalty is picked by the true error."""
    grid = np.linspace(-1, 1, 1000)

    def error(seed: int, l2: float) -> float:
        random = np.random.default_rng(100 + seed)
        x = random.uniform(-1, 1, points)
        y = np.sin(periods * np.pi * x) + noise * random.normal(size=points)
        net = anymlp.MLP([1, sized(40, 3), 1], activation="tanh", dtype="float64", seed=seed)
        net.fit(x, y, solver=anymlp.LevenbergMarquardt(evidence=not l2), l2=l2)
        return np.sqrt(np.mean((net.predict(grid)[:, 0] - np.sin(periods * np.pi * grid)) ** 2))

    seeds, penalties = range(sized(10, 1)), np.logspace(-6, -2, sized(9, 1))
    evidence, *fixed = (np.mean([error(seed, l2) for seed in seeds]) for l2 in (0, *penalties))
    return [points, noise, periods, evidence, min(fixed), evidence / min(fixed)]


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    result = anymlp.approximate(wave, WAVE_BOX, tolerance=1e-10)
    figure = Figure(figsize=(10, 3), layout="constrained")
    fit, error, growth = figure.subplots(1, 3)
    x, z = np.meshgrid(*(np.linspace(*ends, 200) for ends in WAVE_BOX))
    outputs = result.network.predict(np.c_[x.ravel(), z.ravel()]).reshape(x.shape)
    for axes, values, title in ((fit, outputs, "the network"), (error, outputs - wave(x, z), "its error")):
        reach = abs(values).max()
        figure.colorbar(axes.pcolormesh(x, z, values, cmap="RdBu_r", vmin=-reach, vmax=reach))
        axes.set(title=title, xlabel="x", ylabel="z")
    for label, tolerance in (("to 1e-3", 1e-3), ("to 1e-10", 1e-10)):
        rounds = anymlp.approximate(wave, WAVE_BOX, tolerance=tolerance).rounds
        growth.loglog([sum(r.sizes[1:-1]) for r in rounds], [r.max_error for r in rounds], ".", label=label)
    growth.set(title="largest error of each round", xlabel="hidden units")
    growth.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*GROUPS, "peers", "evidence"]
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    names = options.names or sized(parts, ["rough", "peers", "evidence"])
    if unknown := set(names) - set(parts):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    print(hardware())
    if groups := [GROUPS[name] for name in names if name in GROUPS]:
        header = ["Function", "Tolerance", "max_error", "On fresh points", "Converged", "Sizes"]
        print_table(
            "Largest errors: absolute for sin(x) / exp(z), and else shares of the range",
            [*header, "Evaluations", "Seconds", "Target seconds"],
            (approximated(name, *case, group) for group in groups for name, case in group.functions.items()),
        )
    if "peers" in names:
        header = [
            f"{way} {what}" for way in ("trf", "lm") for what in ("RMSE", "seconds", "anymlp's seconds")
        ]
        header = ["Seed", *header, f"RMSE after {RACE_SECONDS} s", "PyTorch L-BFGS", "PyTorch Adam"]
        rows = map(race, range(sized(3, 1)))
        print_table(f"2-{UNITS}-1 beside SciPy's least_squares and PyTorch", header, rows)
    if "evidence" in names:
        cases = sized([(100, 0.1, 1), (100, 0.2, 2), (50, 0.1, 2), (200, 0.3, 3)], [(20, 0.1, 1)])
        header = ["Points", "Noise", "Periods", "Evidence rule", "Best fixed penalty", "Ratio"]
        print_table("RMSE from a noisy sine's true curve", header, (noisy_sine(*case) for case in cases))
    if options.chart:
        draw(options.chart)


if __name__ == "__main__":
    main()
