"""The replacement for scikit-learn's MLPClassifier."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, issparse
from sklearn.utils.metaestimators import available_if

from ..estimators.inputs import check_targets, checked_array
from ..estimators.labels import class_indices, find_classes, labels_at, log_softmax, with_class_weights
from ..estimators.scoring import Classifier
from ..formulas.losses import Loss
from ..toolkit import Array, Schema, backends, find_activation, find_loss, find_output
from .base import PICKLED, BaseMLP, CheckedData, has_partial_fit
from .docstrings import with_shared_text

_LOGISTIC, _SOFTPLUS = find_activation("sigmoid").value, find_activation("softplus").value


@with_shared_text
@dataclass(eq=False, repr=False)
class MLPClassifier(Classifier, BaseMLP):
    """A multi-layer perceptron classifier that replaces scikit-learn's `MLPClassifier`.

    $mlp_summary

    Parameters
    ----------
    $mlp_parameters
    loss : str or Loss, optional
        Any loss that `anymlp.MLP.fit` takes. By default the cross-entropy, or the squared error with "lm".
    class_weight : dict or "balanced", optional
        A weight for each label, or weights that make all classes count the same.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    $mlp_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from anymlp.sklearn import MLPClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> model = MLPClassifier((20,), solver="lbfgs", random_state=0).fit(X, y)
    >>> model.predict(X[[0, 100, 170]]).tolist()
    [0, 1, 2]
    >>> model.predict_proba(X[:5]).shape
    (5, 3)
    >>> model.network_.save("wine.safetensors")
    """

    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"
    _: KW_ONLY
    loss: Any = None
    class_weight: Any = None

    _schema: ClassVar[Schema] = Schema(
        "MLPClassifier", f"{PICKLED} class_weight", _target_columns=None, _has_sparse_labels=False
    )
    _has_sparse_labels = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @available_if(has_partial_fit)  # type: ignore[untyped-decorator]
    @with_shared_text
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows. Only the solvers "adam" and "sgd" have this method.

        Parameters
        ----------
        $mlp_X
        y : array-like of shape (n_samples,) or (n_samples, n_labels)
            The labels, or a matrix of 0 and 1 for several labels a row.
        $sample_weight
        classes : array-like of shape (n_classes,), optional
            All labels that will ever occur. The first call needs them.

        Returns
        -------
        Self
            The estimator.

        Raises
        ------
        ValueError
            If the data is bad, `classes` is absent from the first call or changes later, `early_stopping` is
            set, or `class_weight` is "balanced". The estimator is left as it was.
        """
        with self._fitting():
            if self.class_weight == "balanced":
                raise ValueError("class_weight='balanced' needs all rows at once: give partial_fit a dict")
            if classes is None and not hasattr(self, "classes_"):
                raise ValueError("classes must be passed on the first call to partial_fit.")
            if classes is not None:
                classes = np.unique(checked_array("classes", classes, are_labels=True))
                if not np.array_equal(classes, known := getattr(self, "classes_", classes)):
                    raise ValueError(f"classes={classes} is not the same as the earlier {known}")
                self.classes_ = classes
            return self._partial_fit(X, y, sample_weight)

    def _encode(self, y: Any, weights: Any, rows: int, is_first: bool, name: str) -> tuple[NDArray[Any], Any]:
        self._has_sparse_labels = issparse(y) if is_first else self._has_sparse_labels
        y = check_targets(self, y, rows, None, name)
        # After the first call, a vector of labels may lack classes, and `class_indices` checks it.
        present = find_classes(y) if is_first or y.ndim > 1 else self.classes_
        if is_first:
            self.classes_ = getattr(self, "classes_", present)
            self.n_outputs_ = len(self.classes_) if y.ndim == 2 or len(self.classes_) > 2 else 1
            self.out_activation_ = "softmax" if y.ndim == 1 and self.n_outputs_ > 1 else "logistic"
        if y.shape[1:] != ((self.n_outputs_,) if self._is_multilabel else ()):
            expected = f"{self.n_outputs_} columns of 0 and 1" if self._is_multilabel else "one label a row"
            raise ValueError(f"{name} has the shape {y.shape}, but this classifier takes {expected}")
        targets = y > 0 if self._is_multilabel else class_indices(y, self.classes_, name)
        return targets, with_class_weights(self.class_weight, y, self.classes_, weights)

    @property
    def _is_multilabel(self) -> bool:
        return self.n_outputs_ > 1 and getattr(self, "out_activation_", None) == "logistic"

    def _loss_and_output(self) -> tuple[Loss, str]:
        output = "sigmoid" if self.n_outputs_ == 1 or self._is_multilabel else "softmax"
        loss = "squared_error" if self.loss is None and self.solver == "lm" else self.loss
        if loss in (None, "log_loss", "cross_entropy"):
            loss = "binary_cross_entropy" if output == "sigmoid" else "cross_entropy"
        return find_loss(loss, find_output(output)), output

    def _strata(self, y: NDArray[Any]) -> NDArray[Any]:
        return y if y.ndim == 1 else np.zeros(len(y))

    def _validation_score(self, data: CheckedData, outputs: NDArray[Any]) -> float:
        is_right = (self._predicted_indices(np, outputs) == data.y).reshape(len(outputs), -1).all(axis=1)
        return float(np.average(is_right, weights=data.weights))

    def _from_logits(self, X: Any, formula: Callable[[backends.Namespace, Array], Array]) -> Array:
        """Apply `formula` to the logits of X, on X's backend."""
        network, X = self._network_and_inputs(X)
        z = network.logits(X, engine=self.engine)
        place = backends.of(z)
        with place.active(), np.errstate(all="ignore"):
            return formula(place.xp, z)

    def _predicted_indices(self, xp: backends.Namespace, z: Array) -> Array:
        """Each row's class index or, with several labels, a 0 or 1 for each."""
        if self._is_multilabel:
            return xp.astype(z > 0, xp.argmax(z[:1, :], axis=1).dtype)
        return xp.argmax(self._class_logits(xp, z), axis=1)

    def _class_logits(self, xp: backends.Namespace, z: Array) -> Array:
        """Logits with a column for each class. One logistic unit equals a softmax over (0, z)."""
        return z if self.n_outputs_ > 1 else xp.concat([xp.zeros_like(z), z], axis=1)[:, : len(self.classes_)]

    def _probabilities(self, X: Any) -> Array:
        if self.network_.sizes[-1] == 1:
            return self._from_logits(X, self._binary_probabilities)
        network, X = self._network_and_inputs(X)
        return network.predict(X, engine=self.engine)

    def _binary_probabilities(self, xp: backends.Namespace, z: Array) -> Array:
        """Give each class its own logistic, since 1 - p would lose the digits of a small probability."""
        return _LOGISTIC(xp, xp.concat([-z, z], axis=1)) if len(self.classes_) == 2 else xp.ones_like(z)

    def _log_probabilities(self, xp: backends.Namespace, z: Array, probabilities: Array) -> Array:
        if self._is_multilabel:
            from_logits = -_SOFTPLUS(xp, -z)
        else:
            from_logits = log_softmax(xp, self._class_logits(xp, z))
        # Near 1, take the logarithm of the rounded probability, to agree with `predict_proba` exactly.
        return xp.where(probabilities > 0.5, xp.log(probabilities), from_logits)

    @with_shared_text
    def decision_function(self, X: Any) -> Array:
        """Compute the logits: the output layer's values before the softmax or the sigmoid.

        Parameters
        ----------
        $mlp_X

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_classes)
            For two classes, one value a row, which is positive for `classes_[1]`.

        $mlp_errors
        """
        return self._from_logits(X, lambda xp, z: z[:, 0] if self.n_outputs_ == 1 else z)

    @with_shared_text
    def predict(self, X: Any) -> Array:
        """Predict the most probable class of each row.

        Parameters
        ----------
        $mlp_X

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_labels)
            Labels from `classes_` or, with several labels a row, a matrix of 0 and 1, which is sparse if y
            was. Numbers are on X's device, and text is in a NumPy array.

        $mlp_errors
        """

        def labels(xp: backends.Namespace, z: Array) -> Array:
            choices = self._predicted_indices(xp, z)
            if not self._is_multilabel:
                return labels_at(self.classes_, choices)
            return csr_matrix(backends.to_host(choices)) if self._has_sparse_labels else choices

        return self._from_logits(X, labels)

    @with_shared_text
    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        $mlp_X

        Returns
        -------
        array of shape (n_samples, n_classes)
            In the order of `classes_`. Each row adds up to 1, unless rows have several labels.

        $mlp_errors
        """
        return self._probabilities(X)

    @with_shared_text
    def predict_log_proba(self, X: Any) -> Array:
        """Predict the logarithm of each class's probability.

        Parameters
        ----------
        $mlp_X

        Returns
        -------
        array of shape (n_samples, n_classes)
            In the order of `classes_`. They are finite even where a probability rounds to 0.

        $mlp_errors
        """
        return self._from_logits(X, lambda xp, z: self._log_probabilities(xp, z, self._probabilities(X)))
