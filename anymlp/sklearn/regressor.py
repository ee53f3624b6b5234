"""The replacement for scikit-learn's MLPRegressor."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from ..backends import Array
from ..formulas.activations import find_output
from ..formulas.losses import Loss, loss_with_output
from ..schemas import Schema
from .base import PICKLED, BaseMLP, Data, has_partial_fit
from .inputs import check_targets, unchanged_by_errors
from .scoring import Regressor


@dataclass(eq=False, repr=False)
class MLPRegressor(Regressor, BaseMLP):
    """A multi-layer perceptron for numbers, with the arguments of scikit-learn's, and these:

    loss: also "absolute_error", "huber", "quantile", or an `anymlp.Loss` such as `anymlp.quantile(0.9)`.
    activation: also any of the core's names, an `anymlp.Activation`, or a list with one for each layer.
    solver: also "lm", Levenberg-Marquardt, with which `alpha` may be "evidence".
    dropout: the share of hidden units to drop, or a list with one for each layer.
    standardize: whether to scale the inputs and the targets. False gives scikit-learn's plain arithmetic.
    backend, device: where to train; by default where X is.
    engine: "auto", "compiled" or "array".
    """

    loss: Any = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"

    _schema: ClassVar[Schema] = Schema("MLPRegressor", PICKLED, _target_columns=None)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @available_if(has_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch over these rows."""
        with unchanged_by_errors(self):
            return self._partial_fit(X, y, sample_weight)

    def _encode(self, y: Any, weights: Any, rows: int, is_first: bool, name: str) -> tuple[NDArray[Any], Any]:
        y = check_targets(self, y, rows, "numeric", name)
        if is_first:
            self.n_outputs_ = y.size // rows
        return y, weights

    def _loss_and_output(self) -> tuple[Loss, str]:
        return loss_with_output(self.loss)

    def _strata(self, y: NDArray[Any]) -> NDArray[Any]:
        return np.zeros(len(y))

    def _validation_score(self, data: Data, outputs: NDArray[Any]) -> float:
        predicted = find_output(self._loss_and_output()[1]).value(np, outputs)
        if not np.isfinite(predicted).all():
            return -np.inf
        return float(r2_score(data.y, predicted, sample_weight=data.weights))

    def predict(self, X: Any) -> Array:
        network, X = self._network_and_inputs(X)
        outputs = network.predict(X, engine=self.engine)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs
