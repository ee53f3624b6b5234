"""Frozen parameters: those to which a solver's `factors` give a rate of 0."""

import copy
from collections.abc import Set

from ..formulas.architecture import Architecture
from ..solvers.base import GradientSolver, SearchSolver


def frozen_names(solver: GradientSolver | SearchSolver) -> frozenset[str]:
    if not (isinstance(solver, GradientSolver) and solver.factors):
        return frozenset()
    return frozenset([name for name, factor in solver.factors.items() if not factor])


def with_frozen(architecture: Architecture, frozen: Set[str]) -> Architecture:
    """Return the architecture with these parameters as constants, so that backpropagation stops short."""
    if not frozen:
        return architecture
    view = copy.copy(architecture)
    view.trained = trained = {name: spec for name, spec in architecture.trained.items() if name not in frozen}
    view.constants = [name for name in architecture.specs if name not in trained]
    view.placed = [
        each._replace(is_trained=any(name in trained for name in each.names.values()))
        for each in architecture.placed
    ]
    view.first_trained = next(index for index, each in enumerate(view.placed) if each.is_trained)
    return view
