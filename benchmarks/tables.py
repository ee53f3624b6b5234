"""TabularClassifier and TabularRegressor beside default CatBoost and scikit-learn's boosted trees."""

import argparse
import time

import numpy as np
import pandas as pd
import table_data
from report import hardware, print_table
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error


def with_anymlp(X: pd.DataFrame, classifies: bool) -> tuple[object, pd.DataFrame]:
    from anymlp.sklearn import TabularClassifier, TabularRegressor

    return (TabularClassifier if classifies else TabularRegressor)(random_state=0), X


def with_catboost(X: pd.DataFrame, classifies: bool) -> tuple[object, pd.DataFrame]:
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = list(X.select_dtypes(exclude=["number", "bool"]))
    model = (CatBoostClassifier if classifies else CatBoostRegressor)(
        cat_features=text, verbose=0, allow_writing_files=False
    )
    return model, X.assign(**{name: X[name].astype(object).fillna("?").astype(str) for name in text})


def with_boosting(X: pd.DataFrame, classifies: bool) -> tuple[object, pd.DataFrame]:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    model = (HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor)(random_state=0)
    return model, X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))


def measure(name: str, split: int) -> list[float | None]:
    """Each contender's error, then its seconds, and the share of test rows within our 90% intervals."""
    X, X_test, y, y_test = table_data.load(name, split)
    classifies, errors, seconds, coverage = table_data.has_classes(y), [], [], None
    for make in (with_anymlp, with_catboost, with_boosting):
        model, rows = make(pd.concat([X, X_test]), classifies)
        started = time.perf_counter()
        model.fit(rows[: len(y)], y)
        seconds.append(time.perf_counter() - started)
        if classifies:
            errors.append(log_loss(y_test, model.predict_proba(rows[len(y) :])))
        else:
            errors.append(root_mean_squared_error(y_test, model.predict(rows[len(y) :])) / y_test.std())
        if hasattr(model, "predict_interval"):
            low, high = model.predict_interval(X_test)
            coverage = 100 * np.mean((low <= y_test) & (y_test <= high))
    return [*errors, *seconds, coverage]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["MAIN", "UNSEEN"], help="MAIN, TUNING or UNSEEN")
    parser.add_argument("--split", type=int, default=0)
    arguments = parser.parse_args()
    print(hardware())
    names = ["anymlp", "CatBoost", "HistGradientBoosting"]
    for tables in arguments.sets:
        found = {name: measure(name, arguments.split) for name in getattr(table_data, tables)}
        figures = np.array([each[:6] for each in found.values()])
        totals = [*gmean(figures[:, :3] / figures[:, 1:2]), *figures[:, 3:].sum(axis=0), None]
        found["Errors over CatBoost's (geometric mean); total seconds"] = totals
        rows = ([name, *(f"{error:.4f}" for error in each[:3]), *each[3:]] for name, each in found.items())
        print_table(
            tables, ["Table", *names, *(f"{name}, s" for name in names), "% in the 90% interval"], rows
        )


if __name__ == "__main__":
    main()
