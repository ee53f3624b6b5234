"""Targets, weights and validation data get the checks that X gets, in every estimator."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from anymlp.sklearn import MLPClassifier, MLPRegressor, TabularClassifier, TabularRegressor

X = np.random.default_rng(0).standard_normal((20, 2))
LABELS, GAP = np.arange(20) % 2, np.arange(20) == 7
WITH_A_GAP = {
    "masked": np.ma.array(LABELS - 999 * GAP, mask=GAP),
    "list of masked": list(np.ma.array(LABELS, mask=GAP)),
    "durations": pd.Series(pd.to_timedelta(np.where(GAP, np.nan, LABELS), "s")),
    "NumPy's durations": np.where(GAP, np.timedelta64("NaT", "s"), LABELS.astype("m8[s]")),
    "NaN among text": [np.nan if gap else "ab"[label] for gap, label in zip(GAP, LABELS, strict=True)],
    "None among numbers": [None if gap else label for gap, label in zip(GAP, LABELS, strict=True)],
    "nullable": pd.Series(LABELS, dtype="Int64").mask(GAP),
    "categorical": pd.Categorical.from_codes(np.where(GAP, -1, LABELS), ["a", "b"]),
    "NaN": np.where(GAP, np.nan, LABELS),
    "infinity": np.where(GAP, np.inf, LABELS),
}


@pytest.mark.parametrize("form", WITH_A_GAP)
@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor, TabularClassifier, TabularRegressor])
def test_a_missing_target_is_named_by_its_row(kind, form):
    with pytest.raises(ValueError, match=r"^y has .* in row 7"):
        kind().fit(X, WITH_A_GAP[form])


@pytest.mark.parametrize("form", WITH_A_GAP)
@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_so_it_is_in_weights_validation_data_and_scores(kind, form):
    model, bad = kind(max_iter=1, engine="array").fit(X, LABELS), WITH_A_GAP[form]
    for name, call in {
        "sample_weight": lambda: model.partial_fit(X, LABELS, bad),
        "y_val": lambda: model.fit(X, LABELS, X_val=X, y_val=bad),
        "y": lambda: model.score(X, bad),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} has .* in row 7"):
            call()


def test_a_late_nan_in_a_list_gives_no_warning():
    with pytest.raises(ValueError, match="NaN in row 99"):  # by then Python has specialised the comparison
        MLPRegressor().fit(np.zeros((100, 2)), [1.0] * 99 + [float("nan")])


def test_durations_and_complex_numbers_get_their_cure():
    for data in ({"y": LABELS.astype("m8[s]")}, {"X": X.astype("m8[s]")}):
        with pytest.raises(TypeError, match="turn it into numbers first"):
            MLPRegressor().fit(**{"X": X, "y": LABELS} | data)
    for data in ({"y": LABELS * 1j}, {"X": X * 1j}):
        with pytest.raises(ValueError, match="the real and the imaginary part"):
            MLPRegressor().fit(**{"X": X, "y": LABELS} | data)


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_swapped_target_columns_are_refused(kind):
    y = pd.DataFrame(X > 0, columns=[*"ab"])
    model = kind(max_iter=1, engine="array").fit(X, y)
    with pytest.raises(ValueError, match="column 0 of y is 'b'"):
        model.partial_fit(X, y[[*"ba"]])
    with pytest.raises(ValueError, match="column 0 of y_val is 'b'"):
        model.fit(X, y, X_val=X, y_val=y[[*"ba"]])
    with pytest.raises(ValueError, match="column 0 of y is 'b'"):
        model.score(X, y[[*"ba"]])
    assert model.fit(X, y[[*"ba"]]).n_iter_ == 1


def test_sparse_labels_give_sparse_predictions():
    options, y = {"max_iter": 2, "random_state": 0, "engine": "array"}, scipy.sparse.csr_matrix(X > 0)
    sparse, dense = (MLPClassifier(**options).fit(X, labels) for labels in (y, y.toarray()))
    assert_array_equal(sparse.predict(X).toarray(), dense.predict(X))
    assert sparse.score(X, y) == dense.score(X, y.toarray())
