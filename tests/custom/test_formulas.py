"""Nothing is guessed about a user's activation or loss."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.custom.tracing import mixes_rows, trace
from anymlp.sklearn import MLPRegressor
from tests.support import parameters


def weighted_squares(weight):
    """Its rows count `weight(xp, y)` times."""
    return anymlp.Loss(
        "weighted",
        lambda xp, a, y: weight(xp, y) * (a - y) ** 2 / 2,
        lambda xp, a, y: weight(xp, y) * (a - y),
    )


def own_huber(delta):
    def gradient(xp, a, y):
        return xp.clip(a - y, -delta(), delta())

    return anymlp.Loss(
        "mine", lambda xp, a, y: gradient(xp, a, y) * (a - y - gradient(xp, a, y) / 2), gradient
    )


def clipped(limit):
    return anymlp.Activation(
        "clip", lambda xp, z: xp.clip(z, 0.0, limit()), lambda xp, z, a: (z > 0) & (z < limit())
    )


@pytest.mark.parametrize("output", ["identity", "exp"])
@pytest.mark.parametrize("solver", [anymlp.SGD(0.1), anymlp.LBFGS()], ids=["steps", "search"])
def test_a_loss_gets_the_users_units(fast_setup, output, solver):
    X, y = np.zeros(100), np.tile([50.0, 150.0], 50)
    net = fast_setup.net([1, 1], output=output)
    loss = weighted_squares(lambda xp, y: 1 + 8 * xp.astype(y > 100, y.dtype))
    history = fast_setup.fit(net, X, y, loss=loss, solver=solver)
    assert net.predict([0]).item() == pytest.approx(140, abs=0.05)
    assert history.loss[-1] == pytest.approx((90**2 + 9 * 10**2) / 4, rel=1e-4)


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-9), (0, 1e9), (1e6, 0.01)])
@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_an_own_loss_trains_alike_in_any_unit(linear, offset, unit, solver):
    X, y, _ = linear
    plain, net = (anymlp.MLP([3, 8, 1], activation="tanh", seed=0) for _ in range(2))
    plain.fit(X, y, solver=solver, epochs=5, l2=0.01)
    net.fit(X, offset + unit * y, loss=weighted_squares(lambda xp, y: 1.0), solver=solver, epochs=5, l2=0.01)
    assert_allclose((net.predict(X) - offset) / unit, plain.predict(X), atol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_an_estimator_stops_at_the_same_epoch_in_any_unit(linear, solver):
    losses = ("squared_error", weighted_squares(lambda xp, y: 1.0))
    options = {"hidden_layer_sizes": (), "solver": solver, "learning_rate_init": 0.05, "random_state": 0}
    plain, own = (MLPRegressor(loss, **options).fit(linear[0], 1e-3 * linear[1]).n_iter_ for loss in losses)
    assert 3 < plain == own < 200


def test_a_bounded_loss_is_not_taken_for_flat(linear):
    def bell(xp, a, y):
        return xp.exp(-((a - y) ** 2))

    loss = anymlp.Loss(
        "bounded", lambda xp, a, y: 1 - bell(xp, a, y), lambda xp, a, y: 2 * (a - y) * bell(xp, a, y)
    )
    net = anymlp.MLP([3, 8, 1], seed=0)
    first, last = net.weights  # larger, so that some outputs start near a target
    net = anymlp.MLP.from_weights([first, 12 * last], net.biases, standardize=True, seed=0)
    history = net.fit(linear[0], np.tile([20, -20], 30), loss=loss)
    assert history.loss[-1] < history.loss[0]
    assert 1 < history.loss_scale < 20


def test_a_fit_resumes_after_a_callback_has_changed_its_activation(linear, tmp_path):
    def fit(epochs):
        limit = [1.0]
        net = anymlp.MLP([3, 4, 1], activation=clipped(lambda: limit[0]), seed=0)
        options = {
            "callback": lambda _: limit.insert(0, 2.0),
            "checkpoint": tmp_path / "run",
            "engine": "array",
        }
        return net.fit(*linear[:2], epochs=epochs, **options).loss

    assert fit(2) == fit(3)[:2]


def test_the_scale_of_an_own_loss_is_saved_and_does_not_follow_each_batch(linear):
    X, y = np.tile(linear[0], (2, 1)), np.tile(linear[1], 2)
    results = []
    for loss in ("squared_error", weighted_squares(lambda xp, y: 1.0)):
        net = anymlp.MLP([3, 1], dtype="float64", seed=0)
        for rows in (slice(None), slice(0, 1), slice(1, 2)):
            net = pickle.loads(pickle.dumps(net))
            net.fit(X[rows], y[rows], loss=loss, solver="sgd", epochs=1, engine="array")
        results.append(parameters(net))
    assert_allclose(*results)


BY_ROW = {
    "axis 1": lambda xp, e: xp.mean(e, axis=1),
    "axis -1": lambda xp, e: xp.mean(e, axis=-1, keepdims=True),
    "columns": lambda xp, e: (e[:, 0] + e[:, 1]) / 2,
    "shape": lambda xp, e: e / e.shape[1],
}


@pytest.mark.parametrize("name", BY_ROW)
def test_with_members_a_loss_sees_rows_and_outputs(fast_setup, linear, name):
    X, y = linear[0], linear[0][:, :2]
    loss = anymlp.Loss("mean", lambda xp, a, y: BY_ROW[name](xp, (a - y) ** 2), lambda xp, a, y: a - y)
    net = fast_setup.net([3, 2], members=2)
    history = net.fit(X, y, loss=loss, solver=anymlp.SGD(0), epochs=1)
    assert_allclose(history.member_loss[0], ((net.predict_members(X) - y) ** 2).mean(axis=(1, 2)))
    assert (history.engine == "compiled") == (name in ("axis -1", "shape"))


def test_with_members_an_activation_sees_rows_and_units(linear):
    def slopes(xp, z):
        return xp.astype(xp.arange(z.shape[1]), z.dtype)

    ramp = anymlp.Activation("ramp", lambda xp, z: z * slopes(xp, z), lambda xp, z, a: z * 0 + slopes(xp, z))
    net, X = anymlp.MLP([3, 4, 1], activation=ramp, members=2), linear[0][:5]
    assert_allclose(net.predict_members(X)[1], net.member(1).predict(X), rtol=1e-5)


@pytest.mark.parametrize("engine", ["compiled", "array"])
def test_a_loss_that_combines_rows_is_never_given_part_of_a_batch(engine):
    def total(xp, e):
        return e * 0 + xp.sum(e, axis=0, keepdims=True)

    formulas = lambda xp, a, y: total(xp, a - y) ** 2, lambda xp, a, y: total(xp, a - y)
    loss = anymlp.Loss("total", *formulas, exact=False)
    X, net = np.ones(100_000), anymlp.MLP([1, 100, 1], standardize=False, dtype="float64", seed=0)
    options = {"loss": loss, "solver": anymlp.SGD(0), "epochs": 1, "engine": engine}
    for more in ({"batch_size": None}, {"validation": 0.5}, {"solver": "lbfgs"}):
        with pytest.raises(ValueError, match="'total' combines rows"):
            net.fit(X, X, **options | more)
    history = net.fit(X, X, batch_size=5000, **options)
    assert history.loss[0] == pytest.approx((5000 * (net.predict([1]).item() - 1)) ** 2)


@pytest.mark.parametrize(
    ("formula", "mixes"),
    [
        (lambda xp, e: e - xp.mean(e), True),
        (lambda xp, e: e - e.mean(axis=0), True),
        (lambda xp, e: e - np.max(e, axis=0), True),
        (lambda xp, e: xp.cumulative_sum(e, axis=0), True),
        (lambda xp, e: e - e[:1], True),
        (lambda xp, e: e @ e.T @ e, True),
        (lambda xp, e: xp.cumulative_sum(e, axis=1), False),
        (lambda xp, e: e - xp.sum(e, axis=1)[:, None], False),
        (lambda xp, e: xp.where(e > 0, e, xp.zeros(e.shape)) @ np.eye(3), False),
    ],
)
def test_which_formulas_combine_rows(formula, mixes):
    assert trace(formula, (2, 3))
    assert mixes_rows(formula, [3]) == mixes


def test_constants_that_a_callback_changes_count_on_both_engines(linear):
    def outcome(engine, factor):
        constant = [1.0]
        net = anymlp.MLP([3, 4, 1], activation=clipped(lambda: constant[0]), dtype="float64", seed=0)
        history = net.fit(
            *linear[:2],
            loss=own_huber(lambda: constant[0]),
            callback=lambda _: constant.append(constant.pop() * factor),
            validation=0.2,
            epochs=2,
            engine=engine,
        )
        first = net.predict(linear[0], engine=engine)
        constant[0] = 9.0
        return [
            *history.loss,
            *history.validation_loss,
            *first.flat,
            *net.predict(linear[0], engine=engine).flat,
        ]

    changed = outcome("array", 0.5)
    assert_allclose(outcome("compiled", 0.5), changed)
    assert changed[1] != pytest.approx(outcome("array", 1)[1])


SLOPE = 1.0


def test_a_prediction_follows_a_global_constant(monkeypatch):
    sloped = anymlp.Activation("sloped", lambda xp, z: SLOPE * z, lambda xp, z, a: SLOPE)
    net = anymlp.MLP.from_weights([[[1]]], [[0]], output=sloped)
    assert net.predict([3]) == 3
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    assert net.predict([3]) == 6


def test_another_constant_makes_another_function(linear, tmp_path):
    def fit(delta, limit):
        net = anymlp.MLP([3, 4, 1], activation=clipped(lambda: limit), seed=0)
        return net.fit(*linear[:2], loss=own_huber(lambda: delta), epochs=1, checkpoint=tmp_path / "run")

    assert fit(2, 10).loss == fit(2.0, 10.0).loss
    with pytest.raises(ValueError, match="other settings: loss was"):
        fit(5, 10)
    with pytest.raises(ValueError, match="activation formulas was"):
        fit(2, 20)
    with pytest.raises(ValueError, match="is another function"):
        anymlp.load(tmp_path / "run", activations=[clipped(lambda: 20)])
    assert anymlp.load(tmp_path / "run", activations=[clipped(lambda: 10)]).activations == ("clip",)


def test_a_function_that_cannot_be_traced_is_known_by_its_values(tmp_path):
    def opaque(limit):
        return anymlp.Activation("clip", lambda xp, z: np.asarray(z).clip(0, limit), lambda xp, z, a: 1.0)

    anymlp.MLP([1, 2, 1], activation=opaque(10)).save(tmp_path / "net")
    assert anymlp.load(tmp_path / "net", activations=[opaque(20), opaque(10)]).activations == ("clip",)
    with pytest.raises(ValueError, match="is another function"):
        anymlp.load(tmp_path / "net", activations=[opaque(20)])


def test_the_digest_of_a_formula_is_fixed_for_good():
    """Saved files hold digests. This one is worked out by hand."""
    from hashlib import sha256

    def digest(text):
        return sha256(text.encode()).hexdigest()[:32]

    total = digest(f"sum({digest('multiply(0.333333333333, input 0)')}, axis=-1, keepdims=1)")
    expected = digest(digest(f"astype({total}, float64)"))

    def formula(xp, z):
        return xp.astype(xp.sum(1 / 3 * z, keepdims=True, axis=-1), z.dtype, copy=False)

    assert trace(formula, (2, 3)).digest == expected


def test_an_activations_settings_are_kept_compared_and_shown(linear):
    X = linear[0]
    net = anymlp.MLP([3, 4, 4, 1], activation=[anymlp.leaky_relu(0.5), "tanh"], output=anymlp.sigmoid(0.5))
    names = pickle.loads(pickle.dumps(net.activations))
    twin = anymlp.MLP.from_weights(net.weights, net.biases, activation=names, output=net.output)
    assert_array_equal(twin.predict(X), net.predict(X))
    assert "activation=[leaky_relu(slope=0.5), 'tanh'], output=sigmoid(threshold=0.5)," in repr(twin)
    assert twin.activations == net.activations == ("leaky_relu", "tanh")
    assert net.activations != anymlp.MLP([3, 4, 4, 1], activation=["leaky_relu", "tanh"]).activations
    assert anymlp.huber(2) == anymlp.huber(2.0) != anymlp.huber(3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("make", [anymlp.leaky_relu, lambda limit: clipped(lambda: limit)])
def test_a_warm_start_refuses_another_setting(linear, make):
    model = MLPRegressor(activation=make(0.5), warm_start=True, max_iter=1, engine="array").fit(*linear[:2])
    assert len(model.set_params(activation=make(0.5)).fit(*linear[:2]).loss_curve_) == 2
    with pytest.raises(ValueError, match="another activation"):
        model.set_params(activation=make(0.1)).fit(*linear[:2])
