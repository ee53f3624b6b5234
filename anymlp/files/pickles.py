"""A network's pickle. It holds what a saved file holds, so that it too opens in later releases."""

from typing import Any

import numpy as np

from .. import backends
from ..backends import Backend
from ..formulas.architecture import Architecture
from ..formulas.fingerprints import own_activations
from ..state import State
from .container import VERSION, Contents, require_known_version
from .networks import network_contents, read_network


def pickled(architecture: Architecture, backend: Backend, state: State) -> dict[str, Any]:
    content, tensors = network_contents(architecture, backend, state)
    own = [activation for activation, _ in own_activations(architecture)]
    return {
        "version": VERSION,
        "content": content,
        "tensors": tensors,
        "activations": own,
        "backend": backend.address(),
    }


def unpickled(saved: dict[str, Any]) -> tuple[Architecture, Backend, State]:
    require_known_version(saved["version"])
    backend = backends.find_again(saved["backend"], saved["content"]["network"]["dtype"])
    tensors = {name: np.array(array) for name, array in saved["tensors"].items()}  # joblib may map them
    architecture, state = read_network(Contents(saved["content"], tensors), saved["activations"], backend)
    return architecture, backend, state.moved(backend.put)
