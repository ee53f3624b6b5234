"""Histories as plots and tables, and the keywords and names that several calls share."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import to_host
from tests.conftest import make_setup
from tests.support import ROOT, Setup, named

ARRAY = Setup("numpy", None, "array")


@pytest.fixture
def history(linear):
    return ARRAY.fit(ARRAY.net([3, 1], members=2), *linear[:2], epochs=3, validation=0.2)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_history_makes_a_frame(history, library):
    frame = pytest.importorskip(library).DataFrame(history)
    assert list(frame.columns)[:5] == ["epoch", "loss", "validation_loss", "member_0_loss", "member_1_loss"]
    expected = [
        range(3),
        history.loss,
        history.validation_loss,
        history.member_loss,
        history.member_validation_loss,
    ]
    assert_array_equal(frame.to_numpy(), np.column_stack(expected))


def test_a_history_plots_its_curves(history):
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    ax = history.plot()
    curves = [history.loss, *np.transpose(history.member_loss), history.validation_loss]
    assert_array_equal([line.get_ydata() for line in ax.lines[:4]], curves)
    assert ax.get_yscale() == "log"
    ax.clear()
    assert anymlp.History([1.0, -1.0], best_epoch=1).plot(ax) is ax
    assert [text.get_text() for text in ax.get_legend().texts] == ["training", "best epoch"]
    assert ax.get_yscale() == "linear"
    pyplot.close(ax.figure)


def test_a_plot_without_matplotlib_names_the_extra(history, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        history.plot()


def test_a_schedule_is_a_function_of_the_step():
    assert anymlp.StepDecay(1, every=2, factor=0.5)(5) == 0.25
    assert_allclose(anymlp.CosineDecay(1)([0, 5, 10], total=10), [1, 0.5, 0], atol=1e-15)
    for schedule in (anymlp.CosineDecay(1), anymlp.ExponentialDecay(1, 0.1)):
        with pytest.raises(ValueError, match="total number of steps"):
            schedule(3)


class Line(anymlp.Schedule):
    def rates(self, steps, total):
        return self.rate * (1 - 2 * steps / total)


def test_a_schedule_of_yours_gets_the_length_of_the_fit_and_cannot_turn_negative(linear):
    own, function = (ARRAY.net([3, 1]) for _ in "ab")
    ARRAY.fit(own, *linear[:2], solver=anymlp.SGD(Line(0.1)), epochs=2)
    ARRAY.fit(function, *linear[:2], solver=anymlp.SGD([0.1, 0.0].__getitem__), epochs=2)
    assert_array_equal(named(own), named(function))
    with pytest.raises(ValueError, match="the rate at step 2"):
        ARRAY.fit(own, *linear[:2], solver=anymlp.SGD(Line(0.1)), epochs=3)


def test_backward_follows_a_schedule_as_a_fit_does(linear):
    X, y, _ = linear
    solver = anymlp.Adam(anymlp.StepDecay(0.1, every=2))
    fitted, stepped = (ARRAY.net([3, 4, 1], standardize=False) for _ in "ab")
    ARRAY.fit(fitted, X, y, solver=solver, epochs=5)
    for _ in range(5):
        stepped.backward(X, (ARRAY.predict(stepped, X) - y[:, None]) / 60, solver=solver, engine="array")
    assert_allclose(named(stepped), named(fitted), atol=1e-12)
    with pytest.raises(ValueError, match="total number of steps"):
        stepped.backward(X, y[:, None], solver=anymlp.Adam(anymlp.CosineDecay(0.1)), engine="array")


def test_backward_passes_through_the_average_of_members(fast_setup, linear):
    X, net = linear[0], fast_setup.net([3, 4, 3], members=2, output="softmax")
    expected = np.einsum("ro,roi->ri", X, net.jacobian(X, engine="array"))
    assert_allclose(net.backward(X, X, engine=fast_setup.engine), expected, atol=1e-12)


@pytest.mark.parametrize("call", ["backward", "loss_and_gradient", "parameter_gradients", "trace"])
def test_each_call_takes_an_engine(linear, call):
    net = anymlp.MLP([3, 1], backend=pytest.importorskip("array_api_strict"))
    with pytest.raises(ValueError, match="no compiled engine"):
        getattr(net, call)(linear[0], linear[1][:, None], engine="compiled")


@pytest.mark.parametrize(
    ("name", "solver"),
    {
        "adam": anymlp.Adam,
        "sgd": anymlp.SGD,
        "muon": anymlp.Muon,
        "lbfgs": anymlp.LBFGS,
        "lm": anymlp.LevenbergMarquardt,
    }.items(),
)
def test_a_solver_has_a_name(linear, name, solver):
    first, second = (
        ARRAY.fit(ARRAY.net([3, 2, 1]), *linear[:2], solver=each, epochs=2) for each in (name, solver())
    )
    assert first.loss == second.loss


def test_validation_takes_a_list_of_booleans_and_0(linear):
    def curves(validation):
        return list(ARRAY.fit(ARRAY.net([3, 1]), *linear[:2], epochs=2, validation=validation))

    held = np.arange(60) < 20
    assert curves(held.tolist()) == curves(held) != curves(None) == curves(0.0)


def test_from_weights_takes_a_place_and_a_scaling(request):
    backend = make_setup(request.config, "strict", "array")
    scales = {"input_scale": ([1, 2], [2, 4]), "target_scale": ([10], [3])}
    place = {"backend": backend.backend, "device": backend.device, "dtype": "float32", "tf32": True}
    net = anymlp.MLP.from_weights([[[2.0, -1.0]]], [[0.5]], **scales, **place)
    assert (net.backend, net.dtype, net.tf32) == (backend.place.name, "float32", True)
    assert_allclose(backend.predict(net, [[5, 6]]), [[(2 * 2 - 1 + 0.5) * 3 + 10]])
    assert_allclose(to_host(net.weights[0]), [[3, -0.75]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_scale": ([0], [0])}, "deviation of input_scale"),
        ({"input_scale": ([0, 0], [1, 1])}, "shape"),
        ({"input_scale": 3}, "pair"),
        ({"target_scale": ([0], [1]), "output": "sigmoid"}, "identity"),
        ({"input_scale": ([0], [1]), "standardize": True}, "leave out"),
    ],
)
def test_from_weights_refuses_a_wrong_scaling(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        anymlp.MLP.from_weights([[[2.0]]], [[0.5]], **options)


def test_weights_can_be_a_start_in_scaled_units(linear):
    X, y = linear[0] * 5 + 3, linear[1] * 7 + 1
    net = anymlp.MLP.from_weights([[[1.0, 0, 0]]], [[0.0]], standardize=True)
    ARRAY.fit(net, X, y, solver=anymlp.SGD(0), epochs=1)
    assert_allclose(
        ARRAY.predict(net, X)[:, 0], (X[:, 0] - X[:, 0].mean()) / X[:, 0].std() * y.std() + y.mean()
    )


def test_another_dtype_trains_on_from_the_optimizer_state(linear):
    wide, solver = ARRAY.net([3, 4, 1]), anymlp.Adam(0.05, average=True)
    ARRAY.fit(wide, *linear[:2], solver=solver, epochs=3)
    narrow = anymlp.MLP.from_dict(wide.to(dtype="float32").to_dict())
    for net in (wide, narrow):
        ARRAY.fit(net, *linear[:2], solver=solver, epochs=3)
    assert named(narrow).dtype == np.float32
    assert_allclose(named(narrow), named(wide), atol=1e-5)
    wide.set_parameters({"biases.1": [[1e50]]})
    with pytest.raises(ValueError, match="overflow float32"):
        wide.to(dtype="float32")


def test_load_opens_a_table_model():
    pytest.importorskip("sklearn")
    from anymlp.sklearn import TabularClassifier

    path = ROOT / "tests/files/version-2/table-classifier.safetensors"
    model = anymlp.load(path)
    assert type(model) is TabularClassifier
    assert_array_equal(model.classes_, TabularClassifier.load(path).classes_)
