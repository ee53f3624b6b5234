"""A step that checks and scales its own rows must act as the general path does, here on the array engine."""

import copy
import functools
import math
import re
import runpy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import inference
from anymlp.backends import to_host
from anymlp.sklearn import MLPClassifier, MLPRegressor
from anymlp.training import gradients, journal, online
from tests.conftest import make_setup
from tests.support import ROOT, named

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(1, 2, (400, 3)) * [1, 10, 1e-3] + [0, 1e4, 0]
Y = np.c_[X[:, 0] * 1e3 * X[:, 2], X[:, 0] * 50]
LABELS = RANDOM.integers(3, size=400)
SHARES = RANDOM.dirichlet([1, 1, 1], 400).round(3)
WEIGHTS = RANDOM.integers(3, size=(400, 2)).astype(float)
SPREAD = 1.0


@pytest.fixture(params=["numpy", "cupy"])
def place(request):
    return make_setup(request.config, request.param, "compiled")


@pytest.fixture
def repeats(monkeypatch):
    """Whether each attempt to use the last call's set-up succeeded."""
    taken = []

    def watched(again, *arguments):
        taken.append((found := again(*arguments)) is not None)
        return found

    for kind in (online.OnlineFit, gradients.BackwardStep):
        monkeypatch.setattr(kind, "again", functools.partialmethod(functools.partial(watched, kind.again)))
    return taken


def started(place, y, loss=None, x=X, **form):
    outputs = 3 if form.get("output") == "softmax" else 2
    net = place.net([x.shape[1], 5, outputs], activation="tanh", **form)
    net.fit(x[:200], y[:200], loss=loss, epochs=1, engine="array")
    return net, copy.deepcopy(net)


def spoiled(array, value):
    array = np.array(array, float)
    array[3, ...] = value
    return array


# The network's form, the targets, the options, and values of y that must be refused.
CASES = {
    "labels": ({"output": "softmax", "dtype": "float32"}, LABELS, {"dropout": 0.2}, [3, -1, 0.5]),
    "shares": ({"output": "softmax"}, SHARES, {"sample_weight": WEIGHTS[:, 0] + 1}, [0.5, [2, -1, 0]]),
    "gaps": (
        {"output": "exp", "dtype": "float32"},
        np.where(WEIGHTS > 0, Y, np.nan),
        {"loss": "gamma", "target_weight": WEIGHTS, "l2": 0.1},
        [0, 1e30],
    ),
    "own": ({}, Y, {"loss": anymlp.Loss("own", lambda xp, a, y: xp.tanh(a - y) ** 2), "rescale": True}, []),
}


@pytest.mark.parametrize("case", CASES)
def test_steps_and_errors_are_those_of_the_general_path(place, repeats, case):
    form, y, options, bad_targets = CASES[case]
    net, general = started(place, Y if case == "gaps" else y, options.get("loss"), **form)

    def fit(net, start, engine, **changes):
        rows = slice(start, start + 16 - start % 3)
        given = {"X": X, "y": y} | options
        given = {name: each[rows] if np.ndim(each) else each for name, each in given.items()}
        given |= {name: spoiled(given[name], value) for name, value in changes.items()}
        return net.fit(given.pop("X"), given.pop("y"), epochs=1, engine=engine, **given)

    for start in range(200, 280, 16):
        ours, theirs = fit(net, start, "compiled"), fit(general, start, "array")
        assert_allclose([*ours.loss, ours.loss_scale], [*theirs.loss, theirs.loss_scale], rtol=1e-5)
    assert_allclose(named(net), named(general), atol=1e-6)
    assert repeats == [True] * 4

    start = next(n for n in range(0, 200, 3) if WEIGHTS[n + 3].all())
    bad = [{"y": value} for value in (np.nan, np.inf, *bad_targets)] + [{"X": np.nan}, {"X": -np.inf}]
    bad += [{"X": 1e37}, {"y": 1e39}] * (net.dtype == "float32")
    bad += [{name: value} for name in options if name.endswith("weight") for value in (-1, np.nan, np.inf)]
    for changes in bad:
        fit(net, start, "compiled")
        before = net._model.state
        with pytest.raises(ValueError, match="row 3") as expected:
            fit(general, start, "array", **changes)
        with pytest.raises(ValueError, match=re.escape(str(expected.value))):
            fit(net, start, "compiled", **changes)
        assert not repeats[-1]
        assert net._model.state is before


def test_labels_that_a_sigmoid_cannot_reach_and_weights_of_zero_are_refused():
    net, ones = anymlp.MLP([3, 1], output="sigmoid", standardize=False), np.ones(4)
    for y, weights, message in [(2 * ones, ones, "call the classes 0 and 1"), (ones, 0 * ones, "is zero")]:
        net.fit(X[:4], ones, target_weight=ones, epochs=1)
        with pytest.raises(ValueError, match=message):
            net.fit(X[:4], y, target_weight=weights, epochs=1)


def test_data_in_any_form_takes_the_same_steps(repeats):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    net = anymlp.MLP([3, 5, 2], dtype="float64", seed=0)
    net.fit(frame, Y, epochs=1, engine="array")
    plain = copy.deepcopy(net)
    for x in (frame[:16], X[:16].tolist(), np.asfortranarray(X[:16]), X[:16].astype(">f8"), frame[:16]):
        net.fit(x, Y[:16], epochs=1)
        plain.fit(X[:16], Y[:16], epochs=1)
    assert_array_equal(named(net), named(plain))
    assert repeats == [True] * 8
    with pytest.raises(ValueError, match="column 0 of X is 'c'"):
        net.fit(frame[["c", "b", "a"]][:16], Y[:16], epochs=1)
    net.fit(X[:16], Y[:16], epochs=1)
    with pytest.raises(ValueError, match="masked"):
        net.fit(np.ma.masked_greater(X[:16], 5), Y[:16], epochs=1)


def test_ids(place, repeats):
    net = place.net([2, 5, 2], encoding=anymlp.Embedding({0: 3}, width=2))
    x = np.c_[LABELS, X[:, 0]]
    net.fit(x, Y, epochs=1, engine="array")
    general = copy.deepcopy(net)
    for wrong in (3, -1, 0.5):
        for each, engine in [(net, "compiled"), (general, "array")]:
            each.fit(x[:16], Y[:16], l2=0.1, epochs=1, engine=engine)
            each.backward(x[:16], Y[:16], solver="adam", engine=engine)
            each.fit(x[:16], Y[:16], l2=0.1, epochs=1, engine=engine)
        with pytest.raises(ValueError, match="row 3, column 0: its ids"):
            net.fit(spoiled(x[:16], wrong), Y[:16], l2=0.1, epochs=1, engine="compiled")
    assert repeats == [False] * 3
    assert_allclose(named(net), named(general))


TABLES = {
    "embedding": (
        anymlp.Embedding({0: 5000, 1: 3}, width=4),
        np.c_[np.arange(400) * 77 % 5000, LABELS],
        "adam",
    ),
    "grid": (anymlp.HashGrid(2, table_size=2**14, finest=256), X[:, :2], anymlp.SGD(0.1, average=True)),
}


@pytest.mark.parametrize("case", TABLES)
def test_steps_on_large_tables_note_their_changes_and_a_refused_one_leaves_none(place, monkeypatch, case):
    encoding, x, solver = TABLES[case]
    net, general = started(place, Y, x=x, encoding=encoding)
    replays, replay = [], journal._replay
    monkeypatch.setattr(journal, "_replay", lambda *given: replays.append(1) or replay(*given))

    def step(net, start, engine="compiled", y=Y, solver=solver):
        net.fit(x[start : start + 8], y[start : start + 8], solver=solver, epochs=1, engine=engine)

    step(net, 0)
    step(general, 0, "array")
    for start in range(8, 120, 8):  # the tables are copied now and then
        step(net, start)
        step(general, start, "array")
        if start == 16:
            early, expected = net._model.latest, named(general)
        if net.backend == "numpy" or start == 48:
            assert_allclose(net.predict(x[:20]), general.predict(x[:20], engine="array"))
    assert len(replays) == (net.backend != "numpy")
    with pytest.raises(ValueError, match="row 3"):
        step(net, 0, y=spoiled(Y, np.nan))
    for name, array in general.to_dict()["tensors"].items():
        assert_allclose(net.to_dict()["tensors"][name], array, atol=1e-12)
    net._model.state = early()
    assert_allclose(named(net), expected, atol=1e-12)


def test_a_step_that_overflows_only_a_large_table_is_refused():
    net = anymlp.MLP([1, 1], encoding=anymlp.Embedding({0: 10_000}, 2), standardize=False, seed=0)
    net.set_weights([[[1e10, 1]]], [[0]])  # Adam squares the gradient
    net.backward([7], [1], solver="adam")
    net.backward([8], [1], solver="adam")
    before = named(net)
    with pytest.raises(anymlp.DivergenceError):
        net.backward(np.array([9]), np.array([1e15]), solver="adam")
    assert_array_equal(named(net), before)


def test_a_prediction_that_a_step_interrupts_is_that_of_a_whole_step(monkeypatch):
    net = anymlp.MLP([3, 5, 2], seed=0)
    net.fit(X, Y, epochs=1, engine="array")
    net.fit(X[:16], Y[:16], epochs=1)
    net.predict(X[:4])
    again = inference.Evaluator.again

    def interrupted(*arguments):
        monkeypatch.undo()
        found = again(*arguments)
        net.fit(X[:16], Y[:16], epochs=1)
        return found * np.nan  # as weights that change in mid-read could give

    monkeypatch.setattr(inference.Evaluator, "again", interrupted)
    assert_array_equal(net.predict(X[:4]), copy.deepcopy(net).predict(X[:4]))


def test_sparse_rows(repeats):
    x = scipy.sparse.random(400, 300, 0.01, "csr", random_state=0)
    net = anymlp.MLP([300, 5, 2], dtype="float64", standardize=False, seed=0)
    dense = copy.deepcopy(net)
    for start in range(0, 48, 16):
        net.fit(x[start : start + 16], Y[:16], epochs=1)
        dense.fit(x[start : start + 16].toarray(), Y[:16], epochs=1, engine="array")
    assert_allclose(named(net), named(dense))
    assert repeats == [True] * 2


def test_a_formula_that_changes_between_steps_counts(monkeypatch, repeats):
    slope, settings = 0.5, {"shift": 0.0}
    activation = anymlp.Activation("own", lambda xp, z: xp.tanh(slope * z))
    losses = [
        anymlp.Loss("by a global", lambda xp, a, y: (a - y) ** 2 * SPREAD / math.pi),
        anymlp.Loss("by a dict", lambda xp, a, y: (a - y - settings["shift"]) ** 2),
    ]
    net = anymlp.MLP([1, 2, 1], activation=activation, dtype="float64", standardize=False, seed=0)
    general = copy.deepcopy(net)

    def step(loss):
        for each, engine in [(net, "compiled"), (general, "array")] * 2:
            each.fit(X[:4, 0], Y[:4, 0], loss=loss, solver=anymlp.SGD(0.1), epochs=1, engine=engine)
        assert_allclose(named(net), named(general))
        assert repeats[-1]

    step(losses[0])
    slope = 2.0
    step(losses[0])
    monkeypatch.setitem(globals(), "SPREAD", 3.0)
    step(losses[0])
    step(losses[1])
    settings["shift"] = 1.0
    step(losses[1])
    repeats.clear()
    for power in (2, 2, 4):
        step(anymlp.Loss("made anew", lambda xp, a, y, power=power: ((a - y) / 50) ** power))
    assert repeats == [True, True, True, False, True]


def test_backward_steps_and_errors_are_those_of_the_general_path(place, repeats):
    net, general = started(place, Y, dtype="float32")
    solver = anymlp.Adam(anymlp.InverseDecay(0.01), max_norm=1, factors={"biases.1": 0})
    for start, array in [(0, np.asarray), (16, np.asarray), (32, place.array)]:
        x, grad = array(X[start : start + 16]), array(Y[:16] / 100)
        ours = net.backward(x, grad, solver=solver)
        assert type(ours) is type(x)
        assert_allclose(
            to_host(ours), to_host(general.backward(x, grad, solver=solver, engine="array")), 1e-3
        )
    assert_allclose(named(net), named(general), atol=1e-6)
    assert repeats == [True] * 2
    for x, grad, error, message in [
        (spoiled(X[:16], np.inf), Y[:16], ValueError, "X has infinity in row 3"),
        (X[:16], spoiled(Y[:16], np.nan), ValueError, "output_gradient has NaN in row 3"),
        (X[:16], Y[:15], ValueError, "15 rows"),
        (X[:16], Y[:16, :1], ValueError, "must have the shape"),
    ]:
        net.backward(X[:16], Y[:16], solver=solver)
        before = net._model.state
        with pytest.raises(error, match=message):
            net.backward(x, grad, solver=solver)
        assert net._model.state is before


def test_steps_go_on_from_any_other_change_and_leave_earlier_copies_alone(repeats):
    net = anymlp.MLP([3, 5, 2], dtype="float64", seed=0)
    net.fit(X, Y, epochs=1, engine="array")
    general, target, solver = copy.deepcopy(net), copy.deepcopy(net), anymlp.Adam(1e-4)
    for step in range(300):  # past the steps whose scalars are worked out together
        solver.rate = 1e-4 if step < 290 else 1e-3 / step
        for each, engine in [(net, "compiled"), (general, "array")]:
            each.fit(X[:16], Y[:16], solver=solver, epochs=1, engine=engine)
            if step == 280:
                each.set_parameters({"biases.0": np.zeros((1, 5))})
        if step == 5:
            target.copy_from(net)
            copied = named(net)
    assert_allclose(named(net), named(general))
    assert_array_equal(named(target), copied)
    assert repeats.count(False) == 1
    assert net.to_dict()["content"] == general.to_dict()["content"]


def test_the_cart_pole_example_learns():
    example = runpy.run_path(ROOT / "examples" / "cart_pole.py")
    lengths = example["train"](example["Agent"](seed=0), seed=0)
    assert np.mean(lengths[:10]) < 40 < 100 < np.mean(lengths[-10:])


@pytest.mark.parametrize("sizes", [[4, 32, 3], [100, 384, 192, 3]], ids=["resident", "replayed"])
@pytest.mark.parametrize("is_on_host", [False, True])
def test_launches_and_waits_on_gpu(cupy, sizes, is_on_host):
    counting = pytest.importorskip("cudasim", reason="needs a simulated GPU, which counts the work").counting
    x = np.random.default_rng(0).standard_normal((128, sizes[0]), np.float32)
    x, labels, y = (each if is_on_host else cupy.asarray(each) for each in (x, LABELS[:128], x[:, :3].copy()))
    net = anymlp.MLP(sizes, output="softmax", backend="cupy")
    classifier, regressor = (
        kind(hidden_layer_sizes=sizes[1:-1], backend="cupy") for kind in (MLPClassifier, MLPRegressor)
    )
    own = anymlp.Loss("own", lambda xp, a, y: (a - y) ** 4)
    for call, most_launches, most_waits in [
        (lambda: net.fit(x, labels, epochs=1), 5, 1),
        (lambda: net.fit(x, labels, loss=own, epochs=1), 5, 1),
        (lambda: net.backward(x, y, solver="adam"), 5 if sizes[0] == 4 else 20, 1 + is_on_host),
        (lambda: classifier.partial_fit(x, LABELS[:128], classes=[0, 1, 2]), 10, 2),
        (lambda: regressor.partial_fit(x, Y[:128]), 10, 2),
    ]:
        for _ in range(3):
            call()
        with counting() as counts:
            call()
        launches = ("kernel_launches", "graph_launches", "library_calls", "device_copies", "memsets")
        assert 0 < sum(counts[name] for name in launches) <= most_launches
        assert counts["synchronisations"] - counts["downloads"] <= most_waits  # a download counts as two
