"""The table models' error and time, beside CatBoost's and LightGBM's."""

import argparse
import json
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import table_data
from report import hardware, print_table
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error
from table_models import LIBRARIES, OTHER_SETTINGS, REFERENCE


class Result(NamedTuple):
    error: float
    seconds: float
    rows: int
    coverage: float | None  # the percentage of the test rows within the 90% intervals
    warned: bool  # whether the fit or the prediction gave a warning


def measure(tables: str, name: str, split: int, library: str, settings: dict) -> Result:
    X, X_test, y, y_test, weights, test_weights = table_data.load(tables, name, split)
    classifies, coverage = table_data.has_classes(y), None
    model, rows = LIBRARIES[library](pd.concat([X, X_test]), classifies, **settings)
    with warnings.catch_warnings(record=True, action="always") as caught:
        started = time.perf_counter()
        model.fit(rows[: len(y)], y, sample_weight=weights)
        seconds = time.perf_counter() - started
        predicted = (model.predict_proba if classifies else model.predict)(rows[len(y) :])
        if hasattr(model, "predict_interval"):
            low, high = model.predict_interval(X_test)
            coverage = 100 * np.average((low <= y_test) & (y_test <= high), weights=test_weights)
    if classifies:
        error = log_loss(y_test, predicted, labels=np.unique(y), sample_weight=test_weights)
    else:
        error = root_mean_squared_error(y_test, predicted, sample_weight=test_weights) / y_test.std()
    return Result(error, seconds, len(rows), coverage, bool(caught))


class Results:
    """Measures each fit once. With a file, a run that was cut short goes on where it ended."""

    def __init__(self, split: int, path: Path | None) -> None:
        self._split, self._path = split, path
        self._known = json.loads(path.read_text()) if path and path.exists() else {}

    def of(self, tables: str, name: str, library: str, settings: dict) -> Result:
        task = (tables, name, self._split, library, settings)
        if (key := repr(task)) not in self._known:
            self._known[key] = measure(*task)
            if self._path:
                self._path.write_text(json.dumps(self._known))
        return Result(*self._known[key])

    def ratios(self, sets: list[str], library: str, settings: dict) -> np.ndarray:
        """For each table of these sets, the error and the time over those of the reference's defaults."""
        tables = [(tables, name) for tables in sets for name in table_data.SETS[tables]]
        own = [self.of(*each, library, settings)[:2] for each in tables]
        return np.divide(own, [self.of(*each, REFERENCE, {})[:2] for each in tables])


def print_defaults(results: Results, tables: str) -> None:
    def rows():
        for name in table_data.SETS[tables]:
            found = [results.of(tables, name, library, {}) for library in LIBRARIES]
            errors, times = [f"{each.error:.4f}" for each in found], [each.seconds for each in found]
            yield [name, f"{found[0].rows:,}", *errors, *times, found[0].coverage, "yes" * found[0].warned]

    times = [f"{name}, s" for name in LIBRARIES]
    print_table(tables, ["Table", "Rows", *LIBRARIES, *times, "% in the 90% interval", "Warned"], rows())


def print_ratios(results: Results, sets: list[str]) -> None:
    def rows():
        for name, chosen in [*((tables, [tables]) for tables in sets), ("All", sets)]:
            for library in (each for each in LIBRARIES if each != REFERENCE or len(LIBRARIES) == 1):
                errors, times = results.ratios(chosen, library, {}).T
                figures = (f"{each(errors):.3f}" for each in (np.median, gmean, np.max))
                yield [name, library, *figures, gmean(times), times.max()]

    header = ["Tables", "Library", "Error, median", "Mean", "Worst", "Time, mean", "Time, worst"]
    print_table(f"Over {REFERENCE}'s, with geometric means", header, rows())


def draw(results: Results, sets: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.5 + 4 * len(sets), 3.8), layout="constrained")
    for tables, axes in zip(sets, figure.subplots(1, len(sets), squeeze=False)[0], strict=True):
        for library in LIBRARIES:
            less, more = OTHER_SETTINGS[library]
            errors, times = np.transpose(
                [gmean(results.ratios([tables], library, s)) for s in (less, {}, more)]
            )
            print(tables, library, less, more, errors.round(3), times.round(2))
            (line,) = axes.plot(times, errors, ".-", label=library)
            axes.plot(times[1], errors[1], "o", color=line.get_color(), markersize=9)
        title = f"{len(table_data.SETS[tables])} tables"
        axes.set(xscale="log", xlabel="time to fit", ylabel="test error", title=title)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Default {REFERENCE} = 1. Large dots are the defaults. {hardware()}", fontsize=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=table_data.HELD_OUT, help=", ".join(table_data.SETS))
    parser.add_argument("--split", type=int, default=0)
    parser.add_argument("--chart", type=Path, help="also try other settings, and draw error against time")
    parser.add_argument("--keep", type=Path, help="a JSON file of results, from which a later run goes on")
    arguments = parser.parse_args()
    print(hardware())
    results = Results(arguments.split, arguments.keep)
    for tables in arguments.sets:
        print_defaults(results, tables)
    print_ratios(results, arguments.sets)
    if arguments.chart:
        draw(results, arguments.sets, arguments.chart)


if __name__ == "__main__":
    main()
