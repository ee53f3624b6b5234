"""The peak memory of a table model's fit, and the time of its predictions, beside CatBoost and LightGBM."""

import functools
import pickle
import resource
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import table_data
from report import child, hardware, print_table, sized
from table_models import LIBRARIES, REFERENCE

TABLES = [
    ("TUNING", "ggplot2/diamonds"),
    ("UNSEEN", "AER/CPS1988"),
    ("UNSEEN", "Stat2Data/Kershaw"),
    ("UNSEEN", "openintro/loans_full_schema"),
    ("UNSEEN", "modeldata/Chicago"),
]
MADE_UP = ("TUNING", "made-up/values")
TABLES, FLIGHTS = sized((TABLES, ("LARGE_TUNING", "nycflights13/flights")), ([MADE_UP], MADE_UP))


def with_ratio(figures: list[float]) -> list[float]:
    """Each library's figure, and then anymlp's over the reference's."""
    return [*figures, figures[0] / figures[list(LIBRARIES).index(REFERENCE)]]


def peak_megabytes(library: str, path: str) -> float:
    """Of this whole process, after it has read a table and fitted it."""
    X, _, y, *_ = pickle.loads(Path(path).read_bytes())
    model, rows = LIBRARIES[library](X, False)
    model.fit(rows, y)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def milliseconds(call: Callable[..., object], *arguments: object, number: int = 3) -> float:
    return 1e3 * min(timeit.repeat(lambda: call(*arguments), repeat=sized(5, 1), number=number)) / number


@functools.cache
def fitted(tables: str, name: str) -> list[tuple]:
    """Each library's fitted model, with the table in the form that it takes."""
    X, _, y, *_ = table_data.load(tables, name)
    made = [make(X, table_data.has_classes(y)) for make in LIBRARIES.values()]
    return [(model.fit(frame, y), frame) for model, frame in made]


def prediction_rows(tables: str, name: str):
    models = fitted(tables, name)
    for rows, number in ((1, sized(200, 1)), (1000, 3)):
        times = [milliseconds(model.predict, frame[:rows], number=number) for model, frame in models]
        yield [name, models[0][1].shape[1], rows, *with_ratio(times)]


def other_calls(tables: str, name: str, path: Path) -> list[object]:
    (model, X), *_ = fitted(tables, name)
    predict, explain = (milliseconds(call, X[:1000]) for call in (model.predict, model.explain))
    interval = milliseconds(model.predict_interval, X[:1000]) if hasattr(model, "predict_interval") else None
    others = milliseconds(model.summary), milliseconds(model.save, path), milliseconds(model.load, path)
    return [name, predict, interval, explain, explain / predict, *others]


def main() -> None:
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:  # so that no process holds the table that the rows are from
        path = Path(folder, "flights")
        child("table_costs.py", str(path))
        peaks = [float(child("table_costs.py", library, str(path))) for library in LIBRARIES]
    columns = [*LIBRARIES, f"Over {REFERENCE}'s"]
    print_table("Peak MB, 100,000 flights", columns, [with_ratio(peaks)])
    header = ["Table", "Columns", "Rows", *columns]
    print_table("predict from pandas, ms", header, (row for each in TABLES for row in prediction_rows(*each)))
    header = [
        "Table",
        "predict",
        "predict_interval",
        "explain",
        "explain / predict",
        "summary",
        "save",
        "load",
    ]
    with tempfile.TemporaryDirectory() as folder:
        rows = (other_calls(*each, Path(folder, "model")) for each in TABLES)
        print_table("anymlp's calls, on 1,000 rows, ms", header, rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [path]:
            Path(path).write_bytes(pickle.dumps(table_data.load(*FLIGHTS)))
        case [library, path]:
            print(peak_megabytes(library, path))
        case _:
            main()
