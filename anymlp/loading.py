"""Opens any file that anymlp has saved."""

import importlib
import os
from collections.abc import Iterable
from typing import Any

from . import arguments, backends
from .backends import Namespace
from .files import container
from .files.container import PathLike
from .files.networks import OwnLayer, check_own_formulas
from .formulas.activations import Activation
from .network import MLP


def load(
    path: PathLike,
    backend: str | Namespace = "numpy",
    device: Any = None,
    *,
    activations: Iterable[Activation] = (),
    layers: Iterable[OwnLayer] = (),
) -> Any:
    """Open a saved network, a checkpoint or a table model. It runs no code from the file.

    Parameters
    ----------
    path : str or PathLike
    backend : str or namespace, default "numpy"
        Where the network is to live: any backend will do, whichever saved it.
    device : optional
        One of that backend's devices. A table model takes the current one.
    activations : list of Activation, optional
        Those of your own that the network uses.
    layers : list of Layer, optional
        Those of your own that it uses. A class will do, if its attributes are its arguments, and are
        numbers or text.

    Returns
    -------
    MLP, TabularClassifier or TabularRegressor
        Whichever was saved.

    Raises
    ------
    ValueError
        If the file is damaged, foreign or of a newer format, or needs a formula of yours that is not given.

    Examples
    --------
    >>> import anymlp
    >>> anymlp.MLP([3, 8, 1]).save("model.safetensors")
    >>> anymlp.load("model.safetensors").sizes
    (3, 8, 1)
    """
    activations, layers = check_own_formulas(activations, layers)
    backends.find(backend, device)  # so that a wrong backend is not blamed on the file
    contents = container.read(os.fspath(path))
    with container.wrap_load_errors(path):
        if "table" not in contents.content:
            saved = container.with_version(contents)
            return MLP.from_dict(saved, backend, device, activations=activations, layers=layers)
        kind = arguments.choice(
            "its kind", contents.content["table"]["kind"], ("TabularClassifier", "TabularRegressor")
        )
    if device is not None:
        raise ValueError("a table model takes its backend's current device, so leave out device")
    return getattr(importlib.import_module("anymlp.sklearn"), kind).load(path, backend)
