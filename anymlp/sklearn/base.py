"""The base class of MLPClassifier and MLPRegressor, which turns `fit` into one call of `MLP.fit`."""

import contextlib
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from ..estimators.inputs import Random, check_inputs, check_weights, draw_seed, random_source, take_rows
from ..formulas.activations import Activation
from ..formulas.layers import Activate
from ..formulas.losses import Loss
from ..network import MLP
from ..toolkit import ROWS_TO_FIX_SCALE, Array, backends, column_names, fingerprints, require_same_columns
from ..training.history import DivergenceError, History
from . import settings
from .coefficients import CoefficientsMixin, expire
from .settings import Settings
from .stopping import EpochCallback, reset_stopping_rule, stratified_holdout

_SINGLE_CLASS_LOGIT = 30  # taken off the bias of a one-class classifier, so that its loss starts at 0
_WARM_START_ATTRIBUTES = ("classes_", "t_", "loss_curve_", "validation_loss_curve_", "validation_scores_")
# The saved names of both estimators' attributes, apart from the public fitted ones. See `Schema`.
PICKLED = (
    "solver alpha batch_size learning_rate learning_rate_init power_t max_iter shuffle random_state tol "
    "verbose warm_start momentum nesterovs_momentum early_stopping validation_fraction beta_1 beta_2 epsilon "
    "n_iter_no_change max_fun dropout standardize backend device engine hidden_layer_sizes activation loss "
    "_network _lent=_exposed _rescales=_learns_scaling _best_watched=_best_monitored "
    "_stale_epochs=_plateau_epochs _rate_factor"
)


class CheckedData(NamedTuple):
    """Checked inputs, encoded targets and sample weights."""

    X: Array
    y: NDArray[Any]  # as the network takes it
    weights: NDArray[np.float64] | None

    def at(self, rows: NDArray[np.intp]) -> "CheckedData":
        return CheckedData(
            take_rows(self.X, rows), self.y[rows], None if self.weights is None else self.weights[rows]
        )


def has_partial_fit(estimator: Settings) -> bool:
    """Raise AttributeError for a full-batch solver, so that `available_if` hides `partial_fit`."""
    if estimator.solver in ("lbfgs", "lm"):
        raise AttributeError(f"partial_fit needs the solver 'adam' or 'sgd', not {estimator.solver!r}")
    return True


def _has_activations(network: MLP, activations: list[Activation]) -> bool:
    """Whether the network's hidden layers compute these activations, with the same settings."""
    if (known := [layer.activation for layer in network.layers if type(layer) is Activate]) == activations:
        return True
    place, widths = backends.find_again((network.backend, ""), network.dtype), network.sizes[1:-1]
    ours, theirs = (
        [fingerprints.of_activation(f, width, place) for f, width in zip(each, widths, strict=True)]
        for each in (known, activations)
    )
    return fingerprints.is_alike(ours, theirs)


class BaseMLP(Settings, CoefficientsMixin):
    """Training for both estimators. A subclass says how targets are encoded and scored."""

    hidden_layer_sizes: Any
    activation: Any
    n_outputs_: int
    _learns_scaling = False
    _target_columns: tuple[str, ...] | None = None

    @abstractmethod
    def _encode(self, y: Any, weights: Any, rows: int, is_first: bool, name: str) -> tuple[NDArray[Any], Any]:
        """Return the network's targets and the sample weights. The first call sets `n_outputs_`."""

    @abstractmethod
    def _loss_and_output(self) -> tuple[Loss, str]:
        """The loss, and the name of the output function that goes with it."""

    @abstractmethod
    def _strata(self, y: NDArray[Any]) -> NDArray[Any]:
        """A label for each row, by which the validation split is stratified."""

    @abstractmethod
    def _validation_score(self, data: CheckedData, outputs: NDArray[Any]) -> float:
        """The accuracy or R² of these logits, for `validation_scores_`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train the network, from new weights unless `warm_start` is set.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The inputs. A CuPy, PyTorch or JAX array stays on its device.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets. For a classifier they are labels, or a matrix of 0 and 1 for several labels a row.
        sample_weight : array-like of shape (n_samples,), optional
            How much each row counts in the loss.
        X_val : array-like or sparse matrix of shape (n_validation, n_features), optional
            Validation inputs. They give `validation_loss_curve_`, and replace early stopping's own split.
        y_val : array-like of shape (n_validation,) or (n_validation, n_outputs), optional
            Validation targets, required with `X_val`.
        sample_weight_val : array-like of shape (n_validation,), optional
            The weights of the validation rows.

        Returns
        -------
        Self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a setting is out of range, the data has a missing or infinite value or the wrong shape, or a
            warm start has other layers. The estimator is left as it was.
        TypeError
            If a setting has the wrong type, or X holds dates or durations.
        anymlp.DivergenceError
            If the loss stops being finite. It is a ValueError, and the last finite weights remain.
        KeyboardInterrupt
            On Ctrl-C. The estimator keeps the last step's weights, and is the exception's `result`.
            Before training has begun, it is left as it was, and `result` is None.

        Warns
        -----
        sklearn.exceptions.ConvergenceWarning
            If `max_iter` or `max_fun` is reached, or the solver stalls.
        """
        with self._fitting():
            settings.check(self)
            is_first = not (self.warm_start and self.__sklearn_is_fitted__())
            random = random_source(self.random_state)
            if is_first:
                self._clear_fitted()
            data = self._check_data(X, y, sample_weight, is_first)
            if (X_val is None) != (y_val is None):
                raise ValueError("X_val and y_val must be given together")
            validation = (
                None if X_val is None else self._check_data(X_val, y_val, sample_weight_val, False, "_val")
            )
            self._prepare_network(data.X, is_first, random)
            reset_stopping_rule(self)
            if is_first:  # after a fit on few rows, `partial_fit` goes on learning the scaling
                self._learns_scaling = data.X.shape[0] < ROWS_TO_FIX_SCALE
            history = self._train(data, validation, random, epochs=self.max_iter)
        if (reason := history.stop_reason) == "stalled":
            warnings.warn(f"The solver has stalled: {history.message}.", ConvergenceWarning, stacklevel=2)
        if reason in ("epochs", "max_evaluations"):
            limit = (
                f"Maximum iterations ({self.max_iter})" if reason == "epochs" else f"max_fun ({self.max_fun})"
            )
            warnings.warn(f"{limit} reached before convergence.", ConvergenceWarning, stacklevel=2)
        return self

    @contextlib.contextmanager
    def _fitting(self) -> Iterator[None]:
        """Enclose a fit. An error restores the attributes, but divergence and Ctrl-C keep the training."""
        before, exposed = dict(vars(self)), self._exposed
        try:
            yield
        except BaseException as error:
            has_begun = self._exposed is not exposed  # `_prepare_network` replaces it as its last act
            is_kept = has_begun and isinstance(error, DivergenceError | KeyboardInterrupt)
            if not is_kept:
                self.__dict__ = before
            if isinstance(error, KeyboardInterrupt):
                vars(error)["result"] = self if is_kept else None
            raise
        finally:
            if self._exposed is not exposed:
                expire(exposed)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        settings.check(self)
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        is_first = not self.__sklearn_is_fitted__()
        # Only a first call draws, and seeding a generator takes longer than a small network's step.
        random = random_source(self.random_state if is_first else None)
        data = self._check_data(X, y, sample_weight, is_first)
        self._prepare_network(data.X, is_first, random)
        if not hasattr(self, "_plateau_epochs"):
            reset_stopping_rule(self)
        self._learns_scaling = is_first or self._learns_scaling
        self._train(data, None, random, epochs=1, rescale=self._learns_scaling)
        return self

    def _clear_fitted(self) -> None:
        for name in _WARM_START_ATTRIBUTES:
            self.__dict__.pop(name, None)

    def _check_data(self, X: Any, y: Any, weights: Any, is_first: bool, suffix: str = "") -> CheckedData:
        X = check_inputs(self, X, is_first, f"X{suffix}")
        X = backends.detached(X) if backends.is_foreign(X) else X
        names = found if len(found := column_names(y) or ()) > 1 else None
        self._target_columns = names if is_first else self._target_columns or names
        require_same_columns(f"y{suffix}", names, self._target_columns)
        weights = check_weights(weights, X.shape[0], f"sample_weight{suffix}")
        return CheckedData(X, *self._encode(y, weights, X.shape[0], is_first, f"y{suffix}"))

    def _prepare_network(self, X: Array, is_first: bool, random: Random) -> None:
        """Build a new network, or check that the fitted one suits the settings, and move it to its device."""
        sizes = [X.shape[1], *settings.hidden_sizes(self.hidden_layer_sizes), self.n_outputs_]
        activations = settings.hidden_activations(self.activation, len(sizes) - 2)
        output, origin = self._loss_and_output()[1], backends.of(X)
        if is_first:
            is_float32 = X.dtype == (np.float32 if origin.is_numpy else origin.xp.float32)
            dtype = "float32" if is_float32 else self._training_backend(origin).widest_float
            weights, biases = settings.draw_start(sizes, activations, dtype, random)
            if len(getattr(self, "classes_", ())) == 1:
                biases[-1] -= _SINGLE_CLASS_LOGIT
            network = MLP.from_weights(
                weights,
                biases,
                activation=activations,
                output=output,
                standardize=self.standardize,
                seed=draw_seed(random),
            )
        else:
            network = self.network_
            if (tuple(sizes), output) != (network.sizes, network.output) or not _has_activations(
                network, activations
            ):
                raise ValueError(
                    f"training cannot go on from {network!r} with other hidden_layer_sizes, another "
                    "activation or a loss that needs another output: fit with warm_start=False"
                )
        if self.backend is not None or not origin.is_numpy:
            place = self._training_backend(origin)
            if (place.name, place.device) != (network.backend, network.device):
                network = network.to(place.xp, place.device)
        self.n_layers_, self.out_activation_ = len(sizes), "logistic" if output == "sigmoid" else output
        self._network, self._exposed = network, {}

    def _training_backend(self, origin: backends.Backend) -> backends.Backend:
        """The backend to train on: that of the settings, or else `origin`, which is X's."""
        if self.backend is None:
            return origin
        place = backends.find(self.backend, self.device)
        return origin if self.device is None and place.name == origin.name else place

    def _network_of(self, weights: list[Array], biases: list[Array]) -> MLP:
        self.n_outputs_ = len(biases[-1])
        activations = settings.hidden_activations(self.activation, len(weights) - 1)
        return MLP.from_weights(
            weights, biases, activation=activations, output=self._loss_and_output()[1], seed=0
        )

    def _train(
        self,
        data: CheckedData,
        held_out: CheckedData | None,
        random: Random,
        epochs: int,
        rescale: bool = False,
    ) -> History:
        """Call `MLP.fit`. `held_out` is the user's validation set, if any."""
        network, solver = self._fitted_network(), settings.make_solver(self)
        stops_early = self.early_stopping and self.solver != "lbfgs"
        validation: Any = held_out
        rows, weights = len(data.y), data.weights
        if stops_early and held_out is None:
            validation = stratified_holdout(
                self.validation_fraction, self._strata(data.y), data.weights, random
            )
            held_out = data.at(np.flatnonzero(validation))
            rows, weights = rows - len(held_out.y), None if weights is None else weights[~validation]

        def score() -> float:
            assert held_out is not None
            return self._validation_score(
                held_out, backends.to_host(network.logits(held_out.X, engine=self.engine, check_finite=False))
            )

        batch_size, l2 = settings.batch_and_penalty(
            self, rows, 1.0 if weights is None else weights.sum() / rows
        )
        callback = EpochCallback(self, solver, rows, held_out is not None, score if stops_early else None)
        is_one_epoch = epochs == 1 and not stops_early  # the callback then runs after the fit, for speed
        history = network.fit(
            data.X,
            data.y,
            sample_weight=data.weights,
            loss=self._loss_and_output()[0],
            solver=solver,
            batch_size=batch_size,
            shuffle=self.shuffle,
            l2=l2,
            dropout=self.dropout,
            validation=validation,
            # This patience never runs out: it only keeps the best weights, and the callback stops the fit.
            patience=self.max_iter + 1 if stops_early else None,
            callback=None if is_one_epoch else callback,
            progress=False,
            epochs=epochs,
            rescale=rescale,
            engine=self.engine,
        )
        if is_one_epoch and callback(history):
            history.stop_reason = "callback"
        return history

    def _network_and_inputs(self, X: Any) -> tuple[MLP, Array]:
        return self.network_, check_inputs(self, X, reset=False)
