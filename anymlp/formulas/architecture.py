"""A network's form, and the parameters that fill it."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import arguments
from ..backends import Array, Namespace
from .activations import Activation, find_activation
from .outputs import Output, find_output

# Named groups of arrays. "weights" and "biases" have one array for each layer, input side first. Examples
# are rows, so z = W x + c is computed as x Wᵀ + c, and it is Wᵀ, (inputs, outputs), that is kept. A bias
# is a row, (1, outputs).
Parameters = dict[str, tuple[Array, ...]]


class Group(NamedTuple):
    """How one group of parameters is trained."""

    rate_factor: float = 1.0
    penalty_factor: float = 1.0  # on L2 and on weight decay


GROUPS = {"weights": Group(), "biases": Group(penalty_factor=0.0)}


class Architecture(NamedTuple):
    sizes: tuple[int, ...]
    activations: tuple[Activation, ...]  # of the hidden layers
    output: Output
    dtype: str
    members: int | None = None  # the length of every parameter's leading axis, if there is one
    tf32: bool = False  # whether a GPU may round the factors of float32 products to 10 bits

    @property
    def leading_shape(self) -> tuple[int, ...]:
        return (self.members,) if self.members else ()

    @property
    def layer_functions(self) -> list[tuple[str | Activation, int]]:
        """Each layer's activation, or the name of the output function, with the layer's width."""
        return list(zip((*self.activations, self.output.source), self.sizes[1:], strict=True))

    @property
    def parameter_count(self) -> int:
        return (self.members or 1) * sum(
            (inputs + 1) * outputs for inputs, outputs in itertools.pairwise(self.sizes)
        )

    @property
    def unit_count(self) -> int:
        """The numbers that one row makes on its way through the network."""
        return self.sizes[0] + (self.members or 1) * sum(self.sizes[1:])


# Each member and each layer takes some work in Python, however small it is.
MAX_MEMBERS, MAX_LAYERS = 100_000, 10_000


def member_count(members: Any) -> int:
    """The checked number of members."""
    count = arguments.integer("members", members)
    if count > MAX_MEMBERS:
        raise ValueError(f"members must be at most {MAX_MEMBERS:,}, not {count:,}")
    return count


def describe(
    sizes: Iterable[int],
    activation: str | Activation | Sequence[str | Activation],
    output: Any,
    dtype: str,
    members: int | None,
    is_saved: bool = False,
) -> Architecture:
    """An architecture from a user's arguments. Limits on its size spare one that was saved: it must open."""
    if isinstance(sizes, str | set | dict) or not isinstance(sizes, Iterable):
        raise TypeError(f"sizes must be a list such as [inputs, hidden, outputs], not {sizes!r}")
    first = itertools.islice(sizes, None if is_saved else MAX_LAYERS + 2)
    checked = tuple(arguments.integer(f"sizes[{layer}]", size) for layer, size in enumerate(first))
    if len(checked) - 1 > MAX_LAYERS and not is_saved:
        raise ValueError(f"sizes must give at most {MAX_LAYERS:,} layers after the inputs")
    if len(checked) < 2:
        raise ValueError(f"sizes must give at least the inputs and the outputs, not {list(checked)}")
    hidden = len(checked) - 2
    if isinstance(activation, list | tuple):
        activations = tuple(map(find_activation, activation))
    else:
        activations = (find_activation(activation),) * hidden  # type: ignore[arg-type]
    if len(activations) != hidden:
        raise ValueError(f"activation has {len(activations)} entries for {hidden} hidden layers")
    if output == "softmax" and checked[-1] == 1:
        raise ValueError("a softmax of one output is always 1: use two outputs, or output='sigmoid'")
    return Architecture(
        checked,
        activations,
        find_output(output),
        dtype,
        None
        if members is None
        else arguments.integer("members", members)
        if is_saved
        else member_count(members),
    )


def initial_parameters(
    architecture: Architecture, streams: Callable[[int], np.random.Generator]
) -> Parameters:
    """Uniform values, drawn on the host so that every backend starts alike. Each member has its stream."""
    drawn = [_draw(architecture, streams(member)) for member in range(architecture.members or 1)]
    return stack_members(np, drawn) if architecture.members else drawn[0]


def stack_members(xp: Namespace, members: Sequence[Parameters]) -> Parameters:
    by_group = {name: zip(*(member[name] for member in members), strict=True) for name in members[0]}
    return {name: tuple(xp.stack(arrays) for arrays in layers) for name, layers in by_group.items()}


def _draw(architecture: Architecture, random: np.random.Generator) -> Parameters:
    weights, biases = [], []
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(architecture.sizes)):
        if layer < len(architecture.activations):
            deviation = architecture.activations[layer].gain / math.sqrt(inputs)
            bias_reach = 1 / math.sqrt(inputs)  # so that the units do not all bend at the origin
        else:
            deviation, bias_reach = math.sqrt(2 / (inputs + outputs)), 0.0
        reach = math.sqrt(3) * deviation
        weights.append(random.uniform(-reach, reach, (inputs, outputs)).astype(architecture.dtype))
        biases.append(random.uniform(-bias_reach, bias_reach, (1, outputs)).astype(architecture.dtype))
    return {"weights": tuple(weights), "biases": tuple(biases)}
