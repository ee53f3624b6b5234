"""Muon: momentum that is orthogonalised before each step."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from array_api_compat import device
from numpy.typing import NDArray

from .. import arguments
from ..backends import Array, Namespace
from ..formulas.layers import ParameterSpec
from ..schemas import Schema
from .adam import Adam
from .base import ParameterState, Scalars
from .schedules import Rate

# Each round maps a singular value s to a s + b s³ + c s⁵: the quintic that keeps closest to 1 over the range
# that the rounds before have left, as in Polar Express (Amsel et al., 2025). Together they take any s from
# 0.003 to 1 to between 0.78 and 1.22.
_ROUNDS = [
    (7.5011, -20.9484, 15.0591),
    (4.1209, -3.4734, 0.7536),
    (3.6665, -2.9459, 0.6298),
    (2.5186, -1.8301, 0.4236),
]


@dataclass
class Muon(Adam):
    """The Muon optimizer (Jordan et al., 2024) on the hidden weight matrices, and Adam on all else.

    It replaces each matrix's momentum by a nearby matrix whose singular values are all about 1. That needs
    fewer epochs than Adam, but each step has some matrix products more, so give it large batches.

    Parameters
    ----------
    rate : float, Schedule or callable, default 0.02
        The learning rate, or a function from the number of the step to it. With members, it may be a list
        with an entry for each.
    momentum : float, default 0.9
        The share of the momentum that each step keeps.
    adam_factor : float, default 0.2
        Adam's learning rate, for the biases, the gains and the last layer, as a multiple of `rate`.
    beta1, beta2, epsilon : float
        Adam's, with its defaults.
    weight_decay : float or list of float, default 0
        Each step also takes ``rate * weight_decay * w`` from each weight, but not from the biases.
    average : bool, default False
        Whether the network predicts from a running average of its weights: see `GradientSolver`.
    max_norm : float, optional
        Clips the whole gradient to this length.
    factors : dict of float, optional
        Factors on the rate of named parameters, where 0 freezes one: see `GradientSolver`.

    Examples
    --------
    >>> import anymlp
    >>> solver = anymlp.Muon(0.02, average=True)
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], solver=solver, batch_size=1024, epochs=2)
    """

    rate: Rate | Sequence[Rate] = 0.02
    _: KW_ONLY
    momentum: float = 0.9
    adam_factor: float = 0.2

    _schema: ClassVar[Schema] = Schema(
        "Muon",
        "rate momentum adam_factor beta1 beta2 epsilon weight_decay average",
        max_norm=None,
        factors=None,
    )

    def check(self) -> None:
        super().check()
        arguments.real("momentum", self.momentum, at_least=0, below=1)
        arguments.real("adam_factor", self.adam_factor, at_least=0)

    def init(self, xp: Namespace, spec: ParameterSpec, parameter: Array) -> ParameterState:
        return (xp.zeros_like(parameter),) if spec.role == "weight" else super().init(xp, spec, parameter)

    def scalars(self, rate: Any, step: NDArray[np.int64]) -> Scalars:
        adam, momentum = super().scalars(rate * float(self.adam_factor), step), float(self.momentum)
        return {**adam, "rate": rate, "momentum": momentum, "1 - momentum": 1 - momentum}

    def update(
        self, xp: Namespace, spec: ParameterSpec, gradient: Array, state: ParameterState, scalars: Scalars
    ) -> tuple[Array, ParameterState]:
        if spec.role != "weight":
            return super().update(xp, spec, gradient, state, scalars)
        fresh = scalars["1 - momentum"] * gradient
        momentum = scalars["momentum"] * state[0] + fresh
        direction = orthogonalize(xp, scalars["momentum"] * momentum + fresh)  # Nesterov's form
        inputs, outputs = spec.shape
        return -scalars["rate"] * max(1, outputs / inputs) ** 0.5 * direction, (momentum,)


def orthogonalize(xp: Namespace, x: Array) -> Array:
    """Bring the singular values of each matrix near 1, by Newton-Schulz rounds.

    A round multiplies x by a polynomial in its Gram matrix. So all rounds can work on that square, of the
    shorter side, and x is multiplied only once.
    """
    is_tall = x.shape[-2] > x.shape[-1]
    gram = x.mT @ x if is_tall else x @ x.mT
    indices = xp.arange(gram.shape[-1], dtype=xp.int32, device=device(x))
    identity = xp.astype(indices[:, None] == indices, x.dtype)
    # Its Frobenius norm bounds the largest s². The trace comes first, so that no fourth power underflows.
    # The floor keeps entries that have underflowed from counting: they could make the rounds diverge.
    trace = xp.sum(gram * identity, axis=(-2, -1), keepdims=True) + 1e-20
    gram = gram / trace
    norm = xp.sqrt(xp.sum(gram * gram, axis=(-2, -1), keepdims=True)) + 1e-6
    gram, product = gram / norm, None
    for remaining, (a, b, c) in zip(reversed(range(len(_ROUNDS))), _ROUNDS, strict=True):
        factor = a * identity + b * gram + c * (gram @ gram)
        product = factor / (xp.sqrt(trace) * xp.sqrt(norm)) if product is None else product @ factor
        gram = factor @ (gram @ factor) if remaining else gram
    return x @ product if is_tall else product @ x
