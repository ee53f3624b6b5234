"""Prediction, a block of rows at a time, on either engine."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import trees
from ..backends import Array, Backend, Namespace
from ..compiler.graph import Free, Graph, Role
from ..compiler.namespace import make_graph
from ..compiler.record import Recorder
from ..data.preparation import require_scalable, scale_at
from ..data.source import Source
from ..formulas.architecture import Architecture
from ..formulas.propagation import outputs
from ..formulas.scaling import Scale, Scaling, exact_dtype, to_scaled, to_user
from ..state import State
from . import engines
from .pacing import rows_at_once, rows_in_a_pass


def _checked_inputs(xp: Namespace, x: Array, scale: Scale | None, dtype: Any) -> tuple[Array, Array]:
    """The scaled inputs, and a number that is 0 if they are finite before and after scaling, else NaN."""
    scaled = to_scaled(xp, x, scale, dtype)
    probe = scaled * 0 if scale is None else scaled * 0 * xp.astype(x, dtype, copy=False)
    return scaled, xp.sum(probe, axis=(-2, -1))


class Predictor:
    """Predicts with one state. Any number of threads may call it at once."""

    def __init__(self, architecture: Architecture, backend: Backend, state: State) -> None:
        self._architecture, self._backend, self.state = architecture, backend, state
        self._scaling = state.scaling or Scaling()
        self._block_rows = rows_at_once(architecture, backend)
        self._step_rows = rows_in_a_pass(architecture, backend)
        self._result_dtype = exact_dtype(architecture.dtype, self._scaling.targets)
        self._idle_machines: dict[tuple[int, str], list[Any]] = {}

    def __call__(self, x: Source, engine: str) -> Array:
        blocks, _, _ = engines.choose(engine, self._backend, lambda compiled: self._blocks(x, compiled))
        result = x.site.join(blocks, x.rows)
        if x.origin.is_numpy or not x.site.is_numpy:
            return result
        return x.origin.put(result, self._dtype_at(x.origin))

    def _dtype_at(self, site: Backend) -> str:
        return self._result_dtype if site.has_float64 else "float32"

    def _blocks(self, x: Source, compiled: bool) -> Iterator[Array]:
        if not compiled:
            return self._array_blocks(x)
        # A single row has a program of its own, whose products are shaped for it.
        key = (1 if x.rows == 1 else self._step_rows, x.float_dtype)
        idle = self._idle_machines.setdefault(key, [])
        try:
            machine = idle.pop()
        except IndexError:
            machine = self._make_machine(*key)
        return self._compiled_blocks(x, machine, idle)

    def _array_blocks(self, x: Source) -> Iterator[Array]:
        site, backend, dtype = x.site, self._backend, self._architecture.dtype
        inputs, targets = (scale_at(site, scale) for scale in self._scaling)
        for _, block in x.blocks(self._block_rows):
            with np.errstate(all="ignore"):
                scaled, probe = _checked_inputs(site.xp, block, inputs, site.dtype(dtype))
                if float(probe) != 0:
                    require_scalable(x, self._scaling.inputs, dtype)
                result = outputs(backend.xp, self._architecture, self.state.parameters, backend.put(scaled))
                result = to_user(site.xp, site.copy(result), targets, site.dtype(self._dtype_at(site)))
            yield result

    def _compiled_blocks(self, x: Source, machine: Any, idle: list[Any]) -> Iterator[Array]:
        for place, block in x.blocks(self._block_rows):
            (result,) = machine.run([block if self._backend.is_numpy else self._backend.put(block)])
            if float(machine.peek(0)) != 0:
                require_scalable(x, self._scaling.inputs, self._architecture.dtype)
            if place.stop == x.rows:
                idle.append(machine)
            yield result if self._backend.is_numpy else x.site.put(result)

    def _make_machine(self, step_rows: int, input_dtype: str) -> Any:
        architecture, fixed = self._architecture, (self.state.parameters, self._scaling)

        def graph(xp: Namespace, recorder: Recorder) -> Graph:
            parameters, scaling = trees.map_leaves(
                lambda a: recorder.input(Role.FIXED, a.shape, a.dtype), fixed
            )
            x = recorder.input(Role.STREAM, (Free(step_rows), architecture.sizes[0]), input_dtype)
            probes = recorder.input(Role.CARRIED, (), architecture.dtype)
            scaled, probe = _checked_inputs(xp, x, scaling.inputs, architecture.dtype)
            result = outputs(xp, architecture, parameters, scaled)
            return recorder.graph(
                [probes + probe], [to_user(xp, result, scaling.targets, self._result_dtype)]
            )

        machine = engines.make_machine(make_graph(graph), self._backend, architecture.tf32)
        machine.bind([self._backend.put(array) for array in trees.leaves(fixed)])
        return machine
