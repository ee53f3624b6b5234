"""What the estimators need of a network beyond its public methods."""

from typing import Any

from .. import backends
from ..compiler.graph import NotCompilable
from ..export.graph import prediction_graph
from ..export.onnx import onnx_model
from ..network import MLP
from ..state import Model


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
