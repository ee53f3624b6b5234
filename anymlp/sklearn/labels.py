"""Class labels: their numbers, their weights, and the way back from a network's logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from .. import backends
from ..backends import Array


def find_classes(y: NDArray[Any]) -> NDArray[Any]:
    check_classification_targets(y)
    if y.ndim == 1:
        return np.unique(y)
    if type_of_target(y) != "multilabel-indicator":
        raise ValueError(
            "a y of several columns must hold only 0 and 1: multioutput classes are not supported"
        )
    return np.arange(y.shape[1])


def class_numbers(y: NDArray[Any], classes: NDArray[Any], name: str = "y") -> NDArray[np.intp]:
    present, numbers = np.unique(y, return_inverse=True)
    known = {label: number for number, label in enumerate(classes.tolist())}
    if unknown := [label for label in present.tolist() if label not in known]:
        raise ValueError(f"{name} has the labels {unknown}, which are not among the classes {classes}")
    return np.array([known[label] for label in present.tolist()])[numbers]


def with_class_weights(class_weight: Any, y: NDArray[Any], classes: NDArray[Any], weights: Any) -> Any:
    if class_weight is None:
        return weights
    if isinstance(class_weight, dict) and y.ndim == 1:
        # A fold may lack a class, but weights for strange labels beside classes without one are a slip.
        labels = set(classes.tolist())
        if (unknown := class_weight.keys() - labels) and labels - class_weight.keys():
            raise ValueError(f"class_weight has {unknown}, which is not among the classes {classes}")
        factors = np.array([class_weight.get(label, 1.0) for label in classes.tolist()], float)
        factors = factors[class_numbers(y, classes)]
    else:
        factors = compute_sample_weight(class_weight, y)
    return factors if weights is None else factors * weights


def labels_at(classes: NDArray[Any], numbers: Array) -> Array:
    """Numeric labels come in the kind of array that the numbers are in. Text can only be on the host."""
    place = backends.of(numbers)
    if place.is_numpy or classes.dtype.kind not in "biuf":
        return classes[backends.to_host(numbers)]
    return place.xp.take(place.put(classes), numbers)
