"""scikit-learn estimators. They check and encode the data, and leave the training to `anymlp.MLP`."""

try:
    import narwhals  # noqa: F401
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "anymlp.sklearn needs scikit-learn and narwhals: install anymlp's 'sklearn' extra"
    ) from error

from .classifier import MLPClassifier
from .conversion import register_with_skl2onnx
from .regressor import MLPRegressor
from .tabular.classifier import TabularClassifier
from .tabular.regressor import TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]

register_with_skl2onnx()
