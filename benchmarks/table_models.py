"""The libraries that the table benchmarks compare. Each takes a table in the form that suits it."""

import pandas as pd
from report import is_installed, sized


def with_anymlp(X: pd.DataFrame, classifies: bool, **settings: float) -> tuple[object, pd.DataFrame]:
    from anymlp.sklearn import TabularClassifier, TabularRegressor

    settings = sized(settings, {"effort": 0.01, "members": 2})
    return (TabularClassifier if classifies else TabularRegressor)(random_state=0, **settings), X


def with_calendar(X: pd.DataFrame) -> pd.DataFrame:
    """Replace each column of times by the columns that a user of trees would make of it."""
    for name, times in X.select_dtypes("datetime").items():
        parts = {part: getattr(times.dt, part) for part in ("day_of_week", "day", "month", "day_of_year")}
        parts |= {
            "hour": times.dt.hour + times.dt.minute / 60,
            name: (times - times.min()).dt.total_seconds(),
        }
        X = X.assign(**parts)
    return X


def with_catboost(X: pd.DataFrame, classifies: bool, **settings: float) -> tuple[object, pd.DataFrame]:
    from catboost import CatBoostClassifier, CatBoostRegressor

    X = with_calendar(X)
    text = list(X.select_dtypes(exclude=["number", "bool"]))
    model = (CatBoostClassifier if classifies else CatBoostRegressor)(
        cat_features=text, verbose=0, allow_writing_files=False, **settings
    )
    return model, X.assign(**{name: X[name].astype(object).fillna("?").astype(str) for name in text})


def with_lightgbm(X: pd.DataFrame, classifies: bool, **settings: float) -> tuple[object, pd.DataFrame]:
    from lightgbm import LGBMClassifier, LGBMRegressor

    X = with_calendar(X)
    model = (LGBMClassifier if classifies else LGBMRegressor)(random_state=0, verbose=-1, **settings)
    return model, X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))


LIBRARIES = {"anymlp": with_anymlp, "CatBoost": with_catboost, "LightGBM": with_lightgbm}
LIBRARIES = {name: make for name, make in LIBRARIES.items() if is_installed(name)}
REFERENCE = "CatBoost" if "CatBoost" in LIBRARIES else "anymlp"  # the library that ratios are over
# What else the chart shows, beside the defaults. CatBoost suits its rate to its trees by itself.
OTHER_SETTINGS = {
    "anymlp": [{"effort": 0.25}, {"effort": 3}],
    "CatBoost": [{"iterations": 200}, {"iterations": 2000}],
    "LightGBM": [{"n_estimators": 30}, {"n_estimators": 500, "learning_rate": 0.01}],
}
