"""`approximate`: checks the arguments, and starts the search."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..surrogates.box import Floats
from ..toolkit import Budget, Namespace, arguments, backends
from .approximant import Design
from .box import Domain
from .checking import Checker
from .function import SampledFunction, read_samples
from .goal import Tolerance
from .rounds import Approximation
from .search import Search

_MIN_EVALUATIONS = 32


def approximate(
    f: Callable[..., Any],
    domain: Any,
    *,
    tolerance: float | Sequence[float] | None = None,
    relative_tolerance: float | Sequence[float] = 0.0,
    activation: str = "tanh",
    hidden_layers: int | None = None,
    time_limit: float = 120.0,
    max_units: int | None = None,
    max_evaluations: int | None = None,
    check_points: int | None = None,
    samples: tuple[Any, Any] | None = None,
    skip_failures: bool = False,
    progress: bool | None = None,
    backend: str | Namespace = "numpy",
    device: Any = None,
    seed: int = 0,
) -> Approximation:
    """Find a network whose largest error from `f` on a box is within a tolerance.

    It first trains small networks by Levenberg-Marquardt (Levenberg 1944; Marquardt 1963). If those fall
    short, and there are at most three inputs, it also tries a wide, fixed hidden layer, for which one linear
    solve gives the output weights. A network is accepted if a check on new points finds no error above half
    of ``tolerance + relative_tolerance * abs(f)``. If the samples are too few for that, a wide layer is
    fitted to them as a Gaussian process would be.

    Parameters
    ----------
    f : callable
        Takes one NumPy array of shape (points,) for each input. Returns an array of shape (points,), a tuple
        of such arrays with one for each output, or an array of shape (points, outputs). Wrap a function of
        single numbers in `numpy.vectorize`.
    domain : sequence of (float, float) or Log
        A finite pair `(low, high)`, or a `Log`, for each of 1 to 64 inputs.
    tolerance : float or list of float, optional
        The absolute error allowed, in the units of `f`, for all outputs or for each. By default it is a
        millionth of half the output's range, or 0 if the output has a relative tolerance and keeps its sign.
    relative_tolerance : float or list of float, default 0
        The share of ``abs(f)`` that is allowed besides, for all outputs or for each.
    activation : {"tanh", "sigmoid"}, default "tanh"
        The activation of the hidden units.
    hidden_layers : int, optional
        The number of hidden layers. By default it is one for one input. For more inputs, one and two are
        tried, and the better goes on. A network with a fixed layer has one.
    time_limit : float, default 120.0
        The budget of seconds, those spent in `f` included.
    max_units : int, optional
        The budget of hidden units, in all layers together. Growth also stops at 5,000 trained parameters,
        and at 4,000 units in a fixed layer.
    max_evaluations : int, optional
        The budget of points given to `f`, at least 32. Give one if `f` is costly.
    check_points : int, optional
        The least number of new random points on which a network is checked. By default it is 100 n² for n
        inputs. Without it and `max_evaluations`, `f` is also swept with 10,000 n points, and at most
        40,000, so that narrow features are found.
    samples : pair of arrays of shape (points, inputs) and (points, outputs), optional
        Values of `f` that are known already, such as an earlier result's `samples`.
    skip_failures : bool, default False
        Whether to leave out the points at which `f` is not finite or raises an exception.
    progress : bool, optional
        Whether to show a bar. By default only long calls do, on a terminal or in a notebook.
    backend : str or namespace, default "numpy"
        Where the fits run and the network lies, as for `MLP`. It needs float64.
    device : optional
        One of the backend's devices. By default it is the current one.
    seed : int, default 0
        Fixes the sampled points and the new units. Unlike `MLP`'s seed it defaults to 0, so a call repeats
        unless `time_limit` ends it.

    Returns
    -------
    Approximation
        The best network found, even if it misses the tolerance: check `converged` and `message`.

    Raises
    ------
    ValueError
        If an argument is out of range, or `f` returns NaN, infinity or the wrong shape.
    TypeError
        If an argument has the wrong type, or `f` does not return real numbers, or is a NumPy ufunc of fewer
        inputs than the domain has.
    KeyboardInterrupt
        On Ctrl-C. Its attribute ``result`` is the `Approximation` so far, or None before the first network.

    Notes
    -----
    Any exception that ends the search, those of `f` and `KeyboardInterrupt` included, gets the attributes
    ``samples`` and ``approximation``, the result so far. That is its ``result`` too, unless it has its own.

    Examples
    --------
    >>> import numpy as np
    >>> import anymlp
    >>> result = anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-12)
    >>> result.converged
    True
    >>> result.network.predict([[1.0]]).round(8)
    array([[0.84147098]])
    """
    budget = Budget(arguments.real("time_limit", time_limit, above=0), progress)
    search: Search | None = None
    with budget.running(lambda: search and search.result_so_far):
        wanted, found = Tolerance.checked(tolerance, relative_tolerance), backends.find(backend, device)
        found.float_name("float64")
        activation = arguments.choice("activation", activation, ("tanh", "sigmoid"))
        box, given = _read_problem(f, domain, samples, arguments.integer("seed", seed, at_least=0))
        depths = [1, 2][: box.inputs]
        if hidden_layers is not None:
            depths = [arguments.integer("hidden_layers", hidden_layers)]
        unit_limit = _limit("max_units", max_units, depths[0])
        evaluation_limit = _limit("max_evaluations", max_evaluations, _MIN_EVALUATIONS)
        if check_points is not None:
            check_points = arguments.integer("check_points", check_points, at_least=_MIN_EVALUATIONS)
        skips = arguments.flag("skip_failures", skip_failures)
        function = SampledFunction(f, box, given, evaluation_limit, budget, skips)
        design = Design(activation, depths, unit_limit, found)
        search = Search(function, Checker(function, check_points), wanted, design, budget)
        return search.run()


def _read_problem(f: Any, domain: Any, samples: Any, seed: int) -> tuple[Domain, tuple[Floats, Floats]]:
    """Check f, its domain and the user's samples against each other. Return the last two."""
    arguments.function("f", f)
    box = Domain(domain, np.random.default_rng(seed))
    if isinstance(f, np.ufunc) and f.nin < box.inputs:
        raise TypeError(
            f"f is the ufunc {f.__name__}, which takes {f.nin} of the domain's {box.inputs} inputs, and "
            "would take the next for its `out` argument: wrap it in a function of all inputs"
        )
    given = read_samples(([], []) if samples is None else samples, box.inputs)
    if len(given[0]):  # the same seed would check on the very points that it now trains on
        box = Domain(domain, np.random.default_rng([seed, len(given[0])]))
    return box, given


def _limit(name: str, given: int | None, least: int) -> float:
    return math.inf if given is None else arguments.integer(name, given, at_least=least)
