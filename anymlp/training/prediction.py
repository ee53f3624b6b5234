"""Functions of each input row, a block of rows at a time, on either engine."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import trees
from ..backends import Array, Backend, Namespace
from ..compiler.executable import Executable
from ..compiler.graph import DynamicDim, Graph, Role
from ..compiler.namespace import make_graph
from ..compiler.record import Recorder
from ..data.checks import elements_in_a_block
from ..data.inputs import InputArray
from ..data.preparation import require_scalable, scale_at
from ..formulas.architecture import Architecture, Parameters
from ..formulas.fingerprints import calls_now, own_activations
from ..formulas.propagation import input_slopes, logits, member_outputs, outputs
from ..formulas.scaling import Scale, Scaling, exact_dtype, on_logits, slopes_to_user, to_scaled, to_user
from ..state import State
from . import engines
from .evaluation import averaged
from .pacing import rows_at_once, rows_in_a_pass, rows_to_compile_for

_SMALL_BLOCK = 2**18  # elements: for fewer, it does not pay to ask a GPU what is free


def _rows_first(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    return xp.permute_dims(member_outputs(xp, architecture, parameters, x), (1, 0, 2))


def _values_to_user(xp: Namespace, values: Array, scaling: Scaling, dtype: Any) -> Array:
    return to_user(xp, values, scaling.targets, dtype)


# For each question, its formula in scaled units and the way back to the user's.
_QUESTIONS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "outputs": (outputs, _values_to_user),
    "logits": (logits, _values_to_user),
    "members": (_rows_first, _values_to_user),
    "jacobian": (input_slopes, slopes_to_user),
}


def _checked_inputs(xp: Namespace, x: Array, scale: Scale | None, dtype: Any) -> tuple[Array, Array]:
    """The scaled inputs, and a number that is 0 if they are finite before and after scaling, else NaN."""
    scaled = to_scaled(xp, x, scale, dtype)
    probe = scaled * 0 if scale is None else scaled * 0 * xp.astype(x, dtype, copy=False)
    return scaled, xp.sum(probe, axis=(-2, -1))


class Predictor:
    """Answers one question about one state. Any number of threads may call it at once."""

    def __init__(self, question: str, architecture: Architecture, backend: Backend, state: State) -> None:
        self._backend, self.state, self._scaling = backend, state, state.scaling or Scaling()
        if question == "logits":
            self._scaling = on_logits(self._scaling, architecture.output.kind)
        self._has_own_formulas, self._calls = bool(own_activations(architecture)), calls_now(architecture)
        self._formula, self._to_user = _QUESTIONS[question]
        self._architecture, self._parameters = architecture, state.parameters
        if question != "members":
            self._architecture, self._parameters = averaged(architecture, backend, state)
        passes = architecture.sizes[-1] if question == "jacobian" else 1
        self._block_rows = max(1, rows_at_once(architecture, backend) // passes)
        self._step_rows = max(1, rows_in_a_pass(architecture, backend) // passes)
        self._row_elements = architecture.unit_count * passes
        self._result_dtype = exact_dtype(
            architecture.dtype, None if question == "jacobian" else self._scaling.targets
        )
        self._idle_machines: dict[tuple[int, str], list[Executable]] = {}

    def __call__(self, x: InputArray, engine: str) -> Array:
        blocks, _, _ = engines.choose(engine, self._backend, lambda compiled: self._blocks(x, compiled))
        result = x.site.join(blocks, x.rows)
        if x.origin.is_numpy or not x.site.is_numpy:
            return result
        return x.origin.put(result, self._dtype_at(x.origin))

    def _dtype_at(self, site: Backend) -> str:
        return self._result_dtype if site.has_float64 else "float32"

    def _blocks(self, x: InputArray, compiled: bool) -> Iterator[Array]:
        rows = min(x.rows, self._block_rows)
        if self._backend.is_cupy and rows * self._row_elements > _SMALL_BLOCK:
            rows = int(np.clip(elements_in_a_block(self._backend) // self._row_elements, 1, rows))
        if not compiled:
            return self._array_blocks(x, rows)
        if self._has_own_formulas and (calls := calls_now(self._architecture)) != self._calls:
            self._calls, self._idle_machines = calls, {}  # they hold constants that have changed since
        key = (rows_to_compile_for(rows, self._backend, self._step_rows), x.float_dtype)
        idle = self._idle_machines.setdefault(key, [])
        try:
            machine = idle.pop()
        except IndexError:
            machine = self._make_executable(*key)
        return self._compiled_blocks(x, rows, machine, idle)

    def _array_blocks(self, x: InputArray, rows: int) -> Iterator[Array]:
        site, backend, dtype = x.site, self._backend, self._architecture.dtype
        scaling = Scaling(*(scale_at(site, scale) for scale in self._scaling))
        for _, block in x.blocks(rows):
            with np.errstate(all="ignore"):
                scaled, probe = _checked_inputs(site.xp, block, scaling.inputs, site.dtype(dtype))
                if float(probe) != 0:
                    require_scalable(x, self._scaling.inputs, dtype)
                result = self._formula(backend.xp, self._architecture, self._parameters, backend.put(scaled))
                result = self._to_user(site.xp, site.copy(result), scaling, site.dtype(self._dtype_at(site)))
            yield result

    def _compiled_blocks(
        self, x: InputArray, rows: int, machine: Executable, idle: list[Executable]
    ) -> Iterator[Array]:
        on_cpu = self._backend.is_numpy
        for place, block in x.blocks(rows):
            (result,) = machine.run([block if on_cpu else self._backend.put(block)])
            if float(machine.peek(0)) != 0:
                require_scalable(x, self._scaling.inputs, self._architecture.dtype)
            if place.stop == x.rows:
                idle.append(machine)
            yield result if on_cpu else x.site.put(result)

    def _make_executable(self, step_rows: int, input_dtype: str) -> Executable:
        architecture, fixed = self._architecture, (self._parameters, self._scaling)

        def graph(xp: Namespace, recorder: Recorder) -> Graph:
            parameters, scaling = trees.map_leaves(
                lambda a: recorder.input(Role.FIXED, a.shape, a.dtype), fixed
            )
            x = recorder.input(Role.STREAM, (DynamicDim(step_rows), architecture.sizes[0]), input_dtype)
            probes = recorder.input(Role.CARRIED, (), architecture.dtype)
            scaled, probe = _checked_inputs(xp, x, scaling.inputs, architecture.dtype)
            result = self._formula(xp, architecture, parameters, scaled)
            return recorder.graph([probes + probe], [self._to_user(xp, result, scaling, self._result_dtype)])

        machine = engines.make_executable(make_graph(graph), self._backend, architecture.tf32)
        machine.bind([self._backend.put(array) for array in trees.leaves(fixed)])
        return machine
