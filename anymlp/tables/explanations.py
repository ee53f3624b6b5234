"""Shares a prediction out among the columns, by DeepLIFT's rescale rule (Shrikumar et al. 2017).

It is backpropagation with each activation's slope replaced by its secant between the row and the average row.
So it takes one pass, where integrated gradients take many, and the shares add up exactly.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..toolkit import find_activation, to_host
from .blend import Blend
from .encoding import Features
from .features import FloatArray, row_blocks


def contributions(blend: Blend, features: Features) -> tuple[FloatArray, FloatArray]:
    """Return each column's part of the logits, (rows, columns, outputs), and the average row's logits."""
    (rows, inputs), ends, outputs = features.shape, features.layout.ends, blend.networks[0].sizes[-1]
    found, baseline = np.zeros((rows, len(ends), outputs)), np.zeros(outputs)
    for share, network in zip(blend.shares.tolist(), blend.networks, strict=True):
        weights, biases = [*map(to_host, network.weights)], [*map(to_host, network.biases)]
        first = np.ascontiguousarray(weights[0].reshape(-1, inputs).T)  # the members' units side by side
        for block in row_blocks(rows, first.shape[1] * (len(ends) + outputs) // 4):
            multipliers, logits = _multipliers(weights, biases, network.activations, x := features[block])
            # Each column's part of the first layer's z: the inputs, with a row for each row and column.
            bounds = np.r_[0, np.add.outer(np.arange(0, x.size, inputs), ends).ravel()]
            apart = csr_array((x.ravel(), np.arange(x.size) % inputs, bounds), (len(bounds) - 1, inputs))
            found[block] += share * ((apart @ first).reshape(len(x), len(ends), -1) @ multipliers)
        baseline += share * logits
    return found, baseline


def secant(rise: FloatArray, run: FloatArray) -> FloatArray:
    """Return rise / run. Where there is no run, there is nothing to share out, so any slope will do."""
    return rise / np.where(run == 0, 1, run)


def _multipliers(weights: Any, biases: Any, activations: Any, x: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the secant slopes of the members' mean logits by the first z, and the average row's logits.

    The slopes are (rows, members × units, outputs).
    """
    (*weights, last), (*biases, bias) = weights, biases
    a, slopes = np.r_[np.zeros_like(x[:1]), x], []  # the inputs are centred, so the average row is 0
    for weight, own_bias, activation in zip(weights, biases, activations, strict=True):
        z = a @ weight.mT + own_bias[:, None]  # (members, 1 + rows, units)
        a = find_activation(activation).value(np, z)
        slopes.append(secant(a[:, 1:] - a[:, :1], z[:, 1:] - z[:, :1]))
    members, outputs, _ = last.shape
    multipliers = last[:, None] / members  # (members, rows, outputs, units)
    for weight, slope in zip(weights[:0:-1], slopes[:0:-1], strict=True):
        by_z = (multipliers * slope[:, :, None]).reshape(members, len(x) * outputs, -1)
        multipliers = (by_z @ weight).reshape(members, len(x), outputs, -1)
    by_first = (multipliers * slopes[0][:, :, None]).transpose(1, 2, 0, 3).reshape(len(x), outputs, -1).mT
    return by_first, np.mean((a[:, :1] @ last.mT)[:, 0] + bias, axis=0, dtype=float)
