"""scikit-learn estimators. They validate, encode and translate, and leave the training to `anymlp.MLP`."""

from .classifier import MLPClassifier
from .regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
