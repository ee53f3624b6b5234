import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anymlp
from anymlp.data.inputs import SparseReader
from anymlp.files import container
from anymlp.training import checkpoints
from tests.support import parameters, python_command, run_python


class Crash(Exception):
    pass


def crash_in(epoch):
    def callback(history):
        if len(history.loss) == epoch:
            raise Crash

    return callback


def reported(history):
    return dataclasses.asdict(history) | {"seconds": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("engine", ["compiled", "array"])
def test_killed_processes_end_with_the_bits_of_an_unbroken_run(tmp_path, engine):
    def program(name, kill_at=None):
        return f"""
            import dataclasses, json, os, signal, numpy as np, anymlp
            from anymlp.training import checkpoints
            checkpoints._SHORTEST_PAUSE = checkpoints._PAUSE_PER_SAVE = 0
            X = np.random.default_rng(0).standard_normal((200, 5))
            epochs = []
            def watch(history):
                epochs.append(len(history.loss))
                if epochs[-1] == {kill_at}:
                    os.kill(os.getpid(), signal.SIGKILL)
            net = anymlp.MLP([5, 64, 1], seed=0)
            history = net.fit(
                X, X[:, 0] + np.sin(99 * X[:, 1]), solver=anymlp.Adam(anymlp.CosineDecay(0.02)), epochs=500,
                batch_size=16, dropout=0.1, validation=0.2, patience=12, callback=watch, engine={engine!r},
                checkpoint={str(tmp_path / name)!r},
            )
            history.seconds = 0
            print(json.dumps([epochs[:1], dataclasses.asdict(history), [w.tolist() for w in net.weights]]))
        """

    _, history, weights = json.loads(run_python(program("unbroken")))
    last = len(history["loss"])
    assert history["stop_reason"] == "early_stopping"
    for kill_at in (3, last - 2):
        assert subprocess.run(python_command(program("broken", kill_at))).returncode == -9
    (tmp_path / ".broken.0123456789abcdef.tmp").touch()
    assert json.loads(run_python(program("broken"))) == [[last - 2], history, weights]
    assert json.loads(run_python(program("broken"))) == [[], history, weights]
    assert sorted(os.listdir(tmp_path)) == ["broken", "unbroken"]


CASES = {
    "members": (
        {"members": 3},
        lambda: {"solver": anymlp.Adam([0.1, 0.3, 0.01]), "patience": 1, "validation": 0.3},
    ),
    "full batch": (
        {},
        lambda: {"batch_size": None, "patience": 9, "solver": anymlp.SGD(lambda step: 0.9**step)},
    ),
    "rescale": ({}, lambda: {"rescale": True, "loss": anymlp.huber(0.3), "l2": 0.1}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_fit_is_the_unbroken_one(fast_setup, linear, path, case):
    form, options = CASES[case]

    def fit(**more):
        net = fast_setup.net([3, 8, 1], **form)
        history = fast_setup.fit(net, *linear[:2], **{"epochs": 6, "batch_size": 25} | options() | more)
        return reported(history), parameters(net).tolist()

    with pytest.raises(Crash):
        fit(checkpoint=path, callback=crash_in(4))
    assert fit(checkpoint=path) == fit() == fit(checkpoint=path, callback=crash_in(6))
    assert parameters(anymlp.load(path, fast_setup.backend)).tolist() == fit()[1]


def test_a_callbacks_changes_to_the_rate_are_resumed(linear, path):
    def fit(crash=None, **more):
        net, solver = anymlp.MLP([3, 1], seed=0), anymlp.SGD(0.5)

        def halve(history):
            crash_in(crash)(history)
            solver.rate /= 2

        return net.fit(*linear[:2], solver=solver, epochs=5, callback=halve, **more).loss

    with pytest.raises(Crash):
        fit(3, checkpoint=path)
    assert fit(checkpoint=path) == fit()


def test_more_epochs_go_on_even_without_a_seed_and_on_the_same_network(linear, path):
    X, y, _ = linear
    first, epochs = anymlp.MLP([3, 4, 1]), []
    options = {
        "batch_size": 16,
        "validation": 0.2,
        "callback": lambda history: epochs.append(len(history.loss)),
    }
    whole = first.to("numpy")
    first.fit(X, y, epochs=2, checkpoint=path, **options)
    first.fit(X, y, epochs=3, checkpoint=path, **options)
    anymlp.load(path).fit(X.tolist(), y, epochs=4, checkpoint=path, **options)
    last = anymlp.MLP([3, 4, 1])
    history = last.fit(X, y, epochs=5, checkpoint=path, **options)
    assert epochs == [1, 2, 3, 4, 5]
    assert reported(history) == reported(whole.fit(X, y, epochs=5, **options))
    assert_array_equal(parameters(last), parameters(whole))


def test_a_time_limit_saves_whole_epochs_only(linear, path, monkeypatch):
    def fit(**options):
        return anymlp.MLP([3, 1], seed=0).fit(*linear[:2], batch_size=1, epochs=3, engine="array", **options)

    def run_out(history):
        monkeypatch.setattr("anymlp.training.fit._TrainingLoop._is_out_of_time", lambda _: next(answers))

    answers = iter([False, True])  # at the end of the first epoch, and within the second
    assert fit(checkpoint=path, callback=run_out).stop_reason == "time_limit"
    monkeypatch.undo()
    assert fit(checkpoint=path).loss == fit().loss


OTHERS = {
    "other data": lambda X, y: ({}, {"y": np.append(y[1:], 0)}),
    "other data,": lambda X, y: ({}, {"sample_weight": abs(y)}),
    "batch_size was 128": lambda X, y: ({}, {"batch_size": 5}),
    "solver was": lambda X, y: ({}, {"solver": anymlp.Adam(0.5)}),
    "another function": lambda X, y: ({}, {"solver": anymlp.Adam(lambda step: 0.1 / (1 + step))}),
    "loss was": lambda X, y: ({}, {"loss": anymlp.huber(2)}),
    "run 3 epochs": lambda X, y: ({}, {"epochs": 2}),
    "its sizes": lambda X, y: ({"sizes": [3, 5, 1]}, {}),
    "its activations": lambda X, y: ({"activation": anymlp.leaky_relu()}, {}),
    "another seed": lambda X, y: ({"seed": 1}, {}),
    "other scaling": lambda X, y: ({"standardize": False}, {}),
}


@pytest.mark.parametrize("message", OTHERS)
def test_another_fits_checkpoint_is_refused_and_kept(linear, path, message):
    X, y, _ = linear
    form = {"sizes": [3, 4, 1], "seed": 0}
    options = {
        "X": X,
        "y": y,
        "epochs": 3,
        "loss": "huber",
        "solver": anymlp.Adam(lambda step: 0.1),
        "checkpoint": path,
    }
    anymlp.MLP(**form).fit(**options)
    before, (other_form, other_options) = path.read_bytes(), OTHERS[message](X, y)
    net = anymlp.MLP(**form | other_form)
    state = net._model.state
    with pytest.raises(ValueError, match=rf"run\.safetensors is the checkpoint of .*{message}"):
        net.fit(**options | other_options)
    assert path.read_bytes() == before
    assert net._model.state is state


def test_other_files_are_never_overwritten_and_a_bad_path_fails_at_once(linear, path):
    net = anymlp.MLP([3, 1])
    for write, message in [(net.save, "no checkpoint"), (lambda p: p.write_text("notes"), "no safetensors")]:
        write(path)
        before = path.read_bytes()
        with pytest.raises(ValueError, match=message):
            net.fit(*linear[:2], checkpoint=path)
        assert path.read_bytes() == before
    with pytest.raises(FileNotFoundError, match="does not exist"):
        net.fit(*linear[:2], checkpoint=path.with_name("missing") / "run", callback=crash_in(1))


def test_saves_are_spaced_by_what_they_cost(linear, path, monkeypatch):
    clock, saved_at = [0.0], []

    def write(path, contents):
        saved_at.append(len(contents.tensors["run.loss"]))
        clock[0] += 0.125

    monkeypatch.setattr(container, "write", write)
    monkeypatch.setattr("anymlp.budget.clock", lambda: clock[0])
    anymlp.MLP([3, 1]).fit(
        *linear[:2], epochs=11, checkpoint=path, callback=lambda _: clock.append(clock.pop() + 1)
    )
    assert saved_at == [1, 5, 9, 11]


def test_an_unseeded_network_with_given_weights_resumes(linear, path):
    def fit(weight, epochs):
        net = anymlp.MLP([3, 1], standardize=False)
        net.set_weights([np.full((1, 3), weight)], [np.zeros(1)])
        return net.fit(*linear[:2], epochs=epochs, batch_size=7, checkpoint=path).loss

    assert fit(1.0, 2) == fit(1.0, 3)[:2]
    with pytest.raises(ValueError, match="other weights"):
        fit(2.0, 3)


def test_a_rate_function_that_differs_late_in_an_epoch_is_another(linear, path):
    def fit(drop):
        solver = anymlp.SGD(lambda step: 0.01 if step < drop else 0.001)
        anymlp.MLP([3, 1], seed=0).fit(*linear[:2], solver=solver, epochs=2, batch_size=1, checkpoint=path)

    fit(100)
    with pytest.raises(ValueError, match="another function"):
        fit(110)


def test_sparse_data_is_recognised_without_being_made_dense(path, monkeypatch):
    sparse = pytest.importorskip("scipy.sparse")
    X, y = sparse.random(300, 400, 0.02, "csr", random_state=0), np.arange(300.0)

    def fit(X, epochs):
        return anymlp.MLP([400, 1], seed=0).fit(X, y, epochs=epochs, engine="array", checkpoint=path).loss

    def changed(**parts):
        parts = {"data": X.data, "row": X.tocoo().row, "col": X.indices} | parts
        return sparse.coo_matrix((parts["data"], (parts["row"], parts["col"])), X.shape)

    stored_zero = changed(data=np.r_[X.data, 0], row=np.r_[X.tocoo().row, 0], col=np.r_[X.indices, 399])
    with monkeypatch.context() as patch:
        patch.setattr(SparseReader, "__getitem__", lambda *_: pytest.fail("rows were made dense"))
        first = fit(X, 1)
        assert fit(X, 1) == fit(X.tocsc(), 1) == fit(stored_zero, 1) == first
    for epochs, same in enumerate([X.toarray(), X, X.toarray()], 2):  # each form resumes from the other
        assert fit(same, epochs)[:-1] == first
        first = fit(same, epochs)
    fit(X, 5)
    for other in (changed(data=X.data[::-1]), changed(col=399 - X.indices), X[::-1], X[::-1].toarray()):
        with pytest.raises(ValueError, match="other data"):
            fit(other, 5)


@pytest.fixture
def readers(monkeypatch):
    """A list for open files. While it has one, other systems refuse to replace a file as Windows does."""
    files, replace = [], os.replace

    def refusing(source, target):
        if not all(file.closed for file in files):
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    if sys.platform != "win32":
        monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(container, "_RETRY_PAUSES", [0] * 3)
    for name in ("_SHORTEST_PAUSE", "_PAUSE_PER_SAVE"):
        monkeypatch.setattr(checkpoints, name, 0)
    yield files
    for file in files:
        file.close()


def test_a_save_waits_for_a_brief_reader(path, readers, monkeypatch):
    anymlp.MLP([3, 1]).save(path)
    readers.append(path.open("rb"))
    monkeypatch.setattr(container, "time", SimpleNamespace(sleep=lambda _: readers[0].close()))
    anymlp.MLP([3, 2]).save(path)
    assert anymlp.load(path).sizes[-1] == 2


@pytest.mark.parametrize("closes", [True, False])
def test_a_fit_outlasts_a_reader_and_only_its_last_save_must_succeed(linear, path, readers, closes):
    def look(history):
        if len(history.loss) == 2:
            readers.append(path.open("rb"))
        if len(history.loss) == 5 and closes:
            readers[0].close()

    net, unbroken = (anymlp.MLP([3, 4, 1], seed=0) for _ in range(2))
    unbroken.fit(*linear[:2], epochs=5, engine="array")
    failure = contextlib.nullcontext() if closes else pytest.raises(PermissionError)
    with pytest.warns(RuntimeWarning, match="cannot save .*run.safetensors.* goes on") as caught, failure:
        net.fit(*linear[:2], epochs=5, engine="array", checkpoint=path, callback=look)
    assert [each.filename for each in caught] == [__file__] * 3
    assert_array_equal(parameters(net), parameters(unbroken))
    assert container.read(path).tensors["run.loss"].size == (5 if closes else 1)
    assert os.listdir(path.parent) == [path.name]
