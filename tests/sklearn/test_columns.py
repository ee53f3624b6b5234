import datetime as dt
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from anymlp.sklearn.tabular.columns import Table
from anymlp.sklearn.tabular.encoding import Encoding
from anymlp.sklearn.tabular.features import Numeric, calendar

DAY, NOON = dt.date(1970, 1, 2), dt.datetime(1970, 1, 1, 12)
ZONED = NOON.replace(tzinfo=dt.timezone(dt.timedelta(hours=2)))


@pytest.mark.parametrize("holder", [pd.DataFrame, pl.DataFrame, lambda d: np.array([d["a"]], object).T])
@pytest.mark.parametrize(
    ("value", "kind", "number"),
    [
        (3, "numbers", 3),
        (True, "numbers", 1),
        (Decimal("1.5"), "numbers", 1.5),
        (DAY, "times", 86400),
        (NOON, "times", 43200),
        (ZONED, "times with a zone", 36000),
        (dt.timedelta(minutes=1), "durations", 60),
        (dt.time(0, 2), "durations", 120),
    ],
)
def test_each_holder_gives_the_same_numbers(holder, value, kind, number):
    column = Table(holder({"a": [value, None]})).column(0)
    assert column.kind == kind
    assert_array_equal(column.values, [number, np.nan])


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"a": ["1", None, "1"]}),
        pd.DataFrame({"a": pd.Categorical([1.0, np.nan, 1.0])}),
        pd.DataFrame({"a": pd.array(["1", pd.NA, "1"], "string")}),
        pl.DataFrame({"a": ["1", None, "1"]}, {"a": pl.Categorical}),
        [[1], [np.nan], ["1"]],
    ],
)
def test_each_holder_gives_the_same_categories(X):
    column = Table(X).column(0)
    assert [column.levels[code] for code in column.values] == ["1", None, "1"]


def test_a_number_by_hand():
    numeric = Numeric.fit(np.array([0, 1, 2, 3, 4, np.nan]), 2)
    squashed = 0.5 / np.sqrt(1 + 0.25 / 9)
    expected = [[1, 0.5, squashed, 0], [1, 0, 0, 1], [1, 1, 3, 0], [0, 0, -3, 0]]
    assert_allclose(numeric.encode(np.array([3, np.nan, np.inf, -1e300])), expected, rtol=1e-6)


def test_the_calendar_by_hand():
    wednesday = dt.datetime(2023, 2, 8, 1, tzinfo=dt.UTC).timestamp()
    assert_array_equal(
        np.transpose(calendar(np.array([wednesday, np.nan]))), [[wednesday, 3600, 2, 7, 38], [np.nan] * 5]
    )


def test_an_id_leaks_no_target_and_takes_little_room():
    random = np.random.default_rng(0)
    X, y = (
        pd.DataFrame({"id": random.integers(0, 100_000, 200_000).astype(str)}),
        random.normal(size=(200_000, 1)),
    )
    tracemalloc.start()
    features = Encoding.fit(Table(X), [Table(X).column(0)], y, np.arange(200_000) % 8)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert features.shape[1] < 70
    assert peak < 100e6
    assert abs(np.corrcoef(np.c_[y, features[:][:, :3]].T)[0, 1:]).max() < 0.01
