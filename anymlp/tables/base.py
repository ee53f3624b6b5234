"""What TabularClassifier and TabularRegressor share: the steps of a fit, the fitted attributes, and files."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ..estimators.inputs import Random, check_weights, draw_seed, random_source
from ..network import MLP
from ..toolkit import Budget, Saved, backends, container
from . import saving
from .columns import Table
from .encoding import Features
from .ensemble import NetworkTrainer
from .entities import Ids
from .features import FloatArray
from .folds import TEST, TRAIN, Splits, assign_folds, check_splits
from .model import Classification, Regression
from .privacy import RowIds
from .rows import TableRows, check_groups, deduplicate
from .settings import check_settings, describe_settings, read_settings, without_rows

_MIN_ROWS = 4
_FITTED = (
    "_model",
    "_oof_prediction",
    "networks_",
    "classes_",
    "columns_",
    "n_features_in_",
    "feature_names_in_",
)
_TOO_OLD = "it was fitted by an earlier release"
T = TypeVar("T")
M = TypeVar("M", Classification, Regression)


class FitArguments(NamedTuple):
    """The checked arguments of a fit."""

    rows: TableRows  # those to fit: duplicates are merged, and rows of weight 0 are dropped
    splits: Splits
    given: TableRows  # as the user passed them
    row_indices: Ids  # each given row's index among `rows`, or -1


@dataclass
class SplitModel(Generic[M]):
    """A model fitted to one split's training rows, with the test rows on which it is judged."""

    model: M
    train: TableRows
    test: TableRows

    @property
    def features(self) -> Features:
        return self.model.encoding.features_of(self.test.columns, len(self.test.y))


@dataclass(kw_only=True, eq=False, repr=False)
class BaseTabular(Saved, BaseEstimator, ABC, Generic[M]):  # type: ignore[misc]
    """The base of both table estimators. Pickles and files name the settings by `_schema`."""

    time_limit: float | None = None
    effort: float = 1.0
    members: int | None = None
    cv: Any = None
    backend: str = "numpy"
    random_state: Any = None
    progress: bool | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @abstractmethod
    def _targets(self, y: Any, rows: int, weights: FloatArray | None) -> NDArray[Any]:
        """Check y, and return it as floats or as class indices."""

    @abstractmethod
    def _fit(self, rows: TableRows, folds: Ids, trainer: NetworkTrainer) -> tuple[M, FloatArray]:
        """Fit a model to these rows, with a member for each fold. Also return its out-of-fold predictions."""

    @abstractmethod
    def _score(self, y: NDArray[Any], predictions: FloatArray, weights: FloatArray | None) -> float | None:
        """Score out-of-fold predictions as `score` would. Returns None if the rows are too few."""

    @abstractmethod
    def _calibrated(self, model: M, holdouts: list[SplitModel[M]]) -> M:
        """Recalibrate the model on the splits' test rows. `holdouts` starts with the last split."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the preprocessing, the networks and their calibration.

        Parameters
        ----------
        X : DataFrame, array-like or list of dict, of shape (n_samples, n_features)
            The table, with at least 4 rows. A pandas or polars frame may hold numbers, text, categories,
            dates and missing values.
        y : array-like of shape (n_samples,)
            The targets: numbers for the regressor, labels of up to 1,000 classes for the classifier.
        sample_weight : array-like of shape (n_samples,), optional
            How much each row counts. A weight of 3 is the same as three copies of the row.
        groups : array-like of shape (n_samples,), optional
            A label for each row, such as its customer. A group's rows are held out together, so intervals and
            probabilities hold for new groups.

        Returns
        -------
        Self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a setting is out of range, a target is missing, or a column's text looks like numbers or dates
            but cannot be parsed. The estimator is left as it was.
        TypeError
            If a setting has the wrong type, or a cell holds something other than a number, a text or a time.
        KeyboardInterrupt
            On Ctrl-C. The estimator is left as it was. The exception's `result` is a copy that is fitted with
            the networks that had finished, or None if none had.
        """
        check_settings(self.get_params(deep=False))
        backend, budget = backends.find(self.backend), Budget(self.time_limit, self.progress)
        # A copy is fitted, so that the estimator changes all at once or not at all.
        fitted = self._with_attributes(self._unfitted_attributes())
        with budget.running(lambda: fitted if hasattr(fitted, "_oof_prediction") else None):
            data, random = fitted._read(X, y, sample_weight, groups), random_source(self.random_state)
            trainer = NetworkTrainer(backend, draw_seed(random), self.effort, budget)
            fitted._assess(*fitted._train(data.rows, data.splits, trainer, random), data)
            if trainer.interruption:
                raise trainer.interruption
            budget.show(1, f"done [{budget.elapsed:.0f} s]")
        self.__dict__ = fitted.__dict__
        return self

    def _unfitted_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _FITTED}

    def _with_attributes(self, attributes: dict[str, Any]) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(attributes)
        return twin

    def _read(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> FitArguments:
        """Check the data, merge duplicates, and parse `cv`."""
        table = Table(X)
        if table.rows < _MIN_ROWS:
            raise ValueError(f"X has n_samples={table.rows}, but a fit needs {_MIN_ROWS} rows")
        weights, groups = check_weights(sample_weight, table.rows), check_groups(groups, table.rows)
        y = self._targets(y, table.rows, weights)
        splits = check_splits(self.cv, self.members, X, y, groups)
        columns, separate = [table.column(index) for index in range(table.width)], np.arange(table.rows)
        given = TableRows(table.names, columns, y, weights, RowIds(separate, separate))
        rows, indices, row_indices = deduplicate(given, groups, splits.roles)
        splits = splits.take(indices)
        if not (rows.row_ids.entities if splits.folds is None else splits.folds).any():
            raise ValueError(
                "the rows that have weight are all one row, group or fold, so none can be held out"
            )
        return FitArguments(rows, splits, given, row_indices)

    def _train(
        self, rows: TableRows, splits: Splits, trainer: NetworkTrainer, random: Random
    ) -> tuple[M, FloatArray]:
        """Fit the model to all rows, and return it with their out-of-fold predictions.

        If `cv` is no partition, a model for each split calibrates it, and predicts that split's test rows.
        """

        def fit_to(rows: TableRows, folds: Ids | None = None) -> tuple[M, FloatArray]:
            return self._fit(
                rows, assign_folds(rows, splits.members, random) if folds is None else folds, trainer
            )

        if splits.holdouts is None:
            return fit_to(rows, splits.folds)
        usable = [
            roles
            for roles in splits.holdouts[::-1]
            if len(np.unique(rows.row_ids.entities[roles == TRAIN])) > 1 and TEST in roles
        ]
        if not usable:
            raise ValueError("no split of cv has two rows or groups to train on and a row to test")
        trainer.start_stage(0, len(usable) + 1)
        model, predictions = fit_to(rows)
        predictions[:] = np.nan  # they come from random folds, which would overstate the score
        holdouts: list[SplitModel[M]] = []
        try:
            for stage, roles in enumerate(usable, 1):
                if trainer.interruption or (holdouts and trainer.seconds_left < 0):
                    break
                trainer.start_stage(stage, len(usable) + 1)
                train, test = rows.take(roles == TRAIN), rows.take(roles == TEST)
                holdouts.append(split := SplitModel(fit_to(train)[0], train, test))
                predictions[roles == TEST] = split.model.predict(split.features)
        except KeyboardInterrupt as interruption:
            trainer.interruption = interruption
        return self._calibrated(model, holdouts) if holdouts else model, predictions

    def _assess(self, model: M, predictions: FloatArray, data: FitArguments) -> None:
        """Keep a new model, with the out-of-fold predictions of the given rows and their score."""
        given, predictions, was_fitted = data.given, predictions[data.row_indices], data.row_indices >= 0
        if not was_fitted.all():  # no member has trained on the rows of weight 0
            others = given.take(~was_fitted)
            predictions[~was_fitted] = model.predict(
                model.encoding.features_of(others.columns, len(others.y))
            )
        is_scored = was_fitted & ~np.isnan(predictions.reshape(len(given.y), -1)[:, 0])
        weights = None if given.weights is None else given.weights[is_scored]
        score = self._score(given.y[is_scored], predictions[is_scored], weights) if is_scored.any() else None
        self._set_model(model._replace(assessment=model.assessment._replace(score=score)))
        self._oof_prediction = predictions

    @property
    def oof_prediction_(self) -> FloatArray:
        """The out-of-fold prediction of each row of the fit."""
        check_is_fitted(self)
        reason = "files and pickles hold no data on single rows"
        return _required(vars(self).get("_oof_prediction"), "oof_prediction_", reason)

    @property
    def oof_score_(self) -> float:
        """The score of the out-of-fold predictions."""
        check_is_fitted(self)
        return _required(self._model.assessment.score, "oof_score_", f"{_TOO_OLD}, or cv tested too few rows")

    @property
    def feature_importances_(self) -> FloatArray:
        """Each column's permutation importance on held-out rows."""
        check_is_fitted(self)
        return _required(self._model.assessment.importances, "feature_importances_", _TOO_OLD).copy()

    def _set_model(self, model: Any) -> None:
        """Keep a fitted model, and set the public attributes from it."""
        self._model: M = model
        self.networks_: list[MLP] = model.blend.networks
        if isinstance(model, Classification):
            self.classes_: NDArray[Any] = model.classes
        kinds = [encoder.kind if encoder.width else "unused" for encoder in model.encoding.columns]
        self.n_features_in_: int = len(kinds)
        self.columns_: dict[Any, str] = dict(enumerate(kinds))
        if model.encoding.names not in (None, [*map(str, self.columns_)]):
            self.feature_names_in_ = np.array(model.encoding.names, object)
            self.columns_ = dict(zip(model.encoding.names, kinds, strict=True))

    def _features(self, X: Any) -> Features:
        """Check and encode a table to predict."""
        if "_model" not in vars(self):  # scikit-learn's check takes as long as predicting a row
            check_is_fitted(self)
        table, encoding = Table(X), self._model.encoding
        if table.width != self.n_features_in_ and not (table.names and encoding.names):
            name, expected = type(self).__name__, self.n_features_in_
            raise ValueError(
                f"X has {table.width} features, but {name} is expecting {expected} features as input"
            )
        return encoding.features(table)

    def save(self, path: container.PathLike) -> None:
        """Write the model, with its preprocessing, to one safetensors file.

        The file holds no pickle, and no single row's data.

        Parameters
        ----------
        path : str or PathLike
            The file to write. An existing one is replaced.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        """
        check_is_fitted(self)
        settings = describe_settings(self.get_params(deep=False), self._schema)
        container.write(path, saving.to_contents(self._schema.kind, self._model, settings))

    @classmethod
    def load(cls, path: container.PathLike, backend: str = "numpy") -> Self:
        """Read a model that `save` wrote. `anymlp.load` opens the same files.

        Parameters
        ----------
        path : str or PathLike
            The file to read.
        backend : str, default "numpy"
            The array library that will hold the networks, such as "numpy" or "cupy".

        Returns
        -------
        Self
            The fitted estimator.

        Raises
        ------
        ValueError
            If the file is damaged, is of a newer format, or holds another kind of model.
        """
        contents, place = container.read(path), backends.find(backend)
        with container.wrap_load_errors(path):
            model, settings = saving.from_contents(cls._schema.kind, contents, place)
            estimator = cls(**read_settings(settings, cls._schema), backend=backend)
        estimator._set_model(model)
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fitted model in the file format, so that later releases can open it."""
        state = self._unfitted_attributes()
        if hasattr(self, "_model"):
            state["cv"] = without_rows(self.cv)
            contents = saving.to_contents(self._schema.kind, self._model, {})
            state["_saved"] = container.to_pickle(
                container.Pickled(contents, (self.networks_[0].backend, ""))
            )
        return self._schema.saved(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if saved := self.__dict__.pop("_saved", None):
            contents, address, _, _ = container.from_pickle(saved)
            place = backends.find_again(address, "float32")
            self._set_model(saving.from_contents(self._schema.kind, contents, place)[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy all attributes. The default would go through `__getstate__`, which may drop `cv`."""
        return self._with_attributes(copy.deepcopy(self.__dict__, memo))


def _required(value: T | None, name: str, reason: str) -> T:
    if value is None:
        raise AttributeError(f"this model has no {name}: {reason}")
    return value
