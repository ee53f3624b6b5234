"""How large a regressor's error will be on each row, learned from its errors on held-out rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ...formulas.losses import Loss
from ...network import MLP
from .features import Floats, Numeric
from .stages import Stage, Task, Trainer, held_out_logits, predicted_logits, with_steps

_MOST_ELEMENTS = 2**23  # of the features that it learns from
_MOST_ERRORS = 2**14  # that it keeps, for their quantiles
_STAGE, _STEPS = Stage((32,), "silu", 1, 0.1), 400
_BINS, _OTHER_RATES, _MEMBERS = 8, 0.1, 4
_ROWS_TO_TRUST, _CHOICES_PER_MEMBER = 50, 3
_WILD = 10  # times the 99th percentile: a larger error counts as this large
_TAIL = 5  # the degrees of freedom of the t distribution that continues the errors past the largest seen
_WIDEST = 7.0  # no row's scale is further than e to this power from the mean one

# The negative log-likelihood of absolute errors y, under a Laplace distribution of the scale a.
_LAPLACE = Loss("Laplace", lambda xp, a, y: y / a + xp.log(a), lambda xp, a, y: (1 - y / a) / a)


class Noise(NamedTuple):
    network: MLP  # from the features and the prediction to the logarithm of a row's scale
    prediction: Numeric
    errors: Floats  # held-out errors over their scales, in order
    deviation: float  # their root mean square
    trust: float  # the factor on the network's logarithms: few rows say little about how the noise varies

    @classmethod
    def fit(cls, task: Task, predicted: Floats, trainer: Trainer, originals: int) -> "Noise":
        """`originals` counts the rows that are no copies."""
        rows, inputs = task.features.shape
        picked = slice(0, rows, math.ceil(rows * inputs / _MOST_ELEMENTS))
        errors, prediction = (task.y - predicted)[picked], Numeric.fit(predicted, _BINS)
        features = np.hstack([task.features[picked], prediction.encode(predicted[picked])])
        reach = _WILD * np.quantile(abs(errors), 0.99, method="lower") or math.inf
        errors = np.clip(errors, -reach, reach)
        sizes = abs(errors) / (abs(errors).mean() or 1.0) + 0.01
        owners = np.unique(task.folds[picked].argmax(axis=1) % _MEMBERS, return_inverse=True)[1]
        owners = owners if owners.any() else np.arange(len(owners)) % _MEMBERS
        folds, members = owners[:, None] == np.unique(owners), task.folds.shape[1]
        task = Task(features, sizes, None, folds, _LAPLACE, "exp", np.zeros(1))
        # The prediction itself says most about the noise. The other inputs must earn their place.
        rates = np.tile(
            np.where(np.arange(features.shape[1]) < inputs, _OTHER_RATES, 1.0), (folds.shape[1], 1)
        )
        network = trainer.train(task, with_steps(_STAGE, _STEPS, len(errors)), rates, math.inf)
        trust = originals / (originals + _ROWS_TO_TRUST)
        # The held-out rows have also chosen each member's epochs, which makes their errors too small.
        optimism = math.sqrt(1 + _CHOICES_PER_MEMBER * members / originals)
        relative = optimism * errors / _scale(trust * held_out_logits(network, task))
        kept = np.sort(relative[:: math.ceil(len(relative) / _MOST_ERRORS)])
        return cls(network, prediction, kept, float(np.sqrt(np.mean(relative**2))), trust)

    def scales(self, features: Any, predicted: Floats) -> Floats:
        step = max(1, _MOST_ELEMENTS // features.shape[1])
        places = (slice(start, start + step) for start in range(0, len(predicted), step))
        blocks = (np.hstack([features[place], self.prediction.encode(predicted[place])]) for place in places)
        return np.concatenate(
            [_scale(self.trust * predicted_logits(self.network, block)) for block in blocks]
        )

    def quantiles(self, coverage: float) -> Floats:
        """The errors between which this share of new ones falls: the kth of n has k / (n + 1) below it."""
        ends = np.quantile(self.errors, [0.5 - coverage / 2, 0.5 + coverage / 2], method="weibull")
        stretch = stdtrit(_TAIL, 0.5 + coverage / 2) / stdtrit(_TAIL, 1 - 1 / (len(self.errors) + 1))
        return ends.mean() + (ends - ends.mean()) * max(1.0, stretch)


def _scale(logits: Floats) -> Floats:
    return np.exp(np.clip(logits[:, 0], -_WIDEST, _WIDEST))
