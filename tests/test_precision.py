"""Which matmuls `tf32` and `bf16` allow to round, on any device."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import engines
from tests.support import parameters

X = np.random.default_rng(0).standard_normal((40, 20), np.float32)


@pytest.fixture
def rounded(monkeypatch):
    """Collects the matmuls that may round, each as its precision and the two fixed lengths of a layer."""
    found, make = set(), engines.make_executable

    def collect(graph, backend):
        for node in graph.nodes:
            if node.op == "matmul" and node.detail:
                lengths = (*node.shape[-2:], graph.nodes[node.args[0]].shape[-1])
                found.add((node.detail, *sorted(n for n in lengths if isinstance(n, int))))
        return make(graph, backend)

    monkeypatch.setattr(engines, "make_executable", collect)
    return found


@pytest.mark.parametrize(("options", "precision"), [({"tf32": True}, "tf32"), ({"bf16": True}, "bf16")])
def test_muons_iterations_fouriers_angles_and_plain_sums_stay_exact(rounded, options, precision):
    net = anymlp.MLP([20, 24, 17], encoding=anymlp.Fourier(9), layer_norm=True, **options)
    net.fit(X, X[:, :17], solver="muon", epochs=1, l2=0.1)
    net.jacobian(X)
    assert rounded == {(precision, 18, 24), (precision, 17, 24)}


def test_a_layer_of_few_inputs_stays_exact_in_fits_to_gradients_too(rounded):
    net = anymlp.MLP([15, 32, 16, 1], activation="tanh", bf16=True, tf32=True)
    net.fit(X[:, :15], X[:, 0], gradients=X[:, :15], epochs=1)
    assert rounded == {("bf16", 16, 32), ("bf16", 1, 16)}


@pytest.mark.parametrize(
    ("network", "options"),
    [({}, {}), ({"bf16": True, "dtype": "float64"}, {}), ({"bf16": True}, {"solver": "lbfgs"})],
    ids=["default", "float64", "a search solver"],
)
def test_nothing_rounds(rounded, network, options):
    assert anymlp.MLP([20, 24, 1], **network).fit(X, X[:, 0], epochs=1, **options).engine == "compiled"
    assert not rounded


def test_the_option_can_be_set_and_goes_with_every_copy(rounded, tmp_path):
    net = anymlp.MLP([20, 3], members=2)
    net.predict(X)
    net.bf16 = True
    net.predict(X)
    assert rounded == {("bf16", 3, 20)}
    net.save(tmp_path / "net")
    copies = [anymlp.load(tmp_path / "net"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    copies += [net.to(), net.member(0), anymlp.MLP.from_weights(net.weights, net.biases, bf16=True)]
    copies += [anymlp.MLP.from_layers(20, net.layers, bf16=True)]
    assert [(each.bf16, each.tf32, each.dtype) for each in copies] == [(True, False, "float32")] * 7
    with pytest.raises(TypeError, match="bf16 must be True or False"):
        net.bf16 = "yes"


def test_a_callback_cannot_change_it():
    net = anymlp.MLP([20, 1], bf16=True)
    with pytest.raises(ValueError, match="callback cannot change bf16"):
        net.fit(X, X[:, 0], callback=lambda _: setattr(net, "bf16", False), engine="array")


def test_a_checkpoint_keeps_its_precision(tmp_path):
    anymlp.MLP([20, 1], seed=0).fit(X, X[:, 0], epochs=1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="differs in its bf16"):
        anymlp.MLP([20, 1], seed=0, bf16=True).fit(X, X[:, 0], epochs=2, checkpoint=tmp_path / "run")


def test_the_array_engine_and_the_exports_are_exact(tmp_path):
    found = []
    for allowed in (False, True):
        net = anymlp.MLP([20, 24, 1], bf16=allowed, seed=0)
        net.fit(X, X[:, 0], epochs=1, engine="array")
        net.to_c(tmp_path / "net.c")
        found.append((parameters(net), (tmp_path / "net.c").read_text()))
    assert_array_equal(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1e-40), (1, 1e-50), (1e20, 1e-25)])
def test_results_too_small_for_float32_come_as_float64(fast_setup, linear, x_unit, y_unit):
    X, y, engine = linear[0], linear[1], fast_setup.engine
    usual, tiny = (fast_setup.net([3, 8, 1], activation="tanh", dtype="float32") for _ in "ab")
    fast_setup.fit(usual, X, y, epochs=3)
    fast_setup.fit(tiny, X * x_unit, y * y_unit, epochs=3)
    for order, name in enumerate(["predict", "jacobian", "hessian"]):
        found = getattr(tiny, name)(X * x_unit, engine=engine).astype(float) * x_unit**order / y_unit
        assert_allclose(found, getattr(usual, name)(X, engine="array"), atol=1e-4)
    assert_allclose(
        tiny.to("numpy").weights[1].astype(float) / y_unit, usual.to("numpy").weights[1], atol=1e-4
    )
    with pytest.raises(ValueError, match="too small for float32"):
        tiny.backward(X * x_unit, np.ones((60, 1)), engine=engine)
