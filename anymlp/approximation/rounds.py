"""What `approximate` returns: its result, and the record of each round."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ..network import MLP
from ..surrogates.box import Floats
from ..toolkit import Saved, Schema

# For each way to end without converging: the cause, and what may help.
CAUSES = {
    "time_limit": "The time ran out: raise time_limit, or give max_evaluations if f is costly",
    "max_evaluations": "The evaluations ran out: go on with samples=result.samples and more of them",
    "max_units": "The network has reached its largest size: raise the tolerance, or max_units if you gave it",
    "stalled": "More units no longer help: f may have a jump, or noise or rounding above the tolerance",
    "interrupted": "An exception ended the search: go on with samples=result.samples",
}


# Pickles hold the fields in order, so a new one needs a default.
class Round(NamedTuple):
    """The record of one network that `approximate` tried.

    Attributes
    ----------
    sizes : tuple of int
        The number of inputs, of units in each hidden layer, and of outputs.
    points : int
        The number of training points at the end of the round.
    max_error : float
        The largest absolute error that the round's check found, in the units of `f`.
    seconds : float
        The time from the start of `approximate` to the end of the round.

    Examples
    --------
    >>> import numpy as np
    >>> import anymlp
    >>> first = anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-2).rounds[0]
    >>> first.sizes
    (1, 5, 1)
    """

    sizes: tuple[int, ...]
    points: int
    max_error: float
    seconds: float


@dataclass(frozen=True)
class Approximation(Saved):
    """The result of `approximate`: a network, with an estimate of its largest error.

    Attributes
    ----------
    network : MLP
        The best network found. It is in float64, and takes and gives the units of `f`.
    max_error : float
        An estimate of the network's largest absolute error on the box. A feature of `f` that is narrower than
        the spacing of the checked points can be missed.
    converged : bool
        Whether each output's error is within its tolerance, by a check on enough held-out points.
    stop_reason : {"tolerance", "stalled", "time_limit", "max_units", "max_evaluations", "interrupted"}
        Why the search ended. "stalled" means that more units no longer help, and "interrupted" that an
        exception ended it.
    worst_point : tuple of float
        The inputs at which the error is `max_error`.
    evaluations : int
        The number of points at which this call evaluated `f`.
    seconds : float
        The time that the search took.
    rounds : list of Round
        Each network that was tried, in order.
    tolerance : tuple of float
        The absolute error that each output was allowed, besides the relative one.
    samples : pair of arrays of shape (points, inputs) and (points, outputs)
        All known values of `f`, which a later call can start from. A point that failed has NaN or infinity.
        It is None in a result that was pickled without them.
    message : str or None
        Why it has not converged, and what may help. It is None if it has.

    Examples
    --------
    >>> import numpy as np
    >>> import anymlp
    >>> result = anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-2)
    >>> result.stop_reason, result.tolerance
    ('tolerance', (0.01,))
    """

    network: MLP
    max_error: float
    converged: bool
    stop_reason: str
    worst_point: tuple[float, ...]
    evaluations: int
    seconds: float
    rounds: list[Round] = field(repr=False)
    tolerance: tuple[float, ...] = ()
    samples: tuple[Floats, Floats] | None = field(default=None, repr=False, compare=False)
    message: str | None = None

    _schema: ClassVar[Schema] = Schema(
        "Approximation",
        "network max_error converged stop_reason worst_point evaluations seconds rounds",
        tolerance=(),
        samples=None,
        message=None,
    )

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__({"message": CAUSES.get(saved["stop_reason"])} | saved)
