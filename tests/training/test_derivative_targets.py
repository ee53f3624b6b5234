"""fit(X, y, gradients=dy)."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import anymlp
from anymlp import Activate, Dense
from anymlp.data import dataset, streaming
from anymlp.formulas.activations import ACTIVATIONS
from anymlp.formulas.layers import Logarithm
from anymlp.formulas.least_squares import GradientResiduals
from anymlp.formulas.objective import Examples, GradientScalars, Objective
from anymlp.formulas.scaling import Scaling
from examples import gradients
from tests.formulas.test_layers import EVERYTHING, every_stack
from tests.support import named

STEP = {"solver": anymlp.SGD(1.0), "epochs": 1, "batch_size": None}
FEW = {"solver": anymlp.Adam(0.01), "epochs": 3, "batch_size": 8, "engine": "array"}


def samples(inputs=3, outputs=2, rows=20, seed=0):
    """Sines of random mixtures of the inputs, with their Jacobians."""
    mixing = np.random.default_rng(1).normal(size=(outputs, inputs)) * 2
    X = np.random.default_rng(seed).uniform(-1, 1, (rows, inputs))
    return X, np.sin(X @ mixing.T), np.cos(X @ mixing.T)[..., None] * mixing


def network(inputs=3, outputs=2, **options):
    return anymlp.MLP([inputs, 8, outputs], **{"activation": "tanh", "dtype": "float64", "seed": 0} | options)


def fitted(X, y, dy, net=None, **options):
    net = net or network(X.shape[1], y.shape[1])
    net.fit(X, y, gradients=dy, **FEW | options)
    return net


def documented_loss(a, jacobian, X, y, dy):
    """Half the mean squared error of values and derivatives, as docs/derivatives.md weights them."""
    dx = X.std(axis=0)
    sizes = np.maximum(y.var(axis=0), ((dy * dx) ** 2).sum(axis=2).mean(axis=0))
    return ((a - y) ** 2 / y.var(axis=0) + (((jacobian - dy) * dx) ** 2).sum(axis=2) / sizes).sum() / (
        2 * len(X)
    )


def require_step_down_the_loss(net, X, y, dy, **options):
    """The change of the loss along a random direction must be what one step of SGD says."""
    options = STEP | {"gradients": dy, "engine": "array"} | options
    net.fit(X, y, **options | {"solver": anymlp.SGD(1e-3)})
    start, stepped, random = net.parameters, copy.deepcopy(net), np.random.default_rng(0)
    stepped.fit(X, y, **options)
    gradient = {name: start[name] - array for name, array in stepped.parameters.items()}
    direction = {name: random.normal(size=g.shape) * g.any() for name, g in gradient.items()}

    def loss(step):
        moved = copy.deepcopy(net)
        moved.set_parameters({name: start[name] + step * direction[name] for name in start})
        history = moved.fit(X, y, **options)
        return np.sum(history.member_loss or history.loss) / history.loss_scale

    expected = sum((gradient[name] * direction[name]).sum() for name in start)
    assert_allclose((loss(1e-6) - loss(-1e-6)) / 2e-6, expected, 1e-5)


@every_stack
@pytest.mark.parametrize("members", [None, 2])
def test_the_gradient_through_each_layer(layers, members):
    net = anymlp.MLP.from_layers(3, layers, members=members, dtype="float64", seed=0)
    require_step_down_the_loss(
        net, *samples(3, net.sizes[-1]), sample_weight=np.arange(20), dropout=0.2 * (layers is EVERYTHING)
    )


OWN = anymlp.Activation("own", lambda xp, z: z / xp.sqrt(1 + z * z), lambda xp, z, a: (1 + z * z) ** -1.5)
FOURTH = anymlp.Loss("fourth", lambda xp, a, y: (a - y) ** 4 / 4, lambda xp, a, y: (a - y) ** 3)


@pytest.mark.parametrize("name", [*ACTIVATIONS, OWN, "softmax", "exp"], ids=str)
@pytest.mark.filterwarnings("ignore:.* is piecewise linear")
def test_the_gradient_through_each_activation_and_output(name):
    X, y, dy = samples(2, 3)
    net = network(2, 3, activation="tanh" if name in ("softmax", "exp") else name, output=name)
    require_step_down_the_loss(net, X, np.exp(y) / np.exp(y).sum(axis=1, keepdims=True), dy)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (1, 2), (3, 1), (2, 3)])
@pytest.mark.parametrize(("members", "loss"), [(None, FOURTH), (2, "huber")])
def test_the_gradient_for_each_shape(inputs, outputs, members, loss):
    X, y, dy = samples(inputs, outputs)
    net, weights = network(inputs, outputs, members=members), np.arange(1, 1 + outputs)
    require_step_down_the_loss(net, X, y * 9, dy.squeeze() * 9, loss=loss, target_weight=weights)


def test_a_step_follows_jaxs_gradient_of_the_documented_loss():
    jax = pytest.importorskip("jax")
    X, y, dy = samples()
    X, y, dy = X * 5 + 1, y * 3 - 2, dy * 3 / 5
    net = fitted(X, y, dy)
    start = net.parameters

    def loss(p):
        def predict(x):
            hidden = jax.numpy.tanh((x - X.mean(axis=0)) / X.std(axis=0) @ p["weights.0"] + p["biases.0"][0])
            return (hidden @ p["weights.1"] + p["biases.1"][0]) * y.std(axis=0) + y.mean(axis=0)

        return documented_loss(jax.vmap(predict)(X), jax.vmap(jax.jacobian(predict))(X), X, y, dy)

    value, gradient = jax.jit(jax.value_and_grad(loss))(start)
    assert_allclose(net.fit(X, y, gradients=dy, engine="array", **STEP).loss, [value])
    for name, array in net.parameters.items():
        assert_allclose(start[name] - array, gradient[name], atol=1e-12)


def test_each_backend_and_engine_trains_alike(setup):
    if setup.backend == "jax":
        pytest.skip("JAX compiles each operation of each shape")
    (X, y, dy), layers, members = samples(rows=16), EVERYTHING, 2
    options = {"sample_weight": np.arange(16), "dropout": 0.1}
    expected = anymlp.MLP.from_layers(3, layers, members=members, dtype="float64", seed=0)
    net = setup.from_layers(3, layers, members=members)
    fitted(X, y, dy, expected, **options)
    fitted(X, y, setup.array(dy), net, engine=setup.engine, **options)
    assert_allclose(named(net), named(expected), atol=1e-10)


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 1), (2, 3)])
def test_both_engines_train_alike_from_either_side(fast_setup, inputs, outputs):
    X, y, dy = samples(inputs, outputs)
    net = fitted(X, y, dy, fast_setup.net([inputs, 8, outputs], activation="tanh"), engine=fast_setup.engine)
    assert_allclose(named(net), named(fitted(X, y, dy)), atol=1e-10)


@pytest.mark.parametrize("outputs", [1, 3])
def test_least_squares_sees_the_same_loss(outputs):
    (X, y, dy), random = samples(2, outputs), np.random.default_rng(0)
    net = network(2, outputs, layer_norm=True, standardize=False)
    objective, p = net._objective(None), net._model.state.parameters
    weights = [random.random(shape) for shape in ((20, 1), y.shape, (20, 2 * outputs))]
    batch = Examples(X, y, *weights[:2], None, dy.reshape(20, -1), weights[2])
    residuals = GradientResiduals(objective.architecture, True)

    def flat(arrays):
        return np.concatenate([arrays[name].ravel() for name in objective.architecture.trained])

    rows = residuals.rows(np, p, batch)
    loss, gradient = Objective.value_and_gradient(objective, np, p, batch, Scaling(), GradientScalars(1.0))
    assert_allclose(rows.T @ rows[:, -1], [*flat(gradient), 2 * loss], atol=1e-12)
    path = [{name: array * factor for name, array in p.items()} for factor in (0.9, 1, 1.1)]
    before, middle, after = (residuals.rows(np, each, batch)[:, -1] for each in path)
    expected = rows[:, :-1].T @ (before - 2 * middle + after)
    assert_allclose(flat(residuals.geodesic_rhs(np, path, batch)), expected, atol=1e-12)


@pytest.mark.parametrize("solver", ["muon", "lbfgs", "lm", anymlp.LevenbergMarquardt(evidence=True)], ids=str)
def test_gradients_make_few_samples_go_further(solver):
    (X, y, dy), (fresh, truth, _) = samples(5, 1, 12), samples(5, 1, 200, seed=1)
    options = {"solver": solver, "epochs": 200 if solver == "muon" else 60}
    errors = [
        np.std(fitted(X, y, each, **options).predict(fresh, engine="array") - truth) for each in (dy, None)
    ]
    assert errors[0] < errors[1] * (0.9 if solver == "muon" else 0.5)


def test_levenberg_marquardt_on_each_backend(backend):
    if backend.backend == "jax":
        pytest.skip("JAX compiles each operation of each shape")
    X, y, dy = samples(2, 1)
    net = fitted(X, y, dy, backend.net([2, 8, 1], activation="tanh"), solver="lm")
    assert_allclose(named(net), named(fitted(X, y, dy, solver="lm")), atol=1e-8)


@pytest.mark.parametrize("solver", ["adam", "lm"])
@pytest.mark.parametrize(
    "oddity", [None, "zero derivative", "constant input", "constant output", "flat output"]
)
def test_units_do_not_matter(solver, oddity):
    X, y, dy = samples()
    if oddity == "zero derivative":
        dy[:, :, 1] = 0
    elif oddity == "constant input":
        X[:, 1] = 2
    elif oddity:
        y[:, 0], dy[:, 0] = 0, dy[:, 0] * (oddity == "constant output")
    by_x, by_y = np.array([1e-9, 7, 1e12]), np.array([1e-20, 1e8])
    net = fitted(X * by_x, y * by_y, dy * by_y[:, None] / by_x, solver=solver)
    expected = fitted(X, y, dy, solver=solver).predict(X + 0.1, engine="array")
    assert_allclose(net.predict((X + 0.1) * by_x, engine="array") / by_y, expected, atol=1e-8)


def test_the_balance_needs_no_standardization():
    X, y, dy = samples(3, 1)
    X, y, dy = X * [0.01, 1, 30], y * 4, dy * 4 / [0.01, 1, 30]
    net = network(3, 1, standardize=False)
    expected = documented_loss(net.predict(X, engine="array"), net.jacobian(X, engine="array"), X, y, dy)
    assert_allclose(net.fit(X, y, gradients=dy, engine="array", **STEP).loss, [expected * y.var()])


def test_values_that_are_equal_but_for_rounding_take_their_scale_from_the_slopes():
    x = np.pi * np.arange(3.0)[:, None]
    net = fitted(x, np.sin(x), np.cos(x), solver="lm", epochs=30)
    assert_allclose(net.jacobian(x, engine="array")[:, 0], np.cos(x), atol=1e-6)


def test_a_log_input_is_fitted_as_its_logarithm():
    (u, y, dy), hidden = samples(2, 1), [Dense(4), Activate("tanh"), Dense(1)]
    u = (u - u.mean(axis=0)) / u.std(axis=0)
    X = np.c_[np.exp(5 * u[:, 0]), u[:, 1]]
    options = {"standardize": False, "dtype": "float64", "seed": 0}
    net, plain = (
        anymlp.MLP.from_layers(2, first + hidden, **options) for first in ([Logarithm([0.2, 0])], [])
    )
    net.set_parameters(plain.parameters)
    fitted(X, y, dy[:, 0] * np.c_[0.2 / X[:, 0], np.ones(20)], net)
    assert_allclose(net.predict(X, engine="array"), fitted(u, y, dy, plain).predict(u, engine="array"))


def test_what_has_the_weight_0_is_left_out():
    X, y, dy = samples()
    known = np.random.default_rng(0).random(dy.shape) < 0.6
    expected = named(fitted(X, y, dy, gradient_weight=known))
    for gaps in (np.where(known, dy, np.nan), np.ma.array(dy + 9 * ~known, mask=~known)):
        assert_array_equal(named(fitted(X, y, gaps, gradient_weight=known)), expected)
    assert_allclose(named(fitted(X, y, dy, gradient_weight=0)), named(fitted(X, y, None)), atol=1e-12)
    has_value = known[:, :, 0]
    gaps = np.where(has_value, y, np.nan), np.where(has_value[..., None], dy, np.nan)
    expected = named(fitted(X, y, dy, target_weight=has_value, gradient_weight=known[:, :, :1]))
    assert_array_equal(named(fitted(X, *gaps, target_weight=has_value)), expected)


def test_a_sample_weight_repeats_its_row():
    (X, y, dy), counts = samples(), np.arange(20) % 3
    expected = fitted(*(np.repeat(each, counts, axis=0) for each in (X, y, dy)), batch_size=None)
    assert_allclose(
        named(fitted(X, y, dy, sample_weight=counts, batch_size=None)), named(expected), atol=1e-12
    )


def test_validation_has_the_training_loss():
    (X, y, dy), held = samples(), np.arange(20) >= 15
    options = FEW | {"gradient_weight": [1, 0, 2]}
    by_mask = network().fit(X, y, gradients=dy, validation=held, **options)
    others = {"X": X[held], "y": y[held], "gradients": dy[held]}
    by_name = network().fit(X[~held], y[~held], gradients=dy[~held], validation=others, **options)
    assert_allclose(by_mask.validation_loss, by_name.validation_loss)
    same = {"X": X, "y": y, "gradients": dy}
    history = network().fit(X, y, gradients=dy, validation=same, **options | {"batch_size": None})
    assert_allclose(history.validation_loss[:-1], history.loss[1:])
    net = network()
    on_values = net.fit(X, y, gradients=dy, validation=(X, y), **options).validation_loss[-1]
    assert_allclose(on_values, (((net.predict(X, engine="array") - y) / y.std(axis=0)) ** 2).sum() / 40)


def test_data_as_users_hold_it(tmp_path, monkeypatch):
    X, y, dy = samples()
    options = {"shuffle": False, "gradient_weight": np.arange(20)[:, None, None], "validation": 0.2}
    expected = named(fitted(X, y, dy, **options))
    monkeypatch.setattr(dataset, "_MAX_ELEMENTS_TO_LOAD", 0)
    monkeypatch.setattr(streaming, "_WINDOW_ELEMENTS", {"sequential": 150, "random": 150})
    np.save(tmp_path / "dy.npy", dy)
    with pytest.importorskip("h5py").File(tmp_path / "dy.h5", "w") as file:
        stored = file.create_dataset("dy", data=dy, chunks=(4, 2, 3))
        for held in (dy.tolist(), np.asfortranarray(dy), np.load(tmp_path / "dy.npy", mmap_mode="r"), stored):
            assert_allclose(named(fitted(X, y, held, **options)), expected, atol=1e-12)
    assert_allclose(named(fitted(sparse.csr_array(X), y, dy, **options)), expected, atol=1e-12)


def test_a_checkpoint_knows_its_gradients(tmp_path):
    (X, y, dy), path = samples(), tmp_path / "fit"
    y[:, 0] = 1
    fitted(X, y, dy, checkpoint=path, epochs=2)
    for other in ({"dy": 2 * dy}, {"dy": None}, {"dy": dy, "gradient_weight": 2}):
        with pytest.raises(ValueError, match="other data"):
            fitted(X, y, checkpoint=path, **other)
    assert_array_equal(named(fitted(X, y, dy, checkpoint=path)), named(fitted(X, y, dy)))


def test_one_step_after_another_keeps_the_gradients():
    (X, y, dy), nets = samples(2, 1, 8), {engine: network(2, 1) for engine in ("array", "compiled")}
    for engine, net in nets.items():
        for each in (None, None, dy, dy, None):
            fitted(X, y, each, net, epochs=1, engine=engine)
    assert_allclose(*map(named, nets.values()), atol=1e-12)


def test_the_example_gains_from_its_gradients():
    fit = gradients.fit_on_grid(gradients.gradient(gradients.X))
    assert np.std(fit - gradients.f(gradients.GRID)) < 0.01


def with_entry(value):
    dy = samples()[2]
    dy[4, 1, 2] = value
    return dy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradients": with_entry(np.nan)}, "has NaN in row 4, output 1, input 2: .* gradient_weight 0"),
        ({"gradients": with_entry(1e60)}, "in row 4, output 1, input 2: that overflows float32"),
        ({"gradients": np.ones((20, 3, 2))}, r"shape .* \(20, 2, 3\), not \(20, 3, 2\)"),
        ({"gradients": np.ones((20, 6))}, "must have the shape"),
        ({"gradients": np.ones((20, 2, 3), complex)}, "real numbers"),
        ({"gradients": [[1], [1, 2]]}, "must be numbers"),
        ({"gradients": True}, "must be an array"),
        ({"gradients": None, "gradient_weight": 2}, "gradient_weight needs gradients"),
        ({"gradient_weight": [1, -1, 1]}, r"has -1 at \[1\]"),
        ({"gradient_weight": np.nan}, "must be finite"),
        ({"gradient_weight": 1e50}, "gradient_weight.* overflows float32"),
        ({"gradient_weight": [1, 2]}, "broadcast"),
        ({"y": np.arange(20) % 2}, "Class labels"),
        ({"validation": {"X": np.ones((1, 3)), "y": [0], "dy": 1}}, "as a dict"),
        ({"gradients": None, "validation": {"X": 1, "y": 1, "gradients": 1}}, "the fit has none"),
    ],
)
def test_bad_input_changes_nothing(options, message):
    (X, y, dy), net = samples(), network(output="sigmoid", dtype="float32")
    before = net._model.state
    with pytest.raises((ValueError, TypeError), match=message):
        net.fit(**{"X": X, "y": abs(y), "gradients": dy} | options)
    assert net._model.state is before


def test_columns_in_another_order_are_refused():
    X, y, dy = samples(3, 1)
    with pytest.raises(ValueError, match="order of X"):
        fitted(pd.DataFrame(X, columns=[*"abc"]), y, pd.DataFrame(dy[:, 0], columns=[*"acb"]))


@pytest.mark.parametrize("outputs", [1, 2])
def test_gradients_in_a_validation_tuple_are_pointed_to_the_dict(outputs):
    (X, y, dy), net = samples(3, outputs), anymlp.MLP([3, 4, outputs], activation="tanh", seed=0)
    dy, options = dy.squeeze(), {"epochs": 1, "engine": "array"}
    with pytest.raises(ValueError, match=r"sample_weight must .* validation=dict\(X=X, y=y, gradients=dy\)"):
        net.fit(X, y, gradients=dy, validation=(X, y, dy), **options)
    with pytest.raises(ValueError, match="sample_weight must") as without_gradients:
        net.fit(X, y, validation=(X, y, dy), **options)
    assert "dict" not in str(without_gradients.value)
    assert net.fit(X, y, gradients=dy, validation=(X, y, np.ones(len(X))), **options).validation_loss


@pytest.mark.parametrize(("solver", "epochs", "error"), [("lm", 30, 0.01), (anymlp.Adam(0.02), 400, 0.1)])
@pytest.mark.parametrize("unit", [1, 1e6])
def test_gradients_alone_give_the_function_up_to_a_constant(solver, epochs, error, unit):
    X = np.random.default_rng(0).uniform(-1, 1, (60, 2))
    y, dy, unknown = unit * X.prod(axis=1), unit * X[:, ::-1], np.full(60, np.nan)
    net = anymlp.MLP([2, 8, 1], activation="tanh", dtype="float64", seed=0)
    options = {"gradients": dy, "target_weight": [0], "solver": solver, "epochs": epochs, "engine": "array"}
    for weight in (None, 0):
        with pytest.raises(ValueError, match=r"zero for every row: .* gradient_weight=1"):
            net.fit(X, unknown, gradient_weight=weight, **options)
    net.fit(X, unknown, gradient_weight=1, **options)
    assert np.std(net.predict(X, engine="array")[:, 0] - y) < error * y.std()
