"""Tables as users hold them: times, names and levels in other spellings, and rows that do not belong."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from anymlp.sklearn import TabularClassifier, TabularRegressor


def fitted(X, y, **settings):
    return TabularRegressor(members=3, random_state=0, **settings).fit(X, y)


@pytest.mark.parametrize("start", ["2023-07-01", "2022-07-01"])
def test_a_forecast_does_not_collapse_at_new_year(start):
    X = pd.DataFrame({"day": pd.date_range(start, "2024-01-30")})
    y = 100 + 0.5 * X.index + np.random.default_rng(0).normal(0, 2, len(X))
    model = fitted(X[:-30], y[:-30], effort=0.5)
    last, first = model.predict(X[-31:-29])
    assert abs(first - last) < 5
    low, high = model.predict_interval(X[-30:])
    assert np.mean((low < y[-30:]) & (y[-30:] < high)) >= 0.8


@pytest.mark.parametrize(
    ("hours", "parts"),
    [
        (20, "trend"),
        (150, "time of day"),
        (700, "weekday"),
        (8700, "day of the month"),
        (9000, "day of the year"),
    ],
)
def test_a_calendar_part_needs_more_than_one_cycle(quick, hours, parts):
    X = pd.DataFrame({"time": pd.Timestamp("2023-03-01") + pd.to_timedelta(np.linspace(0, hours, 300), "h")})
    assert fitted(X, X.index).summary().splitlines()[1].endswith(parts)


def test_a_few_dates_or_numbers_as_text_are_no_categories(quick):
    months, k = pd.date_range("2022-01-01", periods=11, freq="MS").astype(str), np.arange(300) % 10
    model = fitted(pd.DataFrame({"month": months[k]}), 5 * k)
    assert model.predict(pd.DataFrame({"month": months[10:]})) > 38
    model = fitted([{"n": str(n + 1)} for n in k], 10 * k)
    assert model.predict([{"n": "10"}]) == model.predict([{"n": "10.0"}]) == pytest.approx(90, abs=3)


@pytest.mark.parametrize("holder", ["pandas", "polars", "text", "objects"])
def test_hours_are_those_of_the_fits_zone(quick, holder, tmp_path):
    times = pd.date_range("2022-01-01", periods=1200, freq="7h", tz="Europe/Berlin")
    X, y = pd.DataFrame({"time": times}), 10.0 * times.hour.isin([8, 17])
    held = {
        "pandas": lambda: X,
        "polars": lambda: pl.DataFrame({"time": times.to_pydatetime().tolist()}),
        "text": lambda: X.astype(str),
        "objects": lambda: [{"time": time} for time in times.to_pydatetime()],
    }[holder]()
    fitted(held, y).save(tmp_path / "model")
    model, local = TabularRegressor.load(tmp_path / "model"), X["time"].dt.tz_localize(None).to_frame()
    expected = fitted(local, y).predict(local)
    for zone in ("Europe/Berlin", "UTC", "Asia/Kolkata", "-03:30"):
        moved = X["time"].dt.tz_convert(zone).to_frame()
        assert_array_equal(model.predict(moved), expected)
        assert_allclose(model.predict(moved[500:503].astype(str)), expected[500:503], atol=1e-4)


def test_times_of_several_zones_keep_their_own_clocks(quick):
    hours = np.arange(200) * 7 % 24
    texts = [f"2023-05-{1 + n // 8:02}T{hour:02}:00" for n, hour in enumerate(hours)]
    zoned = [[text + ["+09:00", "-05:00"][n % 2]] for n, text in enumerate(texts)]
    naive = [[text] for text in texts]
    assert_array_equal(fitted(zoned, hours).predict(zoned), fitted(naive, hours).predict(naive))


@pytest.mark.parametrize("how", ["totals", "placeholder", "placeholders"])
def test_a_gross_target_is_named_in_a_warning(quick, how):
    X = pd.DataFrame(np.random.default_rng(0).uniform(0, 10, (400, 2)))
    y = X.sum(axis=1)
    if how == "totals":
        X.loc[399], y[399] = X.sum(), y.sum()
    else:
        y[[399] if how == "placeholder" else [7, 80, 399]] = 99999
    with pytest.warns(UserWarning, match=r'^y has .* in row (7|80|399), .*loss="huber"') as caught:
        fitted(X, y)
    assert caught[0].filename == __file__
    assert np.median(abs(fitted(X, y, loss="huber").predict(X) - y)) < 1


def test_spaces_around_a_level_do_not_part_it(quick):
    town = np.arange(120) % 20
    clean = [[f"town {n}"] for n in town]
    padded = [
        [["{}", " {}", "{} ", "{}\u00a0"][row // 20 % 4].format(text)] for row, (text,) in enumerate(clean)
    ]
    assert_array_equal(fitted(padded, town).predict(clean), fitted(clean, town).predict(clean))


def test_a_share_of_unseen_levels_far_above_the_fits_warns(quick):
    plans = pd.DataFrame({"plan": [*"abc"] * 100})
    model = fitted(plans, plans.index % 3)
    with pytest.warns(UserWarning, match="^column 'plan': 100 of 300 rows"):
        model.predict(plans.replace("a", "A1"))
    model.predict(plans.where(plans.index.to_series() > 9, "new", axis=0))  # a warning would be an error


@pytest.fixture
def service(quick):
    x = np.random.default_rng(0).normal(size=100)
    X = pd.DataFrame({"id": [f"n{n}" for n in range(100)], "x": x, "Gappy": np.where(x > 1, np.nan, x**2)})
    return fitted(X, x)


def test_an_unused_column_need_not_be_sent(service):
    row = {"x": 1.0, "Gappy": 1.0}
    expected = service.predict([row | {"id": "any"}])
    assert service.predict([row]) == service.predict(pd.DataFrame([row])) == expected


@pytest.mark.parametrize("batch", [[], [{"x": 0, "Gappy": 0}]])
def test_a_dict_is_treated_alike_whatever_else_is_in_the_batch(service, batch):
    expected = service.predict([{"x": 1, "Gappy": None}])[0]
    for row in ({"x": 1}, {"X": 1, "gappy ": None}):
        assert service.predict([*batch, row])[-1] == pytest.approx(expected)
    for row, name in [({"xx": 1, "Gappy": 1}, "x"), ({"Gappy": 1}, "x"), ({"x": 1, "Gapy": 1}, "Gappy")]:
        with pytest.raises(ValueError, match=rf"lacks the columns \['{name}'\]"):
            service.predict([*batch, row])


def test_a_header_in_another_spelling_matches_if_only_one_can(service):
    expected = service.predict(pd.DataFrame({"x": [1], "Gappy": 2}))
    for columns in ({"\ufeffX": [1], " gappy ": 2}, {"X": [7], "x": 1, "GAPPY": 2}):
        assert service.predict(pd.DataFrame(columns)) == expected
    with pytest.raises(ValueError, match=r"lacks the columns \['x'\]"):
        service.predict(pd.DataFrame({"X": [1], "x ": 7, "Gappy": 2}))


def test_true_and_1_are_two_levels_whatever_row_comes_first(quick):
    X = np.array([[1], ["a"], [True]] * 40, object)
    model = fitted(X, [0, 5, 10] * 40)
    assert_allclose(model.predict(X[:3]), [0, 5, 10], atol=0.5)
    assert_allclose(model.predict(X[2::-1])[::-1], [model.predict(X[[row]])[0] for row in range(3)])


def test_a_table_with_no_usable_column_is_refused_with_the_reasons():
    X = pd.DataFrame({"review": [f"text {max(n, 1)}" for n in range(100)], "same": 1, "blank": None})
    with pytest.raises(
        ValueError, match=r"'review': .*free text.*'same': it is constant.*'blank': it has no"
    ):
        TabularClassifier().fit(X, X.index % 2)
