"""Puts shared text into docstrings, and holds the text that all four estimators share."""

import inspect
import string
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

SAMPLE_WEIGHT = """\
sample_weight : array-like of shape (n_samples,), optional
    How much each row counts."""

INPUT_ATTRIBUTES = """\
n_features_in_ : int
    The number of columns of X in the fit.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The names of those columns. It exists only if X had names."""

PREDICTION_ERRORS = """\
Raises
------
sklearn.exceptions.NotFittedError
    If the estimator has not been fitted.
ValueError"""


def shared_text(**texts: str) -> Callable[[T], T]:
    """Make a decorator that replaces each `$name` in a docstring by the text of that name."""

    def decorate(documented: T) -> T:
        if documented.__doc__:  # `python -OO` drops docstrings
            documented.__doc__ = string.Template(inspect.cleandoc(documented.__doc__)).substitute(texts)
        return documented

    return decorate
