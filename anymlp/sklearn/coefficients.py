"""`coefs_` and `intercepts_`, which users may assign or edit in place, kept in step with the network."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from ..network import MLP
from ..toolkit import Array, Saved, backends, revision


class _ArrayList(list[Array]):
    """A list of copies of the network's arrays. Once they are out of date, an edit raises an error."""

    def __init__(self, arrays: list[Array]) -> None:
        super().__init__(arrays)
        self._own_arrays, self._is_expired = arrays, False  # not those that a user puts in later

    def expire(self) -> None:
        self._is_expired = True
        for array in self._own_arrays:
            if isinstance(array, np.ndarray):  # other libraries have no such flag
                array.flags.writeable = False

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._is_expired:
            raise ValueError("this list is read-only, since the model has changed: read the attribute again")
        super().__setitem__(index, value)

    def __reduce__(self) -> Any:
        return list, (list(self),)


class _Snapshot(NamedTuple):
    """A list's values when it last agreed with the network, and the network's revision then."""

    values: list[Array]
    revision: object


# By attribute: the list that the user holds, and its snapshot, or None if the list was just assigned.
Exposed = dict[str, tuple[list[Array], _Snapshot | None]]


def expire(exposed: Exposed) -> None:
    """Make the lists that were handed out read-only, since an edit would no longer reach the network."""
    for arrays, _ in exposed.values():
        if isinstance(arrays, _ArrayList):
            arrays.expire()


class CoefficientsMixin(Saved, BaseEstimator, ABC):  # type: ignore[misc]
    """Exposes the network's weights as lists, and copies a user's edits back before each use."""

    _network: MLP | None = None
    _exposed: Exposed = {}  # noqa: RUF012 (nothing is added to it in place)

    @abstractmethod
    def _network_of(self, weights: list[Array], biases: list[Array]) -> MLP:
        """Build a network from coefficients that were assigned before any fit."""

    def __sklearn_is_fitted__(self) -> bool:
        return self._network is not None or len(self._exposed) == 2

    def _fitted_network(self) -> MLP:
        if self._network is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return self._network

    def _drop_outdated(self) -> None:
        """Drop the lists that were read before the network last changed, as by `network_.fit`."""
        if self._network is None:
            return
        for name, (arrays, snapshot) in [*self._exposed.items()]:
            if snapshot and snapshot.revision is not revision(self._network):
                expire({name: self._exposed.pop(name)})
                if _is_edited(arrays, snapshot):
                    raise ValueError(f"both {name} and network_ were changed, so that edit is dropped")

    def _expose(self, name: str) -> list[Array]:
        self._drop_outdated()
        if name not in self._exposed:
            arrays = self._read_arrays(name)
            snapshot = _snapshot(arrays, self._fitted_network())
            self._exposed = self._exposed | {name: (_ArrayList(arrays), snapshot)}
        return self._exposed[name][0]

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weight matrix, of shape (inputs, outputs), in the units of the data."""
        return self._expose("coefs_")

    @coefs_.setter
    def coefs_(self, arrays: list[Array]) -> None:
        self._exposed = self._exposed | {"coefs_": (arrays, None)}

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's bias vector, of shape (outputs,), in the units of the data."""
        return self._expose("intercepts_")

    @intercepts_.setter
    def intercepts_(self, arrays: list[Array]) -> None:
        self._exposed = self._exposed | {"intercepts_": (arrays, None)}

    @property
    def network_(self) -> MLP:
        """The fitted `anymlp.MLP`. It takes unscaled data, and can be saved and exported."""
        if self._exposed:
            self._drop_outdated()
            if self._network is None or any(_is_edited(*pair) for pair in self._exposed.values()):
                self._apply_edits()
        return self._fitted_network()

    def _read_arrays(self, name: str) -> list[Array]:
        network = self._fitted_network()
        return [weights.mT for weights in network.weights] if name == "coefs_" else network.biases

    def _apply_edits(self) -> None:
        coefs, biases = (
            list(self._exposed[name][0]) if name in self._exposed else self._read_arrays(name)
            for name in ("coefs_", "intercepts_")
        )
        weights = [w.mT if backends.is_foreign(w) else np.transpose(w) for w in coefs]
        if self._network is None:
            self._network = self._network_of(weights, biases)
        else:
            self._network.set_weights(weights, biases)
        # In place, because the network keeps these edits even if a failed fit restores the attributes.
        for name, (arrays, _) in self._exposed.items():
            self._exposed[name] = arrays, _snapshot(arrays, self._network)

    def __getstate__(self) -> Any:
        """Pickle the network with any edits applied, and not the exposed lists, which may be on a GPU."""
        if self._network is not None:
            return self._schema.saved(vars(self) | {"_network": self.network_, "_exposed": {}})
        assigned = {name: (arrays, None) for name, (arrays, _) in self._exposed.items()}
        return self._schema.saved(vars(self) | ({"_exposed": assigned} if assigned else {}))


def _snapshot(arrays: list[Array], network: MLP) -> _Snapshot:
    return _Snapshot([np.array(backends.to_host(array)) for array in arrays], revision(network))


def _is_edited(arrays: list[Array], snapshot: _Snapshot | None) -> bool:
    if snapshot is None or len(arrays) != len(snapshot.values):
        return True
    return not all(map(np.array_equal, map(backends.to_host, arrays), snapshot.values))
