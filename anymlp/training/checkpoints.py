"""Saves a fit as it runs, and resumes it. A checkpoint is a model file with a section for the run."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import arguments, backends, budget
from ..backends import Backend
from ..custom.fingerprints import is_alike, of_initialization, of_solver
from ..data.checks import Validation
from ..data.inputs import InputArray
from ..distributed import Communicator
from ..files import container
from ..files.container import Contents
from ..files.networks import describe_architecture, network_contents, read_state, state_parts
from ..formulas.objective import Examples, Objective
from ..schemas import as_json
from ..solvers.base import GradientSolver
from ..solvers.schedules import Schedule
from ..state import State
from . import identity
from .advice import warn
from .history import History
from .monitor import EarlyStopping
from .options import Options

_SHORTEST_PAUSE = 1.0  # seconds between saves
_PAUSE_PER_SAVE = 30  # times the last save's duration, so that saving takes about 3% of the time
_CURVES = ("loss", "validation_loss", "member_loss", "member_validation_loss")
_SAMPLED_STEPS = 257
_STOPPING_TENSORS = {
    "best_loss": "float64",
    "best_epoch": "int64",
    "mark": "float64",
    "stale_epochs": "int64",
}


class FitState(NamedTuple):
    """All that a fit has reached at the end of an epoch."""

    state: State
    history: History
    stopping: EarlyStopping | None


Finish = Callable[[State, EarlyStopping | None], State]


class Checkpoints:
    """Resumes a fit from its checkpoint file, and saves it there. Only rank 0 reads and writes the file."""

    def __init__(
        self,
        objective: Objective,
        backend: Backend,
        state: State,
        examples: Examples[InputArray],
        validation: Validation,
        options: Options,
        comm: Communicator,
    ) -> None:
        self._path, self._comm = Path(options.checkpoint or ""), comm
        self._architecture, self._backend, self._options = objective.architecture, backend, options
        self._objective, self._start = objective, state
        # A validation set or mask is part of the data's digest, and only a share is a setting.
        self._validation_share = validation if isinstance(validation, float) else None
        self._data = examples, validation
        sparse = any(comm.all_gather("sparse", any(each.entries for each in _sources(*self._data))))
        self._identity: dict[str, Any] = {
            "settings": identity.settings_identity(objective, backend, options, self._validation_share),
            "data": self._data_digests(sparse),
            "sparse": sparse,
            "start": identity.start_identity(state),
            "drawn": state.is_drawn,
            "initialization": of_initialization(self._architecture),
            "solver_code": of_solver(options.solver, self._architecture, backend, state.parameters),
        }
        self.run = container.digest(json.dumps(self._identity), ())
        self._pending: Callable[[], None] | None = None
        self._due = 0.0

    def _data_digests(self, sparse: bool) -> str:
        return " ".join(self._comm.all_gather("digests", _data_digest(*self._data, sparse)))

    def resume(self) -> FitState | None:
        """Return where this fit stood, if it has run before. A finished one's history has a stop reason."""
        contents = self._comm.broadcast("the checkpoint", self._read)
        if contents is None:
            return None
        with container.wrap_load_errors(self._path):
            difference = self._difference(contents)
            reached = None if difference else self._fit_state(contents)
        if reached is None:
            raise ValueError(
                f"{self._path} {difference}, so this fit can neither go on from it nor overwrite it: "
                "use another path, or delete the file. anymlp.load opens it as a network that can train on"
            )
        if not self._comm.rank:
            container.remove_leftovers(self._path)
        return reached

    def _read(self) -> Contents | None:
        if self._path.exists():
            return container.read(self._path)
        container.require_writable(self._path)
        return None

    def _difference(self, contents: Contents) -> str | None:
        """Say how the file differs from a checkpoint of this fit, or return None if it is one."""
        network, run = contents.content["network"], contents.content.get("run")
        if run is None:
            return "is a saved model and no checkpoint"
        for name, value in describe_architecture(self._architecture, self._backend, network).items():
            if not is_alike(_without_digests(value), _without_digests(network[name])):
                return f"is the checkpoint of another architecture, which differs in its {name}"
        sparse = arguments.flag("sparse", run["sparse"])
        digests = self._identity["data"] if sparse == self._identity["sparse"] else self._data_digests(sparse)
        if run["data"] != digests:
            return "is the checkpoint of a fit to other data"
        # The network that this run has trained may be fitted again, with the solver as a callback left it.
        is_continued = self._start.run is not None and self._start.run == network["state"]["run"]
        settings = identity.settings_identity(
            self._objective, self._backend, self._options, self._validation_share, run["settings"]
        )
        ours, theirs = ({**identity.SETTINGS.added, **each} for each in (settings, run["settings"]))
        theirs["solver"] = self._options.solver._schema.without_defaults(theirs["solver"])
        if theirs["activation formulas"] is None:  # they were not recorded
            del ours["activation formulas"]
        for name, value in ours.items():
            if not is_alike(value, theirs[name]) and not (is_continued and value == run["solver"]):
                return f"is the checkpoint of a fit with other settings: {name} was {theirs[name]}"
        if ours["solver"] == theirs["solver"] and not self._is_as_recorded("solver_code", run):
            return (
                "is the checkpoint of a fit with other settings: its solver had other formulas or constants"
            )
        done = contents.tensors["run.loss"].size
        if self._sampled_rates(run["rate_steps"]) != run["rates"]:
            return "is the checkpoint of a fit with other settings: its rate was another function"
        if self._options.epochs < done:
            return f"is the checkpoint of a fit with other settings: it has run {done} epochs already"
        if not (is_continued or run["start"] == self._identity["start"] or self._has_same_seed(contents)):
            return (
                "is the checkpoint of a fit from another start: another seed, other weights or other scaling"
            )
        return None

    def _has_same_seed(self, contents: Contents) -> bool:
        """Whether both starts were drawn from one seed. Another release may draw other weights from it."""
        start, run, seed = self._start, contents.content["run"], contents.content["network"]["state"]["seed"]
        scales_alike = (start.scaling is None) == ("scaling.inputs.mean" in contents.tensors)
        is_drawn = start.is_drawn and run["drawn"] and self._is_as_recorded("initialization", run)
        return is_drawn and start.seed == seed and scales_alike

    def _is_as_recorded(self, name: str, run: dict[str, Any]) -> bool:
        return run[name] is None or run[name] == self._identity[name]

    def _sampled_rates(self, steps: list[int]) -> list[float]:
        """Sample a user's learning-rate function. It cannot be traced, so only its values identify it."""
        rate = getattr(self._options.solver, "rate", None)
        return [
            float(f(step))
            for f in (rate if isinstance(rate, tuple) else [rate])
            if callable(f) and not isinstance(f, Schedule)
            for step in steps
        ]

    def _fit_state(self, contents: Contents) -> FitState:
        run, members = contents.content["run"], self._architecture.members
        final = read_state(contents, contents.content["network"]["state"], "", self._architecture)
        history = History(**History._schema.restored(run["history"]))
        history.seconds = arguments.real("seconds", history.seconds)
        for name in _CURVES:
            setattr(history, name, contents.tensors[f"run.{name}"].tolist())
        history.diverged = list(final.diverged)
        self.run = final.run or ""
        self._identity |= {name: run[name] for name in ("start", "drawn", "initialization", "solver_code")}
        self._identity["settings"]["solver"] = run["settings"]["solver"]  # as it was before any callback
        if history.stop_reason in ("epochs", "time_limit", None):
            history.stop_reason = "epochs" if len(history.loss) == self._options.epochs else None
        if history.stop_reason:
            return FitState(final.moved(self._backend.put), history, None)
        latest = (
            read_state(contents, run["latest"], "latest.", self._architecture) if run["latest"] else final
        )
        latest, stopping = latest.moved(self._backend.put), None
        if self._options.patience:
            arrays: list[Any] = [
                contents.tensor(f"run.{name}", (members or 1,), dtype, finite=False)
                for name, dtype in _STOPPING_TENSORS.items()
            ]
            stopping = EarlyStopping._make([*arrays, final.moved(self._backend.put)])
        self._restore_solver(run["solver"])
        return FitState(latest, history, stopping)

    def _restore_solver(self, saved: dict[str, Any]) -> None:
        """Restore the solver's saved numbers, which a callback may have changed in earlier epochs."""
        solver = self._options.solver
        if isinstance(solver, GradientSolver):
            for name, value in solver._schema.restored(saved).items():
                is_plain = isinstance(value, int | float | list) or name in ("max_norm", "factors")
                if is_plain and value != as_json(getattr(solver, name, value)):
                    setattr(solver, name, value)
            solver.check()

    def offer(self, reached: FitState, steps: int, finish: Finish) -> None:
        """Save the end of an epoch if a save is due, and otherwise keep it for `flush`."""
        if self._comm.rank:
            return
        history, epochs = copy.copy(reached.history), len(reached.history.loss)
        solver = as_json(self._options.solver)
        self._pending = lambda: self._save(reached._replace(history=history), epochs, steps, solver, finish)
        if history.stop_reason is None and (started := budget.clock()) >= self._due:
            try:
                self.flush()
            except OSError as error:  # the fit is worth more than one of its saves
                cause = f"cannot save {self._path} ({error.strerror or error})"
                warn(f"{cause}: the fit goes on, and will try again", RuntimeWarning)
            now = budget.clock()
            self._due = now + max(_SHORTEST_PAUSE, _PAUSE_PER_SAVE * (now - started))

    def flush(self) -> None:
        """Save the latest epoch that was offered, unless the file has it."""
        if self._pending:
            self._pending()
            self._pending = None

    def _save(self, reached: FitState, epochs: int, steps: int, solver: Any, finish: Finish) -> None:
        state, history, stopping = reached
        final = finish(state, stopping)
        content, tensors = network_contents(self._architecture, self._backend, final)
        latest, latest_tensors = (None, {}) if final is state else state_parts(state, "latest.")
        tensors |= latest_tensors | {
            f"run.{name}": np.array(getattr(history, name)[:epochs], float) for name in _CURVES
        }
        if stopping:
            tensors |= {f"run.{name}": getattr(stopping, name) for name in _STOPPING_TENSORS}
        reported = {name: value for name, value in history.__getstate__().items() if name not in _CURVES}
        sampled = np.unique(np.linspace(0, steps - 1, _SAMPLED_STEPS, dtype=int)).tolist()
        rates = self._sampled_rates(sampled)
        run = {"history": reported, "latest": latest, "solver": solver, "rates": rates}
        run["rate_steps"] = sampled if rates else []
        container.write(self._path, Contents(content | {"run": self._identity | run}, tensors))


def _without_digests(described: Any) -> Any:
    """Drop the digests of users' formulas, which a callback may change. `run.settings` has the originals."""
    if isinstance(described, list):
        return [*map(_without_digests, described)]
    if not isinstance(described, dict):
        return described
    if "calls" in described:
        return (described.get("name") or described["own"]) + " of the user's"
    return {key: _without_digests(value) for key, value in described.items()}


def _data_digest(examples: Examples[InputArray], validation: Validation, sparse: bool) -> str:
    """Hash the data by its values, whatever their dtype, backend or storage.

    With `sparse`, it hashes only the nonzero entries, so the time is in proportion to their number.
    """

    def pieces() -> Iterator[tuple[str, NDArray[Any]]]:
        for source in _sources(examples, validation):
            if sparse:
                yield f"{source.name} {source.rows} {source.width} {_nonzeros_digest(source)}", np.zeros(0)
            else:
                yield from ((source.name, block) for _, block in _host_blocks(source))
        if isinstance(validation, np.ndarray):
            yield "held out", validation

    return container.digest("", pieces())


def _sources(examples: Examples[InputArray], validation: Validation) -> list[InputArray]:
    return [*filter(None, examples), *filter(None, validation if isinstance(validation, Examples) else ())]


def _host_blocks(source: InputArray) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    for span, block in source.on_host().blocks():
        yield span, backends.to_host(block).astype(np.float64, copy=False)


def _nonzeros_digest(source: InputArray) -> str:
    """Hash the row, column and value of each nonzero entry, in row-major order."""
    total = hashlib.sha256()

    def add(rows: NDArray[Any], columns: NDArray[Any], values: NDArray[Any]) -> None:
        total.update(np.column_stack([rows, columns, values]).astype("<f8", copy=False)[values != 0])

    if source.entries:
        for span, (starts, columns, values, _) in source.entries.blocks():
            add(np.repeat(np.arange(span.start, span.stop), np.diff(starts)), columns, values.astype(float))
    else:
        for span, block in _host_blocks(source):
            rows, columns = block.nonzero()
            add(span.start + rows, columns, block[rows, columns])
    return total.hexdigest()
