"""`coefs_` and `intercepts_`, which users may assign or edit in place, kept in step with the network."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from .. import backends
from ..backends import Array
from ..network import MLP
from ..schemas import Saved


class Coefficients(Saved, BaseEstimator, ABC):  # type: ignore[misc]
    """Exposes the network's weights as lists, and copies a user's changes back before each use.

    `_exposed` maps "coefs_" and "intercepts_" to the list that the user holds, and to a snapshot by which
    changes are detected. The snapshot is None for a list that was assigned.
    """

    _network: MLP | None = None
    _exposed: dict[str, tuple[list[Array], list[Array] | None]] = {}  # noqa: RUF012 (replaced, never changed)

    @abstractmethod
    def _network_of(self, weights: list[Array], biases: list[Array]) -> MLP:
        """Build a network from coefficients that were assigned before any fit."""

    def __sklearn_is_fitted__(self) -> bool:
        return self._network is not None or len(self._exposed) == 2

    def _fitted_network(self) -> MLP:
        if self._network is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return self._network

    def _expose(self, name: str) -> list[Array]:
        if name not in self._exposed:
            network = self._fitted_network()
            arrays = [weights.mT for weights in network.weights] if name == "coefs_" else network.biases
            self._exposed = self._exposed | {name: (arrays, _snapshot(arrays))}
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
        if any(_differ(*pair) for pair in self._exposed.values()):
            weights = [w.mT if backends.is_foreign(w) else np.transpose(w) for w in self.coefs_]
            if self._network is None:
                self._network = self._network_of(weights, list(self.intercepts_))
            else:
                self._network.set_weights(weights, list(self.intercepts_))
            self._exposed = {name: (arrays, _snapshot(arrays)) for name, (arrays, _) in self._exposed.items()}
        return self._fitted_network()

    def __getstate__(self) -> Any:
        """Pickle the network with any edits applied, and not the exposed lists, which may be on a GPU."""
        synced = {} if self._network is None else {"_network": self.network_, "_exposed": {}}
        return self._schema.saved(vars(self) | synced)


def _snapshot(arrays: list[Array]) -> list[Array]:
    return [np.array(backends.to_host(array)) for array in arrays]


def _differ(arrays: list[Array], originals: list[Array] | None) -> bool:
    if originals is None or len(arrays) != len(originals):
        return True
    return not all(map(np.array_equal, map(backends.to_host, arrays), originals))
