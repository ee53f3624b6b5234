"""`max_norm` and `factors`, which every gradient solver has."""

import copy
import pickle

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import to_host
from anymlp.training import minibatch
from tests.support import named, parameters

FIRST_LAYER = {"weights.0": 0, "biases.0": 0}


class Plain(anymlp.GradientSolver):
    def update(self, xp, spec, gradient, state, scalars):
        return -scalars["rate"] * gradient, state


def bits(net, names):
    return [to_host(net.parameters[name]).tobytes() for name in names]


def test_each_member_is_clipped_on_its_own(setup):
    # At x = 0.75 and an error of e, the gradient is e (0.75, 1), of length 1.25 e.
    net = setup.from_weights([[[[0]], [[0]]]], [[[1], [0.4]]])
    setup.fit(net, [[0.75]], [0], solver=anymlp.SGD(1, max_norm=1), epochs=1)
    assert_allclose(parameters(net), [-0.6, -0.3, 1 - 0.8, 0], atol=1e-15)


@pytest.mark.parametrize("kind", [anymlp.SGD, Plain])
def test_a_factor_scales_the_step_and_the_decay_and_a_frozen_gradient_is_no_part_of_the_norm(kind):
    net = anymlp.MLP.from_weights([[[2.0]]], [[1.0]])
    solver = kind(0.1, weight_decay=1, max_norm=2, factors={"weights.0": 0.5, "biases.0": 0})
    net.fit([[1]], [0], solver=solver, epochs=1, engine="array")
    assert_allclose(parameters(net), [2 - 0.5 * (0.1 * 2 + 0.1 * 2), 1])


def test_clipped_adam_follows_pytorch(linear):
    torch = pytest.importorskip("torch")
    X, y = linear[0], linear[1][:, None]
    net = anymlp.MLP([3, 5, 1], activation="tanh", dtype="float64", standardize=False, seed=0)
    w0, w1, c0, c1 = theirs = [torch.tensor(a, requires_grad=True) for a in (*net.weights, *net.biases)]
    optimizer = torch.optim.Adam([{"params": [w0], "lr": 0.003}, {"params": [w1, c1]}], 0.03, eps=1e-30)
    for _ in range(10):
        optimizer.zero_grad()
        outputs = torch.tanh(torch.tensor(X) @ w0.T + c0) @ w1.T + c1
        ((outputs - torch.tensor(y)) ** 2 / 2).mean().backward()
        assert torch.nn.utils.clip_grad_norm_([w0, w1, c1], 0.5) > 0.5
        optimizer.step()
    solver = anymlp.Adam(0.03, epsilon=1e-30, max_norm=0.5, factors={"weights.0": 0.1, "biases.0": 0})
    net.fit(X, y, solver=solver, epochs=10)
    assert_allclose(parameters(net), torch.cat([a.detach().ravel() for a in theirs]), atol=1e-6)


def test_a_norm_that_overflows_is_a_divergence():
    net = anymlp.MLP.from_weights([[[1.0]]], [[0.0]], dtype="float32")
    with pytest.raises(anymlp.DivergenceError):
        net.backward([[1e15]], [[1e15]], solver=anymlp.SGD(max_norm=1), engine="array")


def test_frozen_parameters_keep_their_bits(fast_setup, linear):
    X, y, _ = linear
    net = fast_setup.net([3, 6, 6, 1], layer_norm=True, members=2, dtype="float32")
    net.fit(X[:20], y[:20], solver=anymlp.Muon(average=True), epochs=3, engine="array")
    frozen = [*FIRST_LAYER, "gains.0", "weights.1"]
    others = [name for name in net.parameters if name not in frozen]
    before = bits(net, frozen), bits(net, others)
    solver = anymlp.Muon(weight_decay=0.1, average=True, max_norm=1, factors=dict.fromkeys(frozen, 0))
    fast_setup.fit(net, 5 * X + 3, y, solver=solver, l2=0.1, epochs=3, batch_size=16, rescale=True)
    assert bits(net, frozen) == before[0]
    assert not set(bits(net, others)) & set(before[1])


@pytest.mark.parametrize("frozen", [["weights.0"], ["biases.1"], ["weights.2", "biases.2"]])
def test_a_change_of_scaling_spares_frozen_parameters_and_keeps_the_function(linear, frozen):
    X, y, _ = linear
    net = anymlp.MLP([3, 6, 6, 1], dtype="float64", seed=0)
    net.fit(X * [1, 1, 0], y, epochs=101, engine="array")
    before, outputs = bits(net, frozen), net.predict(X, engine="array")
    solver = anymlp.SGD(0, factors=dict.fromkeys(frozen, 0))
    net.fit(5 * X + 3, 9 * y, solver=solver, epochs=1, rescale=True, engine="array")
    assert bits(net, frozen) == before
    assert_allclose(net.predict(X, engine="array"), outputs)


def test_backpropagation_stops_at_the_first_trained_layer(linear):
    calls = []

    class Watched(anymlp.Layer):
        def forward(self, xp, p, x):
            return 2 * x

        def backward(self, xp, p, x, y, grad):
            calls.append(grad)
            return 2 * grad

    net = anymlp.MLP.from_layers(3, [anymlp.Dense(4), Watched(), anymlp.Dense(1)])
    for factors, count in [(FIRST_LAYER, 0), (None, 2)]:
        calls.clear()
        net.fit(*linear[:2], solver=anymlp.Adam(factors=factors), epochs=2, engine="array")
        assert len(calls) == count


def test_a_batch_in_pieces_takes_the_same_steps(monkeypatch, linear):
    whole, pieces = (anymlp.MLP([3, 6, 1], dtype="float64", seed=0) for _ in "ab")
    solver = anymlp.Adam(0.01, max_norm=0.1, average=True, factors={"weights.0": 0, "biases.1": 3})
    whole.fit(*linear[:2], solver=solver, epochs=3, engine="array")
    monkeypatch.setattr(minibatch, "whole_batch_rows", lambda *_: 16)
    pieces.fit(*linear[:2], solver=solver, epochs=3)
    assert_allclose(named(pieces), named(whole))


def test_a_thawed_parameter_starts_with_adams_first_step(linear):
    net = anymlp.MLP([3, 6, 1], activation="tanh", dtype="float64", seed=0)
    net.fit(*linear[:2], solver=anymlp.Adam(factors=FIRST_LAYER), epochs=50, engine="array")
    for each in (pickle.loads(pickle.dumps(net)), net):
        before = each.parameters["weights.0"]
        each.fit(*linear[:2], epochs=1, engine="array")
        assert_allclose(abs(each.parameters["weights.0"] - before), 1e-3, rtol=1e-2)


def test_a_checkpoint_keeps_what_a_callback_has_set(tmp_path, linear):
    def fit(path, stop=None, **settings):
        net = anymlp.MLP([3, 6, 1], seed=0)
        solver = anymlp.Adam(0.01, **{"max_norm": 0.1, "average": True} | settings)

        def callback(history):
            if len(history.loss) == 2:
                solver.max_norm, solver.factors = None, {"weights.0": 0, "weights.1": 2}
                seen.append(bits(net, ["weights.0"]))
            if len(history.loss) == stop:
                raise InterruptedError

        net.fit(*linear[:2], solver=solver, epochs=6, callback=callback, checkpoint=path, engine="array")
        return net

    seen = []
    unbroken = fit(tmp_path / "unbroken")
    assert bits(unbroken, ["weights.0"]) == seen[0]
    with pytest.raises(InterruptedError):
        fit(tmp_path / "broken", stop=4)
    with pytest.raises(ValueError, match="other settings"):
        fit(tmp_path / "broken", max_norm=0.2)
    assert_array_equal(named(fit(tmp_path / "broken")), named(unbroken))


def test_settings_that_change_between_single_steps_count(linear):
    X, y, _ = linear
    net = anymlp.MLP([3, 1], standardize=False, dtype="float64", seed=0)
    plain, solver = copy.deepcopy(net), anymlp.SGD(0.1)
    for settings in [(None, None), (1.0, {"biases.0": 2}), (0.1, {"biases.0": 3}), (0.1, {"biases.0": 0})]:
        solver.max_norm, solver.factors = settings
        for _ in range(2):
            net.fit(X, y, solver=solver, epochs=1)
            plain.fit(X, y, solver=solver, epochs=1, engine="array")
    assert_allclose(named(net), named(plain))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"max_norm": 0}, ValueError, "max_norm must be"),
        ({"factors": ["weights.0"]}, TypeError, "factors must be a dict"),
        ({"factors": {"weights.0": -1}}, ValueError, "the factor of weights.0"),
        ({"factors": {"weight.0": 0}}, ValueError, "one of 'weights.0', 'biases.0', not 'weight.0'"),
        ({"factors": FIRST_LAYER}, ValueError, "freezes every parameter"),
    ],
)
def test_bad_settings(settings, error, message):
    net = anymlp.MLP([1, 1], standardize=False)
    for call in (net.fit, net.backward):
        with pytest.raises(error, match=message):
            call([[1]], [[1]], solver=anymlp.Adam(**settings))
