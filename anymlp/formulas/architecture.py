"""A network's form: its layers in running order, and the names and shapes of their parameters."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import arguments
from ..compiler.graph import Precision
from .activations import Activation, find_activation, find_output, is_rectifier
from .encodings import Embedding, HashGrid
from .layers import (
    Activate,
    Dense,
    Dropout,
    Fourier,
    Layer,
    LayerNorm,
    Logarithm,
    ParameterSpec,
    Residual,
    check_layers,
)

BUILT_IN_LAYERS: dict[str, type[Layer]] = {
    kind.__name__: kind
    for kind in (Dense, Activate, Dropout, LayerNorm, Fourier, Logarithm, Residual, Embedding, HashGrid)
}
Activations = str | Activation | Sequence[str | Activation]
# These limits bound the Python work of making a network, which grows with its members and layers.
MAX_MEMBERS, MAX_LAYERS = 100_000, 10_000
MAX_LISTED_LAYERS = 5 * MAX_LAYERS  # `stack_of_layers` makes up to five for each size
MAX_NESTING = 50  # of `Residual`s: saving, copying and printing them all recurse
Guard = Callable[[Any, int], Any]  # wraps a layer or an activation, given its input's width, if it needs that
_MIN_INPUTS_TO_ROUND = 16  # a narrower layer is no quicker in bf16, and may hold precise coordinates
FLOAT32_INTEGERS = 2**24  # float32 holds every whole number up to it
_FORMULAS = ("output_width", "parameters", "forward", "backward", "gradients")


class PlacedLayer(NamedTuple):
    """A layer at its place in a network."""

    layer: Layer  # in its guard, if it has one
    inputs: int
    outputs: int
    names: dict[str, str]  # from the layer's name for each parameter to the network's
    shortcut: int | None  # for a `Residual`, the index of the layer whose input it adds to its output
    is_trained: bool  # whether it has a parameter that is no constant
    precision: Precision  # to which its matmuls may round their operands


class Affine(NamedTuple):
    """The names of a matrix and a row that a network applies as x @ matrix + row."""

    matrix: str
    row: str


class Architecture:
    """A network's layers, output, dtype and members: all that training leaves alone. Treat it as immutable.

    A parameter's name is the layer's own name for it, numbered through the network: weights.0, weights.1.
    An `Embedding` numbers its own, by their columns.
    """

    def __init__(
        self,
        inputs: int,
        layers: Sequence[Layer],
        output: str | Activation,
        guard: Guard,
        dtype: str,
        members: int | None = None,
        tf32: bool = False,
        bf16: bool = False,
    ) -> None:
        self.inputs, self.layers, self._output, self._guard = inputs, tuple(layers), output, guard
        self.dtype, self.members, self.tf32, self.bf16 = dtype, members, tf32, bf16
        self.precision: Precision = "bf16" if bf16 else "tf32" if tf32 else None
        self.leading_shape = (members,) if members else ()  # of every parameter's array
        # The wrappers of formulas that may read constants which change between calls, in running order.
        self.guards: list[Any] = []
        self._guarded: dict[tuple[int, int], Any] = {}
        self.placed, self.specs = _place(inputs, self.layers, self.precision, self._admit)
        self.trained = {name: spec for name, spec in self.specs.items() if spec.role != "constant"}
        self.constants = [name for name in self.specs if name not in self.trained]
        if not self.trained:
            raise ValueError("a network needs a layer with parameters to train, such as anymlp.Dense")
        self.first_trained = next(index for index, each in enumerate(self.placed) if each.is_trained)
        self.shortcuts: dict[int, list[int]] = {}  # from a layer's index to those that add its input
        for index, each in enumerate(self.placed):
            if each.shortcut is not None:
                self.shortcuts.setdefault(each.shortcut, []).append(index)

        self.outputs = self.placed[-1].outputs
        source = find_output(output).source
        self.output = find_output(source if isinstance(source, str) else self._admit(source, self.outputs))
        self.with_weights = [index for index, each in enumerate(self.placed) if self._has_weights(each)]
        self.sizes = (inputs, *(self.placed[index].outputs for index in self.with_weights[:-1]), self.outputs)
        self.parameter_count = (members or 1) * sum(math.prod(spec.shape) for spec in self.specs.values())
        # The number of values that one row has in all layers together.
        widths = (
            each.outputs for each in self.placed if type(each.layer) not in (Activate, Dropout, Residual)
        )
        self.unit_count = inputs + (members or 1) * sum(widths)

        self.dense = [Affine(*each.names.values()) for each in self.placed if type(each.layer) is Dense]
        self.dropouts = [each for each in self.placed if type(each.layer) is Dropout]
        # Where a network starts or ends with an affine map, a change of units can be folded into that.
        first, last = self.placed[0], self.placed[-1]
        starts_affine = type(first.layer) in (Dense, Fourier) and 0 not in self.shortcuts
        self.input_map = Affine(*first.names.values()) if starts_affine else None
        self.output_map = self.dense[-1] if type(last.layer) is Dense else None
        # For each input, whether its logarithm is taken. It is empty if none is.
        self.log_inputs = [k > 0 for k in first.layer.factors] if type(first.layer) is Logarithm else []
        self.id_counts = dict(first.layer.columns) if isinstance(first.layer, Embedding) else {}  # by column
        self.grid = first.layer if isinstance(first.layer, HashGrid) else None
        self.input_dtype = "float64" if max(self.id_counts.values(), default=0) > FLOAT32_INTEGERS else dtype
        self.tables = [name for name, spec in self.specs.items() if spec.role == "table"]
        # The parameters that each row reads. Of a first layer's tables, it reads next to none.
        looked_up = first.names.values() if self.id_counts or self.grid else ()
        self.dense_count = self.parameter_count - (members or 1) * sum(
            math.prod(self.specs[name].shape) for name in looked_up
        )

        hidden = [
            (each.layer.activation, each.outputs) for each in self.placed if type(each.layer) is Activate
        ]
        self.activations = tuple(activation for activation, _ in hidden)
        # Each activation, and then the output function or its name, with its width.
        self.functions: list[tuple[str | Activation, int]] = [*hidden, (self.output.source, self.outputs)]

    def _admit(self, formula: Any, width: int) -> Any:
        """Return a layer or an activation as the network runs it. Layers of one width share an activation."""
        key = id(formula), width
        if key not in self._guarded or isinstance(formula, Layer):
            self._guarded[key] = found = self._guard(formula, width)
            self.guards += [found] * (found is not formula)
        return self._guarded[key]

    def find_kink(self) -> str | None:
        """Return the name of an activation or a layer whose derivative may jump."""
        rectifiers = (f for f, _ in self.functions if isinstance(f, Activation) and is_rectifier(f))
        kinked = itertools.chain(rectifiers, (each for each in self.guards if each.may_have_kink()))
        return next((each.name for each in kinked), None)

    def _has_weights(self, placed: PlacedLayer) -> bool:
        return any(self.specs[name].is_weight for name in placed.names.values() if name in self.specs)

    def replace(self, **changes: Any) -> "Architecture":
        """Return a copy with other layers, output, dtype, members, tf32 or bf16."""
        settings = {name: getattr(self, name) for name in ("layers", "dtype", "members", "tf32", "bf16")}
        settings["output"] = self._output
        return Architecture(self.inputs, guard=self._guard, **settings | changes)

    @property
    def is_sizes_only(self) -> bool:
        """Whether it has only the dense layers and activations that `MLP(sizes, activation=...)` makes."""
        hidden = len(self.activations)
        return [type(each.layer) for each in self.placed] == [Dense, Activate, Dropout] * hidden + [Dense]


def _place(
    inputs: int, layers: Sequence[Layer], precision: Precision, guard: Guard
) -> tuple[list[PlacedLayer], dict[str, ParameterSpec]]:
    """Flatten the layers, and name their parameters. Those are grouped by the layers' names for them."""
    placed: list[PlacedLayer] = []
    groups: defaultdict[str, list[ParameterSpec]] = defaultdict(list)
    masks = itertools.count()

    def add(layer: Layer, width: int) -> int:
        shortcut = None
        _require_same_formulas(layer)
        if isinstance(layer, Embedding | HashGrid):
            if type(layer) not in (Embedding, HashGrid):
                raise TypeError(f"{type(layer).__name__} cannot subclass this layer: subclass anymlp.Layer")
            if placed or layer is not layers[0]:
                raise ValueError(
                    f"{type(layer).__name__} reads the columns of X, so it must be the first layer"
                )
        elif isinstance(layer, Residual):
            shortcut, inner = len(placed), width
            for each in layer.layers:
                inner = add(each, inner)
            if inner != width:
                raise ValueError(f"a Residual must keep its width, but {layer!r} turns {width} into {inner}")
        elif isinstance(layer, Dropout):
            layer = Dropout()
        elif type(layer) is Activate:
            layer = Activate(guard(layer.activation, width))
        else:
            layer = guard(layer, width)
        specs = layer.parameters(width)
        names = {own: own if "." in own else f"{own}.{len(groups[own])}" for own in specs}
        for own, spec in specs.items():
            groups[own].append(dataclasses.replace(spec, name=names[own]))
        if type(layer) is Dropout:  # a training step puts its masks among the parameters
            names = {"mask": f"dropout mask {next(masks)}"}
        is_trained = any(spec.role != "constant" for spec in specs.values())
        rounds = precision if type(layer) is Dense and width >= _MIN_INPUTS_TO_ROUND else None
        placed.append(
            PlacedLayer(layer, width, layer.output_width(width), names, shortcut, is_trained, rounds)
        )
        return placed[-1].outputs

    for layer in layers:
        inputs = add(layer, inputs)
    specs = {spec.name: spec for group in groups.values() for spec in group}
    for each in reversed(placed):
        if last := [name for name in each.names.values() if name in specs and specs[name].is_weight]:
            return placed, specs | {n: dataclasses.replace(specs[n], role="output_weight") for n in last}
    return placed, specs


def _require_same_formulas(layer: Layer) -> None:
    """Refuse a subclass of Residual or Dropout that overrides a formula: the network would ignore that."""
    for kind in (Residual, Dropout):
        if isinstance(layer, kind) and any(
            getattr(type(layer), f) is not getattr(kind, f) for f in _FORMULAS
        ):
            raise TypeError(
                f"a subclass of {kind.__name__} cannot change its formulas: subclass anymlp.Layer"
            )


def stack_of_layers(
    sizes: Sequence[int],
    activation: Activations,
    layer_norm: bool = False,
    residual: bool = False,
    encoding: Layer | None = None,
) -> list[Layer]:
    """Make the layers that `MLP(sizes, ...)` stands for."""
    hidden = len(sizes) - 2
    if isinstance(activation, list | tuple):
        activations = list(map(find_activation, activation))
    else:
        activations = [find_activation(activation)] * hidden  # type: ignore[arg-type]
    if len(activations) != hidden:
        raise ValueError(f"activation has {len(activations)} entries for {hidden} hidden layers")
    if encoding is not None and not isinstance(encoding, Layer):
        raise TypeError(f"encoding must be a layer, such as anymlp.Fourier(64, scale=3), not {encoding!r}")
    layers = [] if encoding is None else [encoding]
    for index, f in enumerate(activations, 1):
        block = [Dense(sizes[index]), *[LayerNorm()] * layer_norm, Activate(f), Dropout()]
        layers += [Residual(block)] if residual and index > 1 and sizes[index] == sizes[index - 1] else block
    return [*layers, Dense(sizes[-1])]


def check_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    if isinstance(sizes, str | set | dict) or not isinstance(sizes, Iterable):
        raise TypeError(f"sizes must be a list such as [inputs, hidden, outputs], not {sizes!r}")
    first = list(itertools.islice(sizes, MAX_LAYERS + 2))
    if any(isinstance(size, Layer) for size in first):
        raise TypeError("sizes must be numbers: MLP.from_layers(inputs, layers) takes a list of layers")
    checked = tuple(arguments.integer(f"sizes[{layer}]", size) for layer, size in enumerate(first))
    if len(checked) - 1 > MAX_LAYERS:
        raise ValueError(f"sizes must give at most {MAX_LAYERS:,} layers after the inputs")
    if len(checked) < 2:
        raise ValueError(f"sizes must give at least the inputs and the outputs, not {list(checked)}")
    return checked


def check_depth(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Refuse too many layers, counting those inside residual connections, and too deep a nest of those."""

    def flattened(layers: Sequence[Layer], nesting: int) -> Iterator[Layer]:
        if nesting > MAX_NESTING:
            raise ValueError(f"a network has at most {MAX_NESTING} Residual layers inside each other")
        for layer in layers:
            yield layer
            yield from flattened(layer.layers, nesting + 1) if isinstance(layer, Residual) else ()

    checked = check_layers(layers)
    if next(itertools.islice(flattened(checked, 0), MAX_LISTED_LAYERS, None), None):
        raise ValueError(f"a network has at most {MAX_LISTED_LAYERS:,} layers")
    return checked


def member_count(members: Any) -> int:
    count = arguments.integer("members", members)
    if count > MAX_MEMBERS:
        raise ValueError(f"members must be at most {MAX_MEMBERS:,}, not {count:,}")
    return count
