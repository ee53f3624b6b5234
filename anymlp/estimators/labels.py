"""Class labels: their indices, weights and log-probabilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from ..toolkit import Array, backends, loss_with_output


def find_classes(y: NDArray[Any]) -> NDArray[Any]:
    """The sorted labels of y or, for a multilabel indicator matrix, the indices of its columns."""
    check_classification_targets(y)
    if y.ndim == 1:
        return np.unique(y)
    if type_of_target(y) != "multilabel-indicator":
        raise ValueError(
            "a y of several columns must hold only 0 and 1: multioutput classes are not supported"
        )
    return np.arange(y.shape[1])


def class_indices(y: NDArray[Any], classes: NDArray[Any], name: str = "y") -> NDArray[np.intp]:
    """Each label's index in `classes`. Raises ValueError for a label that is not there."""
    present, indices = np.unique(y, return_inverse=True)
    known = {label: number for number, label in enumerate(classes.tolist())}
    if unknown := [label for label in present.tolist() if label not in known]:
        raise ValueError(f"{name} has the labels {unknown}, which are not among the classes {classes}")
    return np.array([known[label] for label in present.tolist()])[indices]


def with_class_weights(class_weight: Any, y: NDArray[Any], classes: NDArray[Any], weights: Any) -> Any:
    """Multiply the sample weights, which may be None, by the weight of each row's class."""
    if class_weight is None:
        return weights
    if isinstance(class_weight, dict) and y.ndim == 1:
        # A fold may lack a class, but an unknown label beside a class with no weight is likely a typo.
        labels = set(classes.tolist())
        if (unknown := class_weight.keys() - labels) and labels - class_weight.keys():
            raise ValueError(f"class_weight has {unknown}, which is not among the classes {classes}")
        factors = np.array([class_weight.get(label, 1.0) for label in classes.tolist()], float)
        factors = factors[class_indices(y, classes)]
    else:
        factors = compute_sample_weight(class_weight, y)
    return factors if weights is None else factors * weights


def log_softmax(xp: backends.Namespace, z: Array) -> Array:
    """Each class's log-probability, which is minus the cross-entropy if that class is the target."""
    return -loss_with_output("cross_entropy")[0].value(xp, z, 1.0)


def labels_at(classes: NDArray[Any], indices: Array) -> Array:
    """Look up labels by index. Numeric labels stay on the indices' backend, and text goes to the host."""
    place = backends.of(indices)
    if place.is_numpy or classes.dtype.kind not in "biuf":
        return classes[backends.to_host(indices)]
    return place.xp.take(place.put(classes), indices)
