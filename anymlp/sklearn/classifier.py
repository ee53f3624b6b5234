"""The replacement for scikit-learn's MLPClassifier."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, issparse
from sklearn.utils.metaestimators import available_if

from .. import backends
from ..backends import Array, Namespace
from ..formulas.activations import find_output, log_one_plus_exp, logistic, softmax, softmax_parts
from ..formulas.losses import Loss, find_loss
from ..schemas import Schema
from .base import PICKLED, BaseMLP, Data, has_partial_fit
from .inputs import check_targets, complete, unchanged_by_errors
from .labels import class_numbers, find_classes, labels_at, with_class_weights
from .scoring import Classifier


@dataclass(eq=False, repr=False)
class MLPClassifier(Classifier, BaseMLP):
    """A multi-layer perceptron for classes, with the arguments of scikit-learn's, and these:

    activation: also any of the core's names, an `anymlp.Activation`, or a list with one for each layer.
    solver: also "lm", Levenberg-Marquardt, with which `alpha` may be "evidence".
    loss: by default the cross-entropy, or the squared error under "lm". Any of the core's losses.
    class_weight: "balanced", or a dict from labels to weights.
    dropout: the share of hidden units to drop, or a list with one for each layer.
    standardize: whether to scale the inputs. False gives scikit-learn's plain arithmetic.
    backend, device: where to train; by default where X is.
    engine: "auto", "compiled" or "array".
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
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One epoch over these rows. The first call needs all `classes`."""
        with unchanged_by_errors(self):
            if self.class_weight == "balanced":
                raise ValueError("class_weight='balanced' needs all rows at once: give partial_fit a dict")
            if classes is None and not hasattr(self, "classes_"):
                raise ValueError("classes must be passed on the first call to partial_fit.")
            if classes is not None:
                classes = np.unique(complete("classes", classes, are_labels=True))
                if not np.array_equal(classes, known := getattr(self, "classes_", classes)):
                    raise ValueError(f"classes={classes} is not the same as the earlier {known}")
                self.classes_ = classes
            return self._partial_fit(X, y, sample_weight)

    def _encode(self, y: Any, weights: Any, rows: int, is_first: bool, name: str) -> tuple[NDArray[Any], Any]:
        self._has_sparse_labels = issparse(y) if is_first else self._has_sparse_labels
        y = check_targets(self, y, rows, None, name)
        present = find_classes(y)
        if is_first:
            self.classes_ = getattr(self, "classes_", present)
            self.n_outputs_ = len(self.classes_) if y.ndim == 2 or len(self.classes_) > 2 else 1
            self.out_activation_ = "softmax" if y.ndim == 1 and self.n_outputs_ > 1 else "logistic"
        if y.shape[1:] != ((self.n_outputs_,) if self._is_multilabel else ()):
            expected = f"{self.n_outputs_} columns of 0 and 1" if self._is_multilabel else "one label a row"
            raise ValueError(f"{name} has the shape {y.shape}, but this classifier takes {expected}")
        targets = y > 0 if self._is_multilabel else class_numbers(y, self.classes_, name)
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

    def _validation_score(self, data: Data, outputs: NDArray[Any]) -> float:
        is_right = (self._choices(np, outputs) == data.y).reshape(len(outputs), -1).all(axis=1)
        return float(np.average(is_right, weights=data.weights))

    def _from_logits(self, X: Any, formula: Callable[[Namespace, Array], Array]) -> Array:
        network, X = self._network_and_inputs(X)
        z = network.logits(X, engine=self.engine)
        place = backends.of(z)
        with place.active(), np.errstate(all="ignore"):
            return formula(place.xp, z)

    def _choices(self, xp: Namespace, z: Array) -> Array:
        """Class numbers, or for several labels, 0 and 1."""
        if self._is_multilabel:
            return xp.astype(z > 0, xp.argmax(z[:1, :], axis=1).dtype)
        return xp.argmax(self._class_logits(xp, z), axis=1)

    def _class_logits(self, xp: Namespace, z: Array) -> Array:
        """A column for each class. One logistic unit is a softmax over 0 and its z."""
        return z if self.n_outputs_ > 1 else xp.concat([xp.zeros_like(z), z], axis=1)[:, : len(self.classes_)]

    def _probabilities(self, xp: Namespace, z: Array) -> Array:
        return logistic(xp, z) if self._is_multilabel else softmax(xp, self._class_logits(xp, z))

    def _log_probabilities(self, xp: Namespace, z: Array) -> Array:
        if self._is_multilabel:
            from_logits = -log_one_plus_exp(xp, -z)
        else:
            shifted, _, total = softmax_parts(xp, self._class_logits(xp, z))
            from_logits = shifted - xp.log(total)
        probabilities = self._probabilities(xp, z)  # near 1, keep to the same rounding as predict_proba
        return xp.where(probabilities > 0.5, xp.log(probabilities), from_logits)

    def decision_function(self, X: Any) -> Array:
        """The output layer's raw z: (rows,) for two classes, else (rows, classes)."""
        return self._from_logits(X, lambda xp, z: z[:, 0] if self.n_outputs_ == 1 else z)

    def predict(self, X: Any) -> Array:
        def labels(xp: Namespace, z: Array) -> Array:
            choices = self._choices(xp, z)
            if not self._is_multilabel:
                return labels_at(self.classes_, choices)
            return csr_matrix(backends.to_host(choices)) if self._has_sparse_labels else choices

        return self._from_logits(X, labels)

    def predict_proba(self, X: Any) -> Array:
        return self._from_logits(X, self._probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """Finite even where a probability rounds to 0."""
        return self._from_logits(X, self._log_probabilities)
