"""scikit-learn estimators: replacements for its two MLPs, and the table models of `anymlp.tables`."""

from .. import estimators as _estimators  # noqa: F401 (first, since it explains a missing dependency)
from ..tables.classifier import TabularClassifier
from ..tables.regressor import TabularRegressor
from .classifier import MLPClassifier
from .conversion import register_with_skl2onnx
from .regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]

register_with_skl2onnx()
