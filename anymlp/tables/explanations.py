"""Shares a prediction out among the columns, by DeepLIFT's rescale rule (Shrikumar et al. 2017).

It is backpropagation with each activation's slope replaced by its secant between the row and the average row.
So it takes one pass, where integrated gradients take many, and the shares add up exactly.
"""

import numpy as np

from ..network import MLP
from ..toolkit import find_activation, to_host
from .blend import Blend
from .encoding import Features, row_blocks
from .features import FloatArray


def contributions(blend: Blend, features: Features) -> tuple[FloatArray, FloatArray]:
    """Return each column's part of the logits, (rows, columns, outputs), and the average row's logits."""
    (rows, inputs), ends = features.shape, np.array(features.layout.ends)
    starts, outputs = np.r_[0, ends[:-1]], blend.networks[0].sizes[-1]
    found, is_used = np.zeros((rows, len(ends), outputs)), ends > starts
    for block in row_blocks(rows, inputs * outputs):
        x = features[block]
        multipliers, baselines = zip(*(_multipliers(network, x) for network in blend.networks), strict=True)
        parts = sum(
            share * each * x[:, None] for share, each in zip(blend.shares.tolist(), multipliers, strict=True)
        )
        found[block, is_used] = np.add.reduceat(parts, starts[is_used], axis=2, dtype=float).mT
    return found, blend.shares @ np.array(baselines)


def secant(rise: FloatArray, run: FloatArray) -> FloatArray:
    """Return rise / run. Where there is no run, there is nothing to share out, so any slope will do."""
    return rise / np.where(run == 0, 1, run)


def _multipliers(network: MLP, x: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return m, (rows, outputs, inputs), and b, such that each row's mean logits are m x + b."""
    (*weights, last), (*biases, bias) = map(to_host, network.weights), map(to_host, network.biases)
    a, slopes = np.r_[np.zeros_like(x[:1]), x], []  # the inputs are centred, so the average row is 0
    for weight, own_bias, activation in zip(weights, biases, network.activations, strict=True):
        z = a @ weight.mT + own_bias[:, None]  # (members, 1 + rows, units)
        a = find_activation(activation).value(np, z)
        slopes.append(secant(a[:, 1:] - a[:, :1], z[:, 1:] - z[:, :1]))
    members, outputs, _ = last.shape
    multipliers = last[:, None] / members  # (members, rows, outputs, units)
    for weight, slope in zip(weights[:0:-1], slopes[:0:-1], strict=True):
        by_z = (multipliers * slope[:, :, None]).reshape(members, len(x) * outputs, -1)
        multipliers = (by_z @ weight).reshape(members, len(x), outputs, -1)
    by_inputs = np.tensordot(multipliers * slopes[0][:, :, None], weights[0], ((0, 3), (0, 1)))
    return by_inputs, np.mean((a[:, :1] @ last.mT)[:, 0] + bias, axis=0, dtype=float)
