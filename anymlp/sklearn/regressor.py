"""The replacement for scikit-learn's MLPRegressor."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from ..estimators.inputs import check_targets
from ..estimators.scoring import Regressor
from ..formulas.losses import Loss
from ..toolkit import Array, Schema, find_output, loss_with_output
from .base import PICKLED, BaseMLP, CheckedData, has_partial_fit
from .docstrings import with_shared_text


@with_shared_text
@dataclass(eq=False, repr=False)
class MLPRegressor(Regressor, BaseMLP):
    """A multi-layer perceptron regressor that replaces scikit-learn's `MLPRegressor`.

    $mlp_summary

    Parameters
    ----------
    loss : str or Loss, default "squared_error"
        "squared_error", "poisson", "gamma", "tweedie", "absolute_error", "huber", "quantile", or an
        `anymlp.Loss` such as `anymlp.quantile(0.9)`.
    $mlp_parameters

    Attributes
    ----------
    $mlp_attributes

    Examples
    --------
    >>> import numpy as np
    >>> from anymlp.sklearn import MLPRegressor
    >>> X = np.linspace(0, 3, 50)[:, None]
    >>> y = 1000 + np.sin(X[:, 0])
    >>> model = MLPRegressor(hidden_layer_sizes=(5,), activation="tanh", solver="lm", random_state=0)
    >>> model.fit(X, y).predict([[1.0]]).round(1).tolist()
    [1000.8]
    >>> [weights.shape for weights in model.coefs_]
    [(1, 5), (5, 1)]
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
    @with_shared_text
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows. Only the solvers "adam" and "sgd" have this method.

        Parameters
        ----------
        $mlp_X
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets.
        $sample_weight

        Returns
        -------
        Self
            The estimator.

        Raises
        ------
        ValueError
            If the data is bad, or `early_stopping` is set. The estimator is left as it was.
        """
        with self._fitting():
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

    def _validation_score(self, data: CheckedData, outputs: NDArray[Any]) -> float:
        predicted = find_output(self._loss_and_output()[1]).value(np, outputs)
        if not np.isfinite(predicted).all():
            return -np.inf
        return float(r2_score(data.y, predicted, sample_weight=data.weights))

    @with_shared_text
    def predict(self, X: Any) -> Array:
        """Predict the targets of each row.

        Parameters
        ----------
        $mlp_X

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_outputs)
            In the units of y, on X's device.

        $mlp_errors
        """
        network, X = self._network_and_inputs(X)
        outputs = network.predict(X, engine=self.engine)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs
