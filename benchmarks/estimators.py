"""MLPClassifier and MLPRegressor beside scikit-learn's: the times of a fit and a search, and test scores."""

import importlib
import statistics
import sys
import timeit
import warnings

import numpy as np
from report import child, hardware, print_table, sized
from sklearn import datasets
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from workloads import fashion_mnist, parse

MODULES = ("anymlp.sklearn", "sklearn.neural_network")
EPOCHS = {"default": 50, "image": 5}


def estimator(module: str, name: str = "MLPClassifier", **options: object) -> object:
    return getattr(importlib.import_module(module), name)(random_state=0, **options)


def fit(module: str, name: str) -> float:
    """The first fit of a process, so compiling counts."""
    w = parse(name)
    options = {"batch_size": w.batch_size, "max_iter": EPOCHS[name], "n_iter_no_change": np.inf}
    model, data = estimator(module, hidden_layer_sizes=w.sizes[1:-1], **options), w.data()
    return timeit.timeit(lambda: model.fit(*data), number=1)


def search(module: str, _: str) -> float:
    grid = {"alpha": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1], "learning_rate_init": [1e-3, 3e-3]}
    grid["hidden_layer_sizes"] = [(100,), (64, 32)]
    grid = sized(grid, {name: values[:1] for name, values in grid.items()})
    model = estimator(module, max_iter=sized(100, 1), n_iter_no_change=np.inf)
    model = GridSearchCV(model, grid, cv=sized(5, 2))
    return timeit.timeit(lambda: model.fit(*datasets.load_digits(return_X_y=True)), number=1)


def timed(task: str, name: str, rounds: int) -> list[object]:
    times = [
        [float(child("estimators.py", task, module, name)) for module in MODULES]
        for _ in range(sized(rounds, 1))
    ]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    return [f"{task}, {name}", ours, theirs, theirs / ours]


def scores(name: str) -> list[object]:
    kind = "MLPRegressor" if name == "diabetes" else "MLPClassifier"
    if name == "Fashion-MNIST":
        train, test = fashion_mnist("train"), fashion_mnist("t10k")
        X, y = map(np.concatenate, zip(train, test, strict=True))
        X, splits, options = (
            X.astype(np.float32),
            [np.split(np.arange(len(y)), [len(train[1])])],
            {"max_iter": 30},
        )
    else:
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        splits, options = ShuffleSplit(sized(20, 1), test_size=0.25, random_state=0), {}
    models = [estimator(module, kind, **sized(options, {"max_iter": 5})) for module in MODULES]
    models.append(make_pipeline(StandardScaler(), models[1]))
    return [name, *(f"{cross_val_score(model, X, y, cv=splits).mean():.3f}" for model in models)]


def main() -> None:
    print(hardware())
    rows = [timed("fit", "default", 5), timed("fit", "image", 5), timed("search", "digits", 3)]
    print_table("Seconds, with equal epochs", ["Task", "anymlp", "scikit-learn", "Ratio"], rows)
    names = [*sized(["iris", "wine", "breast_cancer", "digits"], []), "diabetes", "Fashion-MNIST"]
    print_table("Test scores", ["Data", "anymlp", "scikit-learn", "with StandardScaler"], map(scores, names))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print({"fit": fit, "search": search}[sys.argv[1]](*sys.argv[2:])) if sys.argv[1:] else main()
