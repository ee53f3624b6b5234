"""`coefs_` and `intercepts_`, which scripts assign and change in place, kept in step with the network."""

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
    """The lists are made when first read. From then on, each use of the network looks for changes in them."""

    _network: MLP | None = None
    _lent: dict[str, tuple[list[Array], list[Array] | None]] = {}  # noqa: RUF012 (replaced, never changed)

    @abstractmethod
    def _network_of(self, weights: list[Array], biases: list[Array]) -> MLP:
        """For coefficients that were assigned before any fit."""

    def __sklearn_is_fitted__(self) -> bool:
        return self._network is not None or len(self._lent) == 2

    def _fitted_network(self) -> MLP:
        if self._network is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return self._network

    def _lend(self, name: str) -> list[Array]:
        if name not in self._lent:
            network = self._fitted_network()
            arrays = [weights.mT for weights in network.weights] if name == "coefs_" else network.biases
            self._lent = self._lent | {name: (arrays, [np.array(backends.to_host(a)) for a in arrays])}
        return self._lent[name][0]

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, (inputs, outputs), in the user's units."""
        return self._lend("coefs_")

    @coefs_.setter
    def coefs_(self, arrays: list[Array]) -> None:
        self._lent = self._lent | {"coefs_": (arrays, None)}

    @property
    def intercepts_(self) -> list[Array]:
        return self._lend("intercepts_")

    @intercepts_.setter
    def intercepts_(self, arrays: list[Array]) -> None:
        self._lent = self._lent | {"intercepts_": (arrays, None)}

    @property
    def network_(self) -> MLP:
        """The fitted `anymlp.MLP`. It takes the user's units, and can be saved and exported."""
        if any(_differ(*pair) for pair in self._lent.values()):
            weights = [w.mT if backends.is_foreign(w) else np.transpose(w) for w in self.coefs_]
            if self._network is None:
                self._network = self._network_of(weights, list(self.intercepts_))
            else:
                self._network.set_weights(weights, list(self.intercepts_))
            self._lent = {
                name: (arrays, [np.array(backends.to_host(a)) for a in arrays])
                for name, (arrays, _) in self._lent.items()
            }
        return self._fitted_network()

    def __getstate__(self) -> Any:
        """The network moves its arrays to the host. Lent ones might be on a device."""
        settled = {} if self._network is None else {"_network": self.network_, "_lent": {}}
        return self._schema.saved(vars(self) | settled)


def _differ(arrays: list[Array], originals: list[Array] | None) -> bool:
    if originals is None or len(arrays) != len(originals):
        return True
    return not all(map(np.array_equal, map(backends.to_host, arrays), originals))
