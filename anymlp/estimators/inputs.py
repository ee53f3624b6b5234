"""Checks X, y and sample weights by scikit-learn's conventions."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import validate_data

from ..toolkit import (
    USE_TWO_COLUMNS,
    Array,
    backends,
    is_missing,
    open_array,
    require_no_mask,
    require_no_times,
    require_no_tracer,
    require_weights,
)

Random = np.random.Generator | np.random.RandomState


def check_inputs(estimator: Any, X: Any, reset: bool, name: str = "X") -> Array:
    """Check X's shape and column names. Device arrays stay there, and the network checks the values."""
    is_unnamed = not (reset or hasattr(estimator, "feature_names_in_"))
    is_numeric = _is_numeric_array(X) or (issparse(X) and X.format == "csr" and _is_numeric_array(X.data))
    if is_unnamed and is_numeric and X.shape[1:] == (getattr(estimator, "n_features_in_", None),):
        return X  # scikit-learn's check would accept it too, but takes longer than a small batch
    if backends.is_foreign(X := backends.readable(X)):
        if X.ndim != 2:
            raise ValueError(f"{name} must have the shape (rows, features), not {tuple(X.shape)}")
        require_no_tracer(name, X)
        return validate_data(estimator, X, reset=reset, skip_check_array=True)
    _require_real(name, X)
    return validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)


def _is_numeric_array(data: Any) -> bool:
    return type(data) is np.ndarray and data.dtype.kind in "iuf" and data.size > 0


def _require_real(name: str, data: Any) -> None:
    """Refuse masked, complex and time values, which scikit-learn would convert or refuse without advice."""
    require_no_mask(name, data)
    kinds = require_no_times(name, data) if hasattr(data, "columns") else [str(getattr(data, "dtype", ""))]
    if any(kind.startswith("complex") for kind in kinds):
        raise ValueError(f"{name} must hold real numbers. {USE_TWO_COLUMNS}")
    if any(kind.startswith(("datetime", "timedelta")) for kind in kinds):
        raise TypeError(f"{name} holds {kinds[0]}: turn it into numbers first")


def check_targets(estimator: Any, y: Any, rows: int, dtype: str | None, name: str = "y") -> NDArray[Any]:
    """Check y, and return a vector or a matrix of several columns. `dtype` is None for labels."""
    if _is_numeric_array(y) and y.shape[:1] == (rows,) and (y.ndim == 1 or (y.ndim == 2 and y.shape[1] > 1)):
        if y.dtype.kind == "f" and not math.isfinite(sum(backends.extremes(y))):
            open_array(name, y, backends.host()).require_finite("float64")
        return y
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")
    y = checked_array(name, y.toarray() if hasattr(y, "toarray") else y, are_labels=dtype is None)
    y = check_array(y, ensure_2d=False, dtype=dtype, input_name=name, estimator=estimator)
    if len(y) != rows:
        raise ValueError(f"{name} has {len(y)} rows and X has {rows}: inconsistent numbers of samples")
    return column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y


def checked_array(name: str, data: Any, are_labels: bool = False) -> NDArray[Any]:
    """Convert targets or weights to a NumPy array. A missing or infinite value's error names its row."""
    require_no_mask(name, data := on_host(data))
    # NumPy would turn a NaN among text into "nan", and nullable integers into floats.
    is_list = isinstance(data, list | tuple)
    array = np.array(data, object) if is_list else data.to_numpy() if hasattr(data, "to_numpy") else data
    array = np.asarray(array)
    if array.ndim and array.dtype.kind in "OMm" and not set(map(type, array.flat)) <= {str, int, bool}:
        with np.errstate(invalid="ignore"):  # from Python 3.12 on, comparing a NaN sets that flag
            missing = np.vectorize(is_missing, [bool])(array) if array.dtype == object else np.isnat(array)
        for place in np.argwhere(missing):
            value = array[tuple(place)]
            shown = "NaN" if isinstance(value, float) else value
            raise ValueError(f"{name} has {shown} in row {place[0]}, and each row needs a value")
    if array.dtype == object and (is_list or all(isinstance(v, numbers.Real | np.bool_) for v in array.flat)):
        array = np.array(array.tolist())
    if not are_labels or array.dtype.kind == "c":
        _require_real(name, array)
    if array.ndim in (1, 2) and array.size and (array.dtype.kind == "f" or not are_labels):
        open_array(name, array, backends.host()).require_finite("float64")
    return array


def check_weights(weights: Any, rows: int, name: str = "sample_weight") -> NDArray[np.float64] | None:
    """Check sample weights, and return them in float64 with the shape (rows,), or None."""
    if weights is None:
        return None
    found = checked_array(name, np.full(rows, weights) if np.isscalar(weights) else weights).astype(
        np.float64
    )
    if found.shape != (rows,):
        raise ValueError(f"{name} must have the shape ({rows},), not {found.shape}")
    require_weights(open_array(name, found, backends.host()), "float64")
    return found


def on_host(data: Any) -> Any:
    """Copy a CuPy, PyTorch or JAX array to NumPy, and return anything else as it is."""
    data = backends.readable(data)
    return backends.to_host(backends.detached(data)) if backends.is_foreign(data) else data


def take_rows(X: Array, rows: NDArray[np.intp]) -> Array:
    if not backends.is_foreign(X):
        return X[rows]
    place = backends.of(X)
    with place.active():
        return place.xp.take(X, place.put(rows), axis=0)


def random_source(random_state: Any) -> Random:
    """Like scikit-learn's `check_random_state`, but a NumPy `Generator` is accepted too."""
    is_generator = isinstance(random_state, np.random.Generator)
    return random_state if is_generator else check_random_state(random_state)


def draw_seed(random: Random) -> int:
    return int(random.uniform(0, 2**53))
