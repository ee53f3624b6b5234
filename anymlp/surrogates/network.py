"""The record in which a search holds a network, and its conversions to an `MLP`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..formulas.layers import Layer
from ..network import MLP
from ..toolkit import Scale, between
from .box import Floats


def parameter_count(sizes: Sequence[int]) -> int:
    """Count the weights and biases of dense layers with these sizes."""
    return sum((before + 1) * after for before, after in itertools.pairwise(sizes))


class ScaledNetwork(NamedTuple):
    """A dense network from unit coordinates to scaled outputs, as float64 arrays on the host."""

    weights: list[Floats]  # each (outputs, inputs)
    biases: list[Floats]
    activation: str
    targets: Scale  # of the outputs

    @classmethod
    def empty(cls, inputs: int, hidden_layers: int, activation: str, targets: Scale) -> "ScaledNetwork":
        """Make a network whose hidden layers have no units yet."""
        sizes = [inputs, *[0] * hidden_layers, targets.mean.size]
        weights = [np.zeros((after, before)) for before, after in itertools.pairwise(sizes)]
        return cls(weights, [*map(np.zeros, sizes[1:])], activation, targets)

    @property
    def sizes(self) -> list[int]:
        return [self.weights[0].shape[1], *map(len, self.biases)]

    def with_output_layer(self, weights: Floats, biases: Floats) -> "ScaledNetwork":
        return self._replace(weights=[*self.weights[:-1], weights], biases=[*self.biases[:-1], biases])

    def rescaled(self, targets: Scale) -> "ScaledNetwork":
        """Return the same function, with its outputs on another scale."""
        change = between(self.targets, targets)
        assert change
        (shift,), (ratio,) = change
        rescaled = self.with_output_layer(self.weights[-1] * ratio[:, None], self.biases[-1] * ratio + shift)
        return rescaled._replace(targets=targets)

    def to_mlp(self, **options: Any) -> MLP:
        """Make an `MLP` that takes unit coordinates and gives scaled outputs, with `from_weights` options."""
        return MLP.from_weights(self.weights, self.biases, activation=self.activation, seed=0, **options)

    def in_user_units(
        self,
        inputs: Scale,
        encoding: Layer | None = None,
        output: str = "identity",
        constants: Mapping[str, Floats] | None = None,
    ) -> MLP:
        """Make an `MLP` that takes and gives the user's units.

        `inputs` and then `encoding`, with its `constants`, lead to this network's inputs. With the output
        "exp", this network's outputs are the logarithms of the user's.
        """
        parameters, targets = self.to_mlp().parameters, self.targets
        if output == "exp":  # an MLP scales after its exp, and only by a factor
            for kind in ("weights", "biases"):
                parameters[f"{kind}.{len(self.weights) - 1}"] *= targets.deviation
            targets = Scale(np.zeros_like(targets.mean), np.exp(targets.mean))
        # `from_weights` takes neither an encoding nor the scale of an exp output, but the saved form does.
        saved = MLP(
            [inputs.mean.size, *self.sizes[1:]],
            activation=self.activation,
            output=output,
            encoding=encoding,
            standardize=False,
            dtype="float64",
            seed=0,
        ).to_dict()
        saved["tensors"] |= {**parameters, **(constants or {})}
        for side, (mean, deviation) in (("inputs", inputs), ("targets", targets)):
            saved["tensors"] |= {f"scaling.{side}.mean": mean, f"scaling.{side}.deviation": deviation}
        return MLP.from_dict(saved)
