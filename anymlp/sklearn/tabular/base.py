"""What TabularClassifier and TabularRegressor share: folds, the blend of the stages, and files."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ... import arguments, backends
from ...files import container
from ...files.container import PathLike
from ...network import MLP
from ..inputs import Random, draw_seed, random_source, unchanged_by_errors
from . import saving
from .columns import Table
from .encoding import Encoding
from .features import Floats
from .folds import deal
from .stages import Task, Trainer, predicted_logits

_PICKS = 6  # a stage's share of the blend is a multiple of one in so many
_FEWEST_ROWS = 4


@dataclass(kw_only=True, eq=False, repr=False)
class BaseTabular(BaseEstimator, ABC):  # type: ignore[misc]
    time_limit: float | None = None
    members: int = 8
    backend: str = "numpy"
    random_state: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @abstractmethod
    def _fit(self, table: Table, y: Any, trainer: Trainer, random: Random) -> None: ...

    def fit(self, X: Any, y: Any) -> Self:
        with unchanged_by_errors(self, by_any=True):
            limit = (
                math.inf
                if self.time_limit is None
                else arguments.real("time_limit", self.time_limit, above=0)
            )
            deadline, random = time.monotonic() + limit, random_source(self.random_state)
            arguments.whole("members", self.members, at_least=2)
            backends.find(self.backend)
            table = Table(X)
            if table.rows < _FEWEST_ROWS:
                raise ValueError(f"X has n_samples={table.rows}, but a fit needs {_FEWEST_ROWS} rows")
            self._fit(table, y, Trainer(self.backend, draw_seed(random), deadline), random)
        return self

    def _encode(self, table: Table, y: NDArray[Any], targets: Floats, random: Random) -> tuple[Any, Any, int]:
        """The features, the folds as `MLP.fit` takes them, and the number of rows that are no copies."""
        columns = [table.column(index) for index in range(table.width)]
        folds, originals = deal(columns, y, self.members, random)
        self._encoding, features = Encoding.fit(table, columns, targets, folds)
        return features, folds[:, None] == np.arange(folds.max() + 1), originals

    def _blend(self, task: Task, trainer: Trainer, loss_of: Callable[[Floats], float]) -> Floats:
        """Train, and pick the stages whose mean does best on held-out rows. Returns its logits for those."""
        networks, logits = trainer.run(task, loss_of)
        picks = np.zeros(len(networks))
        for count in range(1, _PICKS + 1):
            total = np.tensordot(picks, logits, 1)
            picks[np.argmin([loss_of((total + each) / count) for each in logits])] += 1
        self.networks_: list[MLP] = [networks[stage] for stage in np.flatnonzero(picks)]
        self._shares = picks[picks > 0] / _PICKS
        return np.tensordot(picks / _PICKS, logits, 1)

    @property
    def n_features_in_(self) -> int:
        return len(self._encoding.columns)

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        if self._encoding.names in (None, [*map(str, range(self.n_features_in_))]):
            raise AttributeError("feature_names_in_: the columns had no names")
        return np.array(self._encoding.names, object)

    def _features(self, X: Any) -> Any:
        check_is_fitted(self)
        table = Table(X)
        if table.width != self.n_features_in_ and not (table.names and self._encoding.names):
            name, expected = type(self).__name__, self.n_features_in_
            raise ValueError(
                f"X has {table.width} features, but {name} is expecting {expected} features as input"
            )
        return self._encoding.features(table)

    def _logits(self, features: Any) -> Floats:
        return np.tensordot(
            self._shares, [predicted_logits(network, features) for network in self.networks_], 1
        )

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, preprocessing included. It holds no pickle."""
        check_is_fitted(self)
        container.write(path, saving.contents_of(self))

    @classmethod
    def load(cls, path: PathLike, backend: str = "numpy") -> Self:
        contents, place = container.read(path), backends.find(backend)
        with container.making_sense(path):
            return saving.restored(cls, contents, place).set_params(backend=backend)

    def __getstate__(self) -> dict[str, Any]:
        """What was fitted goes in as a saved file holds it, so that a pickle too opens in later releases."""
        state = {name: value for name, value in vars(self).items() if name not in saving.FITTED}
        if hasattr(self, "networks_"):
            state["_saved"] = (container.VERSION, *saving.contents_of(self), self.networks_[0].backend)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if saved := self.__dict__.pop("_saved", None):
            version, content, tensors, backend = saved
            container.require_known_version(version)
            place = backends.find_again((backend, ""), "float32")
            fitted = vars(saving.restored(type(self), container.Contents(content, tensors), place))
            self.__dict__.update({name: fitted[name] for name in saving.FITTED & fitted.keys()})
