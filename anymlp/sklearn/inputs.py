"""The arguments of an estimator's methods, checked by scikit-learn's conventions."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import validate_data

from .. import backends
from ..backends import Array
from ..data.holders import require_no_times
from ..data.source import open_source
from ..training.history import DivergenceError

Random = np.random.Generator | np.random.RandomState


@contextlib.contextmanager
def unchanged_by_errors(estimator: Any, by_any: bool = False) -> Iterator[None]:
    """Bad input leaves the estimator as it was. So does a divergence or Ctrl-C, if `by_any`."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException as error:
        if by_any or not isinstance(error, DivergenceError | KeyboardInterrupt):
            vars(estimator).clear()
            vars(estimator).update(before)
        raise


def check_inputs(estimator: Any, X: Any, reset: bool) -> Array:
    """Device arrays stay where they are. The network checks the values, and converts a block at a time."""
    if backends.is_foreign(X):
        if X.ndim != 2:
            raise ValueError(f"X must have the shape (rows, features), not {tuple(X.shape)}")
        return validate_data(estimator, X, reset=reset, skip_check_array=True)
    if hasattr(X, "columns"):
        require_no_times("X", X)
    if isinstance(X, np.ma.MaskedArray):
        open_source("X", X, backends.host())  # scikit-learn would drop the mask
    return validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)


def check_targets(estimator: Any, y: Any, rows: int, dtype: str | None, name: str = "y") -> NDArray[Any]:
    """A vector, or a matrix with several columns, on the host."""
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")
    y = y.toarray() if hasattr(y, "toarray") else on_host(y)
    y = _plain_labels(y, name) if dtype is None else y
    y = check_array(y, ensure_2d=False, dtype=dtype, input_name=name, estimator=estimator)
    if len(y) != rows:
        raise ValueError(f"{name} has {len(y)} rows and X has {rows}: inconsistent numbers of samples")
    return column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y


def _plain_labels(y: Any, name: str) -> Any:
    """scikit-learn would turn nullable integers into floats, and refuse booleans that are held as objects."""
    y = y.to_numpy() if hasattr(y, "to_numpy") else np.asarray(y)
    if y.dtype != object:
        return y
    for index, label in enumerate(y.flat):
        if is_missing(label):
            raise ValueError(
                f"{name} has {label!r} in row {index * len(y) // y.size}, and each row needs a label"
            )
    return np.array(y.tolist()) if all(isinstance(label, numbers.Real | np.bool_) for label in y.flat) else y


def is_missing(value: Any) -> bool:
    is_self = value == value  # NaN and NaT are not, and pandas' NA will not say
    return value is None or not isinstance(is_self, bool | np.bool_) or not is_self


def check_weights(weights: Any, rows: int, name: str = "sample_weight") -> NDArray[np.float64] | None:
    if weights is None:
        return None
    weights = np.full(rows, weights) if np.isscalar(weights) else on_host(weights)
    found: NDArray[np.float64] = check_array(weights, ensure_2d=False, dtype=np.float64, input_name=name)
    if found.shape != (rows,):
        raise ValueError(f"{name} must have the shape ({rows},), not {found.shape}")
    for row in np.flatnonzero(found < 0):
        raise ValueError(f"{name} has {found[row]:g} in row {row}: a weight cannot be negative")
    if not found.any():
        raise ValueError(f"{name} is zero for every row")
    return found


def on_host(data: Any) -> Any:
    return backends.to_host(backends.plain(data)) if backends.is_foreign(data) else data


def take_rows(X: Array, rows: NDArray[np.intp]) -> Array:
    if not backends.is_foreign(X):
        return X[rows]
    place = backends.of(X)
    with place.active():
        return place.xp.take(X, place.put(rows), axis=0)


def random_source(random_state: Any) -> Random:
    is_generator = isinstance(random_state, np.random.Generator)
    return random_state if is_generator else check_random_state(random_state)


def draw_seed(random: Random) -> int:
    return int(random.uniform(0, 2**53))
