import datetime as dt
import io
import tracemalloc
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from anymlp.tables.columns import Table
from anymlp.tables.encoding import Encoding
from anymlp.tables.features import encode, fit_numerics
from anymlp.tables.rows import TableRows
from anymlp.tables.times import calendar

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
        (ZONED.astimezone(dt.UTC), "times with a zone", 36000),
        (NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo")), "times with a zone", 43200),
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
        pd.DataFrame({"a": ["1", None, "1", "a"]}),
        pd.DataFrame({"a": pd.Categorical([1.0, np.nan, 1.0, "a"])}),
        pd.DataFrame({"a": pd.array(["1", pd.NA, "1", "a "], "string")}),
        pl.DataFrame({"a": ["1", None, "1", "a"]}, {"a": pl.Categorical}),
        [[1], [np.nan], ["1"], ["a"]],
    ],
)
def test_each_holder_gives_the_same_categories(X):
    column = Table(X).column(0)
    assert [column.levels[code] for code in column.values] == ["1", None, "1", "a"]


N = np.arange(40)
DAYS, HOURS = (18_000 + 9 * N).astype("M8[D]"), (440_000 + 31 * N).astype("M8[h]").astype("M8[s]")
BERLIN = pd.date_range("2022-01-01", periods=40, freq="219h", tz="Europe/Berlin")
HOLDERS = [
    lambda texts: pd.DataFrame({"a": texts}),
    lambda texts: pl.DataFrame({"a": texts}),
    lambda texts: np.array(texts)[:, None],
    lambda texts: [{"a": text} for text in texts],
]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("texts", "clean"),
    [
        ([f" {n} " for n in N], N),
        ([f"{n / 7:+.17e}" for n in N], N / 7),
        ([["", "NA", "null", str(n)][min(n, 3)] for n in N], np.where(N < 3, np.nan, N)),
        (DAYS.astype(str).tolist(), DAYS.astype("M8[s]")),
        ([str(hour).replace("T", " ") for hour in HOURS], HOURS),
        (
            [f"{hour + np.timedelta64(90, 'm')}+01:30" for hour in HOURS],
            pd.to_datetime(HOURS, utc=True).tz_convert("+01:30"),
        ),
        ([*map(str, BERLIN)], BERLIN),
        (["1", "2", "3"] * 8, [1, 2, 3] * 8),
        (["2022-01-01", "2022-02-01"] * 8, np.array(["2022-01-01", "2022-02-01"] * 8, "M8[s]")),
        ([f"{hour}.000Z" for hour in HOURS], pd.to_datetime(HOURS, utc=True)),
        ([f"00:{n:02}:30" for n in N], (60 * N + 30).astype("m8[s]")),
    ],
)
def test_text_is_read_as_the_clean_column(holder, texts, clean):
    found, expected = Table(holder(texts)).column(0), Table(pd.DataFrame({"a": clean})).column(0)
    assert found.kind == expected.kind != "categories"
    assert_array_equal(found.values, expected.values)


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_what_read_csv_leaves_as_text(read):
    lines = ["day,count", *(f"{day}, {n if n else 'NA'} " for day, n in zip(DAYS, N, strict=True))]
    day, count = map(Table(read(io.StringIO("\n".join(lines)))).column, (0, 1))
    assert_array_equal([day.values / 86400, count.values], [18_000 + 9 * N, np.where(N, N, np.nan)])


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_a_file_that_was_read_with_the_wrong_separator_is_refused(read):
    with pytest.raises(ValueError, match=r"'a;b'.*separator ';'"):
        Table(read(io.StringIO("a;b\n1;2\n3;4")))
    assert Table(read(io.StringIO("a;b\n1\n3"))).column(0).kind == "numbers"


def test_periods_are_their_first_moments():
    months = pd.Series([pd.Period("1970-02"), None], dtype="period[M]")
    for X in (months.to_frame(), months.to_numpy()[:, None]):
        assert_array_equal(Table(X).column(0).values, [31 * 86400, np.nan])


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("texts", "value", "advice"),
    [
        (["?", *map(str, N)], "'?'", "na_values"),
        (["-", *map(str, N)] * 50, "'-'", "na_values"),
        ([f"{1234.5 + n * 1000:,}" for n in N], "'1,234.5'", "thousands"),
        ([f"{990 + n:,}" for n in N], "'1,000'", "thousands"),
        ([f"{n},5" for n in N], "'0,5'", "decimal"),
        ([f"1'{n + 100}" for n in N], "1'100", "thousands"),
        ([f"${n}.00" for n in N], "'$0.00'", "to numbers"),
        ([f"{n}%" for n in N], "'0%'", "to numbers"),
        ([f"{n} kg" for n in N], "'0 kg'", "to numbers"),
        ([f"03/04/{2020 + n}" for n in N], "'03/04/2020'", "to_datetime"),
        ([f"3.4.{2020 + n} 10:30" for n in N], "'3.4.2020 10:30'", "to_datetime"),
        ([f"March 4, {2020 + n}" for n in N], "'March 4, 2020'", "to_datetime"),
        (["unknown", *DAYS.astype(str)], "'unknown'", "to_datetime"),
        (["2021-02-30", *DAYS.astype(str)], "2021-02-30", "Correct"),
        (["2021-02-03T00:00Z", *HOURS.astype(str)], "'2021-02-03T00:00Z'", "Give a zone"),
    ],
)
def test_text_that_only_looks_like_numbers_or_dates_is_refused(holder, texts, value, advice):
    with pytest.raises(ValueError, match=f"^column ('a'|0) .*{advice}") as caught:
        Table(holder(texts)).column(0)
    assert value in str(caught.value)


@pytest.mark.parametrize(
    "texts",
    [
        [f"{2134 + 997 * n:05}" for n in N],
        [str(94_000 + n) for n in N] * 5,
        ["1", "2", "3", "4+", "?"] * 8,
        ["03/04/2020", "04/04/2020"] * 8,
        [f"shop {n}" for n in N],
        [f"{n}_{n}" for n in N],
        [f"10.0.{n}.1" for n in N],
        [f"{1000 + n}-{n}-{n:04}" for n in N],
        pd.Categorical(N.astype(str)),
    ],
)
def test_codes_and_few_levels_stay_categories(texts):
    column = Table(pd.DataFrame({"a": texts})).column(0)
    assert [column.levels[code] for code in column.values] == list(texts)


def test_a_number_by_hand():
    alone = np.arange(30)
    (numeric,) = fit_numerics([np.repeat([0, 1, 2, 3, 4, np.nan], 5)], 2, alone)
    squashed = 0.5 / np.sqrt(1 + 0.25 / 9)
    expected = [[1, 0.5, squashed, 0], [1, 0, 0, 1], [1, 1, 3, 0], [0, 0, -3, 0]]
    assert_allclose(encode(numeric, np.array([3, np.nan, np.inf, -1e300])), expected, rtol=1e-6)


def test_the_calendar_by_hand():
    wednesday = dt.datetime(2023, 2, 8, 1, tzinfo=dt.UTC).timestamp()
    assert_array_equal(
        np.transpose(calendar(np.array([wednesday, np.nan]))), [[wednesday, 3600, 2, 7, 38], [np.nan] * 5]
    )


def test_an_id_leaks_no_target_and_takes_little_room():
    random = np.random.default_rng(0)
    X, y = (
        pd.DataFrame({"id": np.char.add("id ", random.integers(0, 30_000, 200_000).astype(str))}),
        random.normal(size=(200_000, 1)),
    )
    tracemalloc.start()
    alone = np.arange(200_000)
    rows = TableRows(["id"], [Table(X).column(0)], y[:, 0], np.ones(200_000), alone)
    features = Encoding.fit(rows, y, alone % 8)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert features.shape[1] < 270
    assert peak < 100e6
    assert abs(np.corrcoef(np.c_[y, features[:][:, :3]].T)[0, 1:]).max() < 0.01
