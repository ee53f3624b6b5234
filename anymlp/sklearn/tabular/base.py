"""What TabularClassifier and TabularRegressor share: the steps of a fit, the fitted attributes, and files."""

import copy
import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ... import backends
from ...files import container
from ...files.container import Contents, PathLike
from ...network import MLP
from ..inputs import Random, check_weights, draw_seed, random_source, unchanged_by_errors
from . import saving
from .columns import Table
from .encoding import Encoding, Features
from .entities import Ids
from .features import Floats
from .folds import TEST, TRAIN, Splits, check_splits, deal
from .model import Classification, Regression
from .privacy import Owners
from .rows import Rows, check_groups, gather
from .settings import check_settings, describe_settings, read_settings, without_rows
from .stages import Trainer

_MIN_ROWS = 4
_DENSE_ELEMENTS = 2**23  # of the inputs: no more than these are made once and kept during the fit
_FITTED = ("_model", "networks_", "classes_", "columns_", "n_features_in_", "feature_names_in_")
M = TypeVar("M", Classification, Regression)


@dataclass
class Trial(Generic[M]):
    """A model of one split's training rows, to be judged on its test rows."""

    model: M
    train: Rows
    test: Rows

    @property
    def features(self) -> Features:
        return self.model.encoding.features_of(self.test.columns, len(self.test.y))


@dataclass(kw_only=True, eq=False, repr=False)
class BaseTabular(BaseEstimator, ABC, Generic[M]):  # type: ignore[misc]
    time_limit: float | None = None
    members: int = 8
    cv: Any = None
    backend: str = "numpy"
    random_state: Any = None

    _KIND: ClassVar[str]  # in a saved file

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @abstractmethod
    def _targets(self, y: Any, rows: int, weights: Floats | None) -> NDArray[Any]:
        """The checked targets: floats, or the numbers of classes."""

    @abstractmethod
    def _fit(self, rows: Rows, folds: Ids, trainer: Trainer) -> M: ...

    @abstractmethod
    def _calibrated(self, model: M, trials: list[Trial[M]]) -> M:
        """No more confident than these models should have been. The last split comes first."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on the table X, with a target in y for each row.

        sample_weight: how much each row counts. A weight of 3 is as three copies of the row.
        groups: a label for each row, such as its customer. A group's rows are held out together, so
            intervals and probabilities hold for new groups.

        After Ctrl-C the estimator has the stages that had finished or, if none had, its earlier model.
        """
        with unchanged_by_errors(self, by_any=True):
            started, limit = time.monotonic(), check_settings(self.get_params(deep=False))
            backends.find(self.backend)
            rows, splits = self._read(X, y, sample_weight, groups)
            random = random_source(self.random_state)
            trainer = Trainer(self.backend, draw_seed(random), started + limit)
            self._adopt(self._train(rows, splits, trainer, random))
        if trainer.interruption:
            raise trainer.interruption
        return self

    def _read(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> tuple[Rows, Splits]:
        table = Table(X)
        if table.rows < _MIN_ROWS:
            raise ValueError(f"X has n_samples={table.rows}, but a fit needs {_MIN_ROWS} rows")
        weights, groups = check_weights(sample_weight, table.rows), check_groups(groups, table.rows)
        y = self._targets(y, table.rows, weights)
        splits = check_splits(self.cv, self.members, X, y, groups)
        columns, alone = [table.column(index) for index in range(table.width)], np.arange(table.rows)
        rows, places = gather(
            Rows(table.names, columns, y, weights, Owners(alone, alone)), groups, splits.roles
        )
        splits = splits.take(places)
        if not (rows.owners.entities if splits.folds is None else splits.folds).any():
            raise ValueError(
                "the rows that have weight are all one row, group or fold, so none can be held out"
            )
        return rows, splits

    def _train(self, rows: Rows, splits: Splits, trainer: Trainer, random: Random) -> M:
        if splits.trials is None:
            return self._fit(
                rows, deal(rows, splits.members, random) if splits.folds is None else splits.folds, trainer
            )
        # The model itself learns from all rows. A model for each split shows how far such a one is off.
        pairs = [(rows.take(roles == TRAIN), rows.take(roles == TEST)) for roles in splits.trials[::-1]]
        pairs = [(train, test) for train, test in pairs if train.owners.entities.any() and len(test.y)]
        if not pairs:
            raise ValueError("no split of cv has two rows or groups to train on and a row to test")
        deadline = trainer.deadline
        trainer.deadline = (time.monotonic() + deadline) / 2
        model = self._fit(rows, deal(rows, splits.members, random), trainer)
        trials: list[Trial[M]] = []
        try:
            for done, (train, test) in enumerate(pairs):
                now = time.monotonic()
                if trainer.interruption or (trials and now > deadline):
                    break
                trainer.deadline = now + (deadline - now) / min(2, len(pairs) - done)
                trials.append(
                    Trial(self._fit(train, deal(train, splits.members, random), trainer), train, test)
                )
        except KeyboardInterrupt as interruption:
            trainer.interruption = interruption
        return self._calibrated(model, trials) if trials else model

    def _adopt(self, model: Any) -> None:
        self._model: M = model
        self.networks_: list[MLP] = model.blend.networks
        if isinstance(model, Classification):
            self.classes_: NDArray[Any] = model.classes
        kinds = [known.kind if known.width else "unused" for known in model.encoding.columns]
        self.n_features_in_: int = len(kinds)
        self.columns_: dict[Any, str] = dict(enumerate(kinds))
        self.__dict__.pop("feature_names_in_", None)
        if model.encoding.names not in (None, [*map(str, self.columns_)]):
            self.feature_names_in_ = np.array(model.encoding.names, object)
            self.columns_ = dict(zip(model.encoding.names, kinds, strict=True))

    def _features(self, X: Any) -> Features:
        check_is_fitted(self)
        table, encoding = Table(X), self._model.encoding
        if table.width != self.n_features_in_ and not (table.names and encoding.names):
            name, expected = type(self).__name__, self.n_features_in_
            raise ValueError(
                f"X has {table.width} features, but {name} is expecting {expected} features as input"
            )
        return encoding.features(table)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, preprocessing included. It holds no pickle and no single row's data."""
        check_is_fitted(self)
        container.write(path, saving.to_file(self._model, describe_settings(self.get_params(deep=False))))

    @classmethod
    def load(cls, path: PathLike, backend: str = "numpy") -> Self:
        """The model that `save` wrote, on this backend. A file that is not whole raises ValueError."""
        contents, place = container.read(path), backends.find(backend)
        with container.wrap_load_errors(path):
            model, settings = saving.from_file(cls._KIND, contents, place)
            estimator = cls(**read_settings(settings), backend=backend)
        estimator._adopt(model)
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        """What was fitted goes in as a saved file holds it, so that a pickle too opens in later releases."""
        state = {name: value for name, value in vars(self).items() if name not in _FITTED}
        if hasattr(self, "_model"):
            state["cv"] = without_rows(self.cv)
            contents: Contents = saving.to_file(self._model, {})
            state["_saved"] = (container.VERSION, *contents, self.networks_[0].backend)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A setting that is newer than the pickle keeps its default, which is an attribute of the class.
        self.__dict__.update(state)
        if saved := self.__dict__.pop("_saved", None):
            version, content, tensors, backend = saved
            container.require_known_version(version)
            place = backends.find_again((backend, ""), "float32")
            tensors = {name: np.array(array) for name, array in tensors.items()}  # joblib may map them
            self._adopt(saving.from_file(self._KIND, Contents(content, tensors), place)[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy keeps any `cv`."""
        twin = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin


def encoded(rows: Rows, targets: Floats, folds: Ids) -> tuple[Encoding, Features, Any, NDArray[np.bool_]]:
    """The encoding, its features, and the inputs and the folds as `MLP.fit` takes them."""
    encoding, features = Encoding.fit(rows, targets, folds)
    inputs = features[:] if math.prod(features.shape) <= _DENSE_ELEMENTS else features
    return encoding, features, inputs, folds[:, None] == np.arange(folds.max() + 1)
