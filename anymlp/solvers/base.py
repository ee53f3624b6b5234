"""What the training loop asks of a solver that follows the gradient."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from .. import arguments
from ..backends import Array, Namespace
from ..formulas.architecture import Group, Parameters
from ..formulas.objective import is_zero
from ..schemas import Saved
from .schedules import Rate, Rates, Steps, check_rate

# For each group and each of its arrays, the solver's state, such as running averages.
Moments = dict[str, tuple[tuple[Array, ...], ...]]


class GradientSolver(Saved, ABC):
    """An elementwise rule. It holds settings only: the network owns the moments."""

    moment_count: ClassVar[int]
    rate: Rate | Sequence[Rate]
    weight_decay: Any = 0.0

    def check(self) -> None:
        """Raise if a setting is out of range. Lists, with an entry for each member, become tuples."""
        self.rate = arguments.each(self.rate, check_rate)
        self.weight_decay = arguments.each(
            self.weight_decay, lambda v: arguments.real("weight_decay", v, at_least=0)
        )

    @abstractmethod
    def numbers(self, rates: Rates | float, counts: Steps) -> dict[str, Any]:
        """The inputs of `change` for the updates that are the solver's `counts`-th, worked out in float64.

        Each is one float for all these updates, or an array with an entry for each.
        """

    @abstractmethod
    def change(
        self, xp: Namespace, gradient: Array, moments: tuple[Array, ...], numbers: dict[str, Any]
    ) -> tuple[Array, tuple[Array, ...]]:
        """What to add to a parameter, and its new moments."""

    def __post_init__(self) -> None:
        self.check()

    def initial_moments(self, xp: Namespace, parameters: Parameters) -> Moments:
        """The state before the first step. It may have any shapes; with members, their axis comes first."""
        return {
            name: tuple(tuple(xp.zeros_like(array) for _ in range(self.moment_count)) for array in arrays)
            for name, arrays in parameters.items()
        }

    def update(
        self,
        xp: Namespace,
        groups: Mapping[str, Group],
        parameters: Parameters,
        gradient: Parameters,
        moments: Moments,
        numbers: dict[str, Any],
        input_rates: Array | None = None,
    ) -> tuple[Parameters, Moments]:
        """`input_rates` is a column of factors on the change of each input's weights."""

        def update_one(group: Group, array: Array, slope: Array, averages: Any) -> tuple[Array, Any]:
            change, averages = self.change(xp, slope, averages, numbers)
            if input_rates is not None and array is parameters["weights"][0]:
                change = change * input_rates
            if group.penalty_factor and not is_zero(numbers["decay"]):
                change = change - numbers["decay"] * group.penalty_factor * array
            return array + (change if group.rate_factor == 1 else group.rate_factor * change), averages

        new_parameters, new_moments = {}, {}
        for name, arrays in parameters.items():
            triples = zip(arrays, gradient[name], moments[name], strict=True)
            new_parameters[name], new_moments[name] = zip(
                *(update_one(groups[name], *triple) for triple in triples), strict=True
            )
        return new_parameters, new_moments
