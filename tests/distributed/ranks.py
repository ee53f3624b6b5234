"""What each rank runs in test_ranks.py. Usage: ranks.py SCENARIO FOLDER."""

import copy
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose

import anymlp
from tests.support import named, parameters

COMM, FOLDER = MPI.COMM_WORLD, Path(sys.argv[2])
RANK = COMM.rank
random = np.random.default_rng(0)
X = random.normal(size=(70, 3)) * [1, 10, 100] + np.linspace(0, 50, 70)[:, None]
Y, WEIGHTS = np.sin(X[:, :2]) + 5, random.random(70)
MINE = slice(*[0, 53, 70][RANK : RANK + 2]) if COMM.size == 2 else slice(*[0, 1, 30, 70][RANK : RANK + 2])


def network(**options):
    return anymlp.MLP([3, 5, 2], **{"activation": "tanh", "dtype": "float64", "seed": 0} | options)


def require_agreement(*values):
    assert all(each == values for each in COMM.allgather(values))


def equal_to_one_process():
    descent = {"dropout": 0.2, "reduction": "sum"}
    cases = [
        (network(), anymlp.SGD(0.001, momentum=0.9), descent | {"engine": "compiled"}),
        (network(members=2), anymlp.Adam(0.01), descent | {"engine": "compiled"}),
        (network(), anymlp.Adam(0.01), {"engine": "array"}),
        (network(), anymlp.SGD(0.1, max_norm=0.01, factors={"weights.0": 0}), {"engine": "array"}),
        (network(backend=array_api_strict, device=array_api_strict.Device("device1")), anymlp.Adam(0.01), {}),
        (network(), anymlp.LBFGS(), {"engine": "compiled"}),
        (network(), anymlp.LevenbergMarquardt(), {"engine": "array"}),
        (network(), anymlp.LevenbergMarquardt(damping=1e-17), {"engine": "array"}),
    ]
    for net, solver, options in cases:
        alone = copy.deepcopy(net)
        options |= {"solver": solver, "epochs": 5, "batch_size": None, "l2": 0.01}
        expected = alone.fit(X, Y, sample_weight=WEIGHTS, validation=(X + 1, Y), **options)
        options |= {"sample_weight": WEIGHTS[MINE], "validation": (X[MINE] + 1, Y[MINE])}
        history = net.fit(X[MINE], Y[MINE], comm=COMM, **options)
        assert_allclose(parameters(net), parameters(alone), atol=1e-7, rtol=0)
        assert_allclose(history.loss + history.validation_loss, expected.loss + expected.validation_loss)
        require_agreement(parameters(net).tolist(), history.loss)
    slopes = np.cos(X[:, None, :]) * np.eye(2, 3)
    for solver in ("adam", "lm"):
        net, alone = network(), network()
        options = {"solver": solver, "epochs": 3, "batch_size": None, "engine": "array"}
        alone.fit(X, Y, gradients=slopes, **options)
        net.fit(X[MINE], Y[MINE], gradients=slopes[MINE], comm=COMM, **options)
        assert_allclose(parameters(net), parameters(alone), atol=1e-9, rtol=0)
    with pytest.raises(ValueError, match="same use of gradients"):
        net.fit(X, Y, gradients=slopes if RANK else None, comm=COMM)


def tables():
    """Each rank touches entries that the other does not, and no rank touches id 11."""
    rows = np.column_stack([np.arange(70) // 7, X[:, 1:]])
    encodings = anymlp.Embedding({0: 12}, 2), anymlp.HashGrid(3, 2, 64, 1, 8)
    for encoding, engine, members in zip(
        encodings * 2, 2 * ["compiled"] + 2 * ["array"], [2, None, None, 2], strict=True
    ):
        net, alone = (network(encoding=encoding, members=members) for _ in range(2))
        solver = anymlp.Adam(0.01, weight_decay=0.1, max_norm=0.5)
        options = {"solver": solver, "epochs": 5, "batch_size": None, "l2": 0.01, "engine": engine}
        alone.fit(rows, Y, **options)
        net.fit(rows[MINE], Y[MINE], comm=COMM, **options)
        assert_allclose(net.predict(rows, engine="array"), alone.predict(rows, engine="array"), atol=1e-9)
        require_agreement(named(net).tolist())
    net = network(encoding=encodings[0])
    rows[69, 0] = 12
    with pytest.raises(ValueError, match="12 in row 16, column 0"):
        net.fit(rows[MINE], Y[MINE], comm=COMM)


class Counting:
    def __init__(self):
        self.sums = 0

    def Allreduce(self, *arguments):
        self.sums += 1
        COMM.Allreduce(*arguments)

    def __getattr__(self, name):
        return getattr(COMM, name)


def batches():
    for engine in ("array", "compiled"):
        # Each row has an input of its own, so its weight tells how often it was counted.
        net, comm = anymlp.MLP.from_weights([np.zeros((1, 70))], [np.zeros(1)]), Counting()
        options = {"loss": "absolute_error", "solver": anymlp.SGD(1), "reduction": "sum", "engine": engine}
        net.fit(np.eye(70)[MINE], np.full(70, 1e3)[MINE], epochs=2, batch_size=8, comm=comm, **options)
        assert_allclose(net.weights[0], 2)
        assert comm.sums == 2 * 9


def agreement():
    reasons = {
        "callback": {"callback": lambda history: RANK == 1 and len(history.loss) == 3},
        "time_limit": {"time_limit": 0.1},
        "early_stopping": {"validation": 0.3, "patience": 2, "solver": anymlp.Adam(0.1)},
    }
    for reason, options in reasons.items():
        net = network(seed=None)
        history = net.fit(X[MINE], Y[MINE], epochs=10**6, batch_size=16, engine="array", comm=COMM, **options)
        assert history.stop_reason == reason
        require_agreement(parameters(net).tolist(), history.loss, history.validation_loss)


def changes():
    """Targets that only one rank has, and weights that only one rank's callback sets."""
    counts = np.c_[np.ones(70), np.arange(70) >= 53]
    own = anymlp.Loss("own", lambda xp, a, y: (a - y) ** 2, lambda xp, a, y: 2 * (a - y))

    def fit(rows, sets_weights, **options):
        net = network()

        def halve(history):
            if sets_weights:
                net.set_weights([weights / 2 for weights in net.weights], net.biases)

        options |= {"loss": own, "solver": "sgd", "epochs": 3, "batch_size": None, "engine": "array"}
        net.fit(
            X[rows], np.where(counts, Y, np.nan)[rows], target_weight=counts[rows], callback=halve, **options
        )
        return parameters(net)

    assert_allclose(fit(MINE, RANK == 1, comm=COMM), fit(slice(None), True), atol=1e-9)


def failures():
    def on_last(value, otherwise):
        return value if COMM.size - 1 == RANK else otherwise

    def fail(*_):
        raise ZeroDivisionError("my own mistake")

    def interrupt(history):
        os.kill(os.getpid(), signal.SIGINT)

    def frail(xp, a, y, calls=iter(range(100))):  # noqa: B008
        """It fails between two all-reduces."""
        return on_last(fail, float)(0) + a - y if next(calls) == 8 else a - y

    def change(history):
        solver.rate = on_last(0.5, 0.1)

    solver, errors = anymlp.SGD(), (ValueError, RuntimeError, ZeroDivisionError, OSError, KeyboardInterrupt)
    cases = [
        ({"X": X[MINE] * on_last(np.nan, 1)}, "X has NaN in row 0"),
        ({"epochs": on_last(-1, 5)}, "epochs must be at least 1"),
        ({"batch_size": on_last(4, 8)}, "the same batch_size"),
        ({"validation": on_last(0.2, None)}, "the same validation"),
        ({"callback": on_last(fail, None)}, "my own mistake"),
        ({"callback": on_last(interrupt, None)}, None),
        ({"solver": solver, "callback": change}, "the same solver"),
        (
            {"solver": anymlp.SGD(lambda step: on_last(fail, float)(0) if step == 12 else 0.1)},
            "my own mistake",
        ),
        ({"solver": anymlp.SGD(lambda step: 0.1 / (1 + step / len(X[MINE])))}, "the same rates"),
        ({"engine": on_last("compiled", "array")}, "the same engine"),
        ({"loss": anymlp.Loss("frail", lambda xp, a, y: (a - y) ** 2 / 2, frail)}, "my own mistake"),
        ({"solver": anymlp.SGD(1e200)}, "diverged"),
        ({"checkpoint": FOLDER / "no" / "such"}, "does not exist"),
    ]
    for options, message in cases:
        net = network()
        with pytest.raises(errors, match=message):
            net.fit(
                **{"X": X[MINE], "y": Y[MINE], "epochs": 5, "batch_size": 8, "engine": "array"} | options,
                comm=COMM,
            )
        assert np.isfinite(parameters(net)).all()
    assert COMM.allreduce(1) == COMM.size


class StandInForNccl:
    """It adds up through a communicator of its own, so it waits for ever for a rank that calls MPI."""

    made = 0

    def __init__(self, size, key, rank):
        StandInForNccl.made += 1
        self.comm = COMM.Dup()

    def allReduce(self, source, target, count, kind, operation, stream):
        import cupy

        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(target, 8 * count, None), 0)
        array = cupy.ndarray(count, kind, memory)
        array.set(self.comm.allreduce(array.get()))


def on_two_gpus():
    sys.modules["cupy.cuda.nccl"] = SimpleNamespace(
        available=True, get_unique_id=bytes, NcclCommunicator=StandInForNccl, NCCL_FLOAT64="d", NCCL_SUM=0
    )
    options = {"epochs": 3, "batch_size": None}
    net, alone = network(backend="cupy", device=RANK), network()
    assert net.fit(X[MINE], Y[MINE], comm=COMM, **options).engine == "compiled"
    alone.fit(X, Y, **options)
    assert_allclose(parameters(net), parameters(alone), atol=1e-9)

    def frail(xp, a, y, calls=iter(range(100))):  # noqa: B008
        """The rank whose GPU is not the current one fails between two all-reduces."""
        return 1 / 0 if next(calls) == 8 and RANK else a - y

    loss = anymlp.Loss("frail", lambda xp, a, y: (a - y) ** 2 / 2, frail)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        net.fit(X[MINE], Y[MINE], loss=loss, batch_size=8, engine="array", comm=COMM)
    assert StandInForNccl.made == 1


def resumable():
    epochs = []

    def die_once(history):
        epochs.append(len(history.loss))
        if RANK == 1 and len(history.loss) == 4 and (FOLDER / "die").exists():
            (FOLDER / "die").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    net, unbroken = network(), network()
    options = {"epochs": 6, "batch_size": 16, "dropout": 0.1, "engine": "array", "comm": COMM}
    history = net.fit(X[MINE], Y[MINE], callback=die_once, checkpoint=FOLDER / "run", **options)
    assert epochs[0] > 1
    assert history.loss == unbroken.fit(X[MINE], Y[MINE], **options).loss
    assert parameters(net).tolist() == parameters(unbroken).tolist()


globals()[sys.argv[1]]()
(FOLDER / f"done {RANK}").touch()
