"""What TabularClassifier and TabularRegressor share: the steps of a fit, the fitted attributes, and files."""

import contextlib
import copy
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ..estimators.inputs import check_weights, draw_seed, random_source
from ..network import MLP
from ..toolkit import Budget, Saved, backends, container
from . import advice, saving
from .columns import Table
from .docstrings import with_shared_text
from .encoding import Features, NoUsableColumn
from .ensemble import NetworkTrainer
from .entities import find_entities, logits_if_worse
from .features import FloatArray
from .folds import TEST, TRAIN, Folds, Splits, check_splits, make_folds
from .model import Classification, Regression
from .rows import FREE, Ids, TableRows, check_groups, factorize
from .settings import check_settings, describe_settings, read_settings, without_rows
from .summary import summary
from .task import LearningTask

_MIN_ROWS = 4
_FITTED = {"_model", "_oof_prediction", "networks_", "classes_"}
_FITTED |= {"columns_", "n_features_in_", "feature_names_in_"}
_TOO_OLD = "it was fitted by an earlier release"
T = TypeVar("T")
M = TypeVar("M", Classification, Regression)
Fitted = tuple[M, FloatArray, LearningTask]  # a model, its out-of-fold logits, and the task that it learned


class SplitModel(NamedTuple, Generic[M]):
    """A model fitted to one split's training rows, with the test rows on which it is judged."""

    model: M
    train: TableRows
    test: TableRows
    features: Features  # of the test rows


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
    def _targets(self, y: Any, weights: FloatArray) -> NDArray[Any]:
        """Check y, and return it as floats or as class indices."""

    @abstractmethod
    def _fit(self, rows: TableRows, folds: Ids, trainer: NetworkTrainer) -> Fitted[M]:
        """Fit a model with a member for each fold."""

    @abstractmethod
    def _scores(self, y: NDArray[Any], predictions: FloatArray, weights: FloatArray) -> dict[str, float]:
        """Score out-of-fold predictions, first as `score` would."""

    @abstractmethod
    def _calibrated(self, model: M, holdouts: list[SplitModel[M]]) -> M:
        """Recalibrate the model on the splits' test rows. `holdouts` starts with the last split."""

    def _widened(self, model: M, rows: TableRows, logits: FloatArray) -> M:
        """Widen any intervals to the errors of these logits for new groups."""
        return model

    def _advice(self, given: TableRows) -> list[str]:
        """The warnings that a finished fit to these rows calls for."""
        checks = advice.on_spellings, advice.on_lists_taken_for_copies
        return [message for check in checks for message in check(given, self._model.encoding)]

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
            If a setting is out of range, a target is missing, no column is usable, or a column's text looks
            like numbers or dates but cannot be parsed. The estimator is left as it was.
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
            given, splits = fitted._read(X, y, sample_weight, groups)
            seed = draw_seed(random_source(self.random_state))
            trainer = NetworkTrainer(backend, seed, self.effort, budget)
            folds = make_folds(given, splits, groups is not None, trainer.random)
            model, predictions, messages = fitted._train(folds, trainer, is_grouped=groups is not None)
            fitted._assess(model, predictions, folds, given)
            if trainer.interruption:
                raise trainer.interruption
            budget.show(1, f"done [{budget.elapsed:.0f} s]")
        for message in messages + fitted._advice(given):
            warnings.warn(message, stacklevel=2)
        self.__dict__ = fitted.__dict__
        return self

    def _unfitted_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _FITTED}

    def _with_attributes(self, attributes: dict[str, Any]) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(attributes)
        return twin

    def _read(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> tuple[TableRows, Splits]:
        """Check the data, and parse `cv`."""
        rows = (table := Table(X)).rows
        if rows < _MIN_ROWS:
            raise ValueError(f"X has n_samples={rows}, but a fit needs {_MIN_ROWS} rows")
        weights = check_weights(1.0 if sample_weight is None else sample_weight, rows)
        assert weights is not None
        ids = np.full(rows, FREE) if groups is None else check_groups(groups, rows)
        y, columns = self._targets(y, weights), [table.column(index) for index in range(table.width)]
        splits = check_splits(self.cv, self.members, X, y, None if groups is None else ids)
        return TableRows(table.names, columns, y, weights, ids), splits

    def _train(self, folds: Folds, trainer: NetworkTrainer, is_grouped: bool) -> tuple[M, Any, list[str]]:
        """Fit the model to all rows. Return it with their out-of-fold predictions, and any warning."""
        rows, description, messages = folds.rows, folds.description, []
        entities, columns = (not is_grouped and find_entities(rows)) or (None, [])
        trainer.start_stage(0, len(folds.holdouts) + 1, reserves=entities is not None)
        model, logits, task = self._fit(rows, folds.ids, trainer)
        if entities is not None and (worse := logits_if_worse(entities, task, trainer)) is not None:
            logits, model = worse, self._widened(model, rows._replace(groups=entities), worse)
            names = [rows.names[index] if rows.names else index for index in columns]
            description += f". New values of the columns {names} fare worse, and the scores allow for that"
            messages.append(advice.ENTITIES.format(names, entities.max() + 1))
        model = model._replace(assessment=model.assessment._replace(folds=description))
        predictions = model.outputs(logits)
        model = self._tested(model, predictions, folds, trainer) if folds.holdouts else model
        return model, predictions, messages

    def _tested(self, model: M, predictions: FloatArray, folds: Folds, trainer: NetworkTrainer) -> M:
        """Calibrate on a model for each holdout split, and write its test rows into `predictions`."""
        predictions[:] = np.nan  # they come from random folds, which would overstate the score
        tested: list[SplitModel[M]] = []
        try:
            for stage, roles in enumerate(folds.holdouts, 1):
                if trainer.interruption or (tested and trainer.seconds_left < 0):
                    break
                trainer.start_stage(stage, len(folds.holdouts) + 1)
                train, test = folds.rows.take(roles == TRAIN), folds.rows.take(roles == TEST)
                with contextlib.suppress(NoUsableColumn):
                    own = self._fit(train, factorize(folds.ids[roles == TRAIN]), trainer)[0]
                    tested.append(SplitModel(own, train, test, own.encoding.features_of(test.columns)))
                    predictions[roles == TEST] = own.predict(tested[-1].features)
        except KeyboardInterrupt as interruption:
            trainer.interruption = interruption
        return self._calibrated(model, tested) if tested else model

    def _assess(self, model: M, predictions: FloatArray, folds: Folds, given: TableRows) -> None:
        """Keep a new model, with the out-of-fold predictions of the given rows and their scores."""
        if (is_scored := ~np.isnan(predictions.reshape(len(folds.ids), -1)[:, 0])).sum() > 1:
            rows = folds.rows
            found = self._scores(rows.y[is_scored], predictions[is_scored], rows.weights[is_scored])
            scores = {name: float(score) for name, score in found.items() if np.isfinite(score)}
            model = model._replace(assessment=model.assessment._replace(scores=scores))
        predictions, is_unseen = predictions[folds.indices], folds.indices < 0
        if is_unseen.any():  # no member has trained on the rows of weight 0
            predictions[is_unseen] = model.predict(model.encoding.features_of(given.take(is_unseen).columns))
        self._set_model(model)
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
        score = next(iter(self._model.assessment.scores.values()), None)
        return _required(score, "oof_score_", f"{_TOO_OLD}, or cv tested too few rows")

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
        encoding = self._model.encoding
        table = Table(X, encoding.fitted_names)
        if table.width != self.n_features_in_ and not (table.names and encoding.names):
            expected = f"{type(self).__name__} is expecting {self.n_features_in_} features as input"
            raise ValueError(f"X has {table.width} features, but {expected}")
        return encoding.features(table)

    def summary(self) -> str:
        """Describe the fitted model in words.

        Returns
        -------
        str
            Each column's importance, and how it was read or why it is unused; how the folds were made; and
            the out-of-fold scores.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        """
        check_is_fitted(self)
        return summary(self._model)

    @with_shared_text
    def explain(self, X: Any) -> tuple[FloatArray, Any]:
        """Share each row's prediction out among its columns, by DeepLIFT (Shrikumar et al. 2017).

        A row's contributions add up to its prediction less the baseline. A regressor's are in the units of y.
        A classifier's are logits, whose softmax is `predict_proba`, and have a last axis of classes.

        Parameters
        ----------
        $table_X

        Returns
        -------
        contributions : ndarray of shape (n_samples, n_features_in_) or (n_samples, n_features_in_, n_classes)
            For the columns of the fit, in their order. An unused column has 0.
        baseline : float or ndarray of shape (n_classes,)
            The prediction for the average of the fit's encoded rows.

        $table_errors
        """
        features = self._features(X)
        return self._model.explain(features)

    def save(self, path: container.PathLike) -> None:
        """Write the model, with its preprocessing, to one safetensors file.

        The file holds no pickle, no level as text, and no value that only one row has.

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
            pickled = container.Pickled(contents, (self.networks_[0].backend, ""))
            state["_saved"] = container.to_pickle(pickled)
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
