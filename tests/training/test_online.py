"""Calls that come again and again skip their set-up. Nothing but their time may show it."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.training import online
from tests.support import parameters

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (4000, 3)) * [1, 10, 0] + 5
Y = np.c_[X[:, 0] * X[:, 1], X[:, 0]]


@pytest.fixture
def shortcuts(monkeypatch):
    """Whether each attempt at the shortcut took it."""
    taken, again = [], online.OnlineFit.again

    def watched(*arguments):
        history = again(*arguments)
        taken.append(history is not None)
        return history

    monkeypatch.setattr(online.OnlineFit, "again", watched)
    return taken


@pytest.fixture
def net():
    net = anymlp.MLP([3, 8, 2], seed=0)
    net.fit(X[:2000], Y[:2000], epochs=1, engine="array")
    return net


@pytest.mark.parametrize(
    "options",
    [
        lambda step, rows: {},
        lambda step, rows: {"rescale": True},
        lambda step, rows: {
            "solver": anymlp.Adam(0.01 / (1 + step), average=step < 20),
            "l2": 0.1 * (step > 9),
        },
        lambda step, rows: {
            "dropout": 0.2,
            "reduction": "sum",
            "sample_weight": X[rows, 0] if step % 9 else None,
        },
    ],
)
def test_the_shortcut_gives_the_bits_of_a_whole_fit(net, shortcuts, options):
    whole = copy.deepcopy(net)
    for step in range(30):
        rows = slice(2000 + 16 * step, 2016 + 16 * step - step % 3)
        x = X[rows] + [0, 0, step == 25]  # the constant column starts to vary
        ours = net.fit(x, Y[rows], epochs=1, **options(step, rows))
        theirs = whole.fit(x, Y[rows], epochs=1, callback=lambda history: None, **options(step, rows))
        assert ours.loss == theirs.loss
        assert_array_equal(net.predict(X[:2]), whole.predict(X[:2]))
    assert sum(shortcuts) > 15
    assert net.to_dict()["content"] == whole.to_dict()["content"]


def test_bad_input_and_divergence_change_nothing(net, shortcuts):
    solver, x, y = anymlp.SGD(0.01), X[:16], Y[:16]
    for _ in range(2):
        net.fit(x, y, epochs=1, solver=solver)
    before = parameters(net)
    for bad, message in [
        ((x * np.nan, y), "X has NaN"),
        ((x[:, :2], y), "2 columns"),
        ((x, y[:9]), "9 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            net.fit(*bad, epochs=1, solver=solver)
    with pytest.raises(TypeError, match="epochs"):
        net.fit(x, y, epochs=True, solver=solver)
    solver.rate = 1e38
    with pytest.raises(anymlp.DivergenceError):
        net.fit(x, y * 1e3, epochs=1, solver=solver)
    assert shortcuts == [True, False]
    assert_array_equal(parameters(net), before)


def test_an_argument_that_the_shortcut_does_not_know_makes_a_whole_fit(net, shortcuts):
    for _ in range(3):
        net.fit(X[:16], Y[:16], epochs=1, callback=None)
    assert len(net.fit(X[:16], Y[:16], epochs=1, validation=0.5).validation_loss) == 1
    net.fit(X[:16], Y[:16], epochs=1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'clip'"):
        net.fit(X[:16], Y[:16], epochs=1, clip=None)
    assert shortcuts == [True, True]


def test_the_shortcut_keeps_no_reference_to_the_data(shortcuts):
    net = anymlp.MLP([3, 8, 2], standardize=False)
    for _ in range(2):
        x = X[:16].astype(np.float32)
        net.fit(x, Y[:16], epochs=1)
        alive = weakref.ref(x)
        del x
        assert alive() is None
    assert shortcuts == [True]


def test_kept_code_goes_with_its_network_at_once():
    net = anymlp.MLP([3, 8, 2])
    net.fit(X[:16], Y[:16], epochs=1)
    net.predict(X[:1])
    kept = [weakref.ref(scan) for idle in net._model.engines["auto"]._idle.values() for scan in idle]
    gc.disable()
    try:
        del net
        assert [scan() for scan in kept] == [None, None]
    finally:
        gc.enable()


def test_a_streams_statistics_count_every_row_and_a_pickle_holds_none(net):
    inside = X[:2000][::-1]
    for start in range(0, 48, 16):
        net.fit(inside[start : start + 16], Y[:16], epochs=1, rescale=True)
    assert net._model.state.summaries.waiting_rows
    assert inside[47, :2].tobytes() not in pickle.dumps(net)
    tensors, rows = net.to_dict()["tensors"], np.r_[X[:2000], inside[:48]]
    assert_allclose(tensors["summaries.inputs.mean"][0], rows.mean(axis=0))
    assert_allclose(tensors["summaries.targets.deviation"][0], np.r_[Y[:2000], *[Y[:16]] * 3].std(axis=0))


def test_a_stream_that_is_saved_now_and_then_trains_as_an_unbroken_one():
    unbroken, saved = (anymlp.MLP([3, 8, 2], dtype="float64", seed=0) for _ in "ab")
    for step in range(150):
        rows = slice(8 * step, 8 * step + 8)
        for each in (unbroken, saved):
            each.fit(X[rows] * (1 - step / 1000), Y[rows], epochs=1, rescale=True)
        saved = saved if step % 7 else pickle.loads(pickle.dumps(saved))
    assert_allclose(saved.predict(X), unbroken.predict(X), rtol=1e-12)


def test_a_deep_copy_has_layers_of_its_own():
    class Times(anymlp.Layer):
        factor = 2.0

        def forward(self, xp, p, x):
            return self.factor * x

        def backward(self, xp, p, x, y, grad):
            return self.factor * grad

    net = anymlp.MLP.from_layers(3, [anymlp.Dense(2), layer := Times()])
    duplicate, before = copy.deepcopy(net), net.predict(X[:2], engine="array")
    layer.factor = 4.0
    assert_allclose(net.predict(X[:2], engine="array"), 2 * before)
    assert_allclose(duplicate.predict(X[:2], engine="array"), before)


def test_a_repeated_prediction_keeps_its_checks(net):
    expected = net.predict(X[:4], engine="array")
    for _ in range(2):
        for rows in (X[:4], X[:1], X[0], X[:4:2], X[:4].astype(">f8"), np.asfortranarray(X[:4])):
            found = net.predict(rows)
            assert_allclose(found[0], expected[0], rtol=1e-5)
            assert found.shape == (len(np.atleast_2d(rows)), 2)
        for bad, message in [(X[:1] * np.inf, "infinity"), (X[:4, :2], "2 columns"), (X[:0], "no rows")]:
            with pytest.raises(ValueError, match=message):
                net.predict(bad)
