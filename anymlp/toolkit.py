"""All that the applications may use of the core, besides its public names. It is not public itself.

The applications are the estimators, the table models, `approximate` and `solve`. Whatever is not listed here
can change without a look at them.
"""

from typing import Any

from . import arguments, backends, trees
from .backends import Array, Backend, Namespace, to_host, triangular_factor
from .budget import Budget, has_levelled_off
from .compiler.graph import NotCompilable
from .custom import fingerprints
from .custom.guards import make_architecture
from .data.checks import fits_in_memory, require_same_columns, require_weights
from .data.inputs import (
    USE_TWO_COLUMNS,
    LazyMatrix,
    column_names,
    is_missing,
    open_array,
    require_no_mask,
    require_no_times,
    require_no_tracer,
)
from .data.randomness import sample_rows
from .distributed import ALONE
from .engines import Engine, Operands, StepKey, make_engines
from .export.graph import prediction_graph
from .export.onnx import onnx_model
from .files import container, hashing
from .formulas.activations import find_activation, find_output
from .formulas.architecture import Architecture
from .formulas.duals import jvp
from .formulas.initialization import first_layer_factor
from .formulas.layers import Logarithm, Parameters
from .formulas.losses import LOSSES, BuiltInLoss, Likelihood, find_loss, loss_with_output, row_losses
from .formulas.propagation import backward, forward
from .formulas.scaling import Scale, between, to_scaled, to_user
from .network import MLP
from .schemas import Saved, Schema
from .solvers.levenberg_marquardt import evidence_rule
from .state import Model
from .threads import one_blas_thread
from .training.scaling import ROWS_TO_FIX_SCALE

__all__ = [
    "ALONE",
    "LOSSES",
    "ROWS_TO_FIX_SCALE",
    "USE_TWO_COLUMNS",
    "Architecture",
    "Array",
    "Backend",
    "Budget",
    "BuiltInLoss",
    "Engine",
    "LazyMatrix",
    "Likelihood",
    "Logarithm",
    "Namespace",
    "Operands",
    "Parameters",
    "Saved",
    "Scale",
    "Schema",
    "StepKey",
    "arguments",
    "as_onnx",
    "backends",
    "backward",
    "between",
    "column_names",
    "container",
    "evidence_rule",
    "find_activation",
    "find_loss",
    "find_output",
    "fingerprints",
    "first_layer_factor",
    "fits_in_memory",
    "forward",
    "has_levelled_off",
    "hashing",
    "is_missing",
    "jvp",
    "loss_with_output",
    "make_architecture",
    "make_engines",
    "one_blas_thread",
    "open_array",
    "require_no_mask",
    "require_no_times",
    "require_no_tracer",
    "require_same_columns",
    "require_weights",
    "revision",
    "row_losses",
    "sample_rows",
    "to_host",
    "to_scaled",
    "to_user",
    "trees",
    "triangular_factor",
]


def revision(network: MLP) -> object:
    """Return an object that stays the same one until the network's parameters or scaling change."""
    return network._model.state


def as_onnx(network: MLP, dtype: str, input_dtype: str | None, opset: int, *, logits: bool = False) -> Any:
    """Return `predict`, or `logits`, as an ONNX model from "X" to "y" that computes in this dtype.

    Raises ValueError, with the reason, if a user's formula cannot be exported.
    """
    host, old = backends.host(), network._model.architecture
    state = network._model.state._replace(solver=None).moved(lambda array: host.put(array, dtype))
    architecture = old.replace(
        dtype=dtype, tf32=False, bf16=False, **{"output": "identity"} if logits else {}
    )
    try:
        return onnx_model(*prediction_graph(Model(architecture, host, state), input_dtype), opset)
    except NotCompilable as error:
        raise ValueError(str(error)) from error
