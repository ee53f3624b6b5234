"""Each member must be what it would be alone."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import to_host
from tests.support import flat, parameters, r_squared

FOLDS = np.arange(60)[:, None] % 3 == np.arange(3)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_members_with_their_own_settings_train_as_they_would_alone(setup, linear, reduction):
    X, _, labels = linear
    rates, decays, penalties = [0.1, anymlp.CosineDecay(0.05), lambda step: 0.01], [0, 0.1, 1], [0.1, 0, 0.01]
    weights = np.random.default_rng(0).uniform(size=(60, 3))
    options = {"epochs": 2, "batch_size": 25, "reduction": reduction, "validation": (X, labels)}
    net = setup.net([3, 5, 3], output="softmax", members=3, standardize=False)
    alone = [net.member(k) for k in range(3)]
    solver = anymlp.Adam(rates, weight_decay=decays)
    history = setup.fit(net, X, labels, solver=solver, l2=penalties, sample_weight=weights, **options)
    each = to_host(net.predict_members(X, engine=setup.engine))
    for k, single in enumerate(alone):
        solver = anymlp.Adam(rates[k], weight_decay=decays[k])
        own = setup.fit(
            single, X, labels, solver=solver, l2=penalties[k], sample_weight=weights[:, k], **options
        )
        assert_allclose(parameters(net.member(k)), parameters(single), atol=1e-10)
        assert_allclose(np.array(history.member_loss)[:, k], own.loss)
        assert_allclose(np.array(history.member_validation_loss)[:, k], own.validation_loss)
        assert_allclose(each[k], setup.predict(single, X))
    assert_allclose(setup.predict(net, X), each.mean(axis=0))
    assert history.loss == np.median(history.member_loss, axis=1).tolist()


def test_members_start_apart_and_have_a_leading_axis(backend, linear):
    X, y, _ = linear
    net = backend.net([3, 4, 1], members=2)
    assert_array_equal(parameters(net.member(0)), parameters(backend.net([3, 4, 1])))
    assert (flat(net.member(0).weights) != flat(net.member(-1).weights)).all()
    net.fit(X, y, epochs=1)
    assert [tuple(array.shape) for array in (*net.weights, *net.biases)] == [
        (2, 4, 3),
        (2, 1, 4),
        (2, 4),
        (2, 1),
    ]
    assert_allclose(anymlp.MLP.from_weights(net.weights, net.biases).predict(X), net.predict(X))
    values, by_weights, _ = net.loss_and_gradient(X, y, l2=0.1, reduction="sum")
    value, own, _ = net.member(1).loss_and_gradient(X, y, l2=0.1, reduction="sum")
    assert_allclose([values[1], *by_weights[0][1].flat], [value, *own[0].flat])


def test_members_drop_different_units(setup):
    weights = [np.ones((2, 30, 1)), np.ones((2, 1, 30))]
    net = setup.from_weights(weights, [np.zeros((2, 30)), np.zeros((2, 1))], seed=0)
    setup.fit(net, [[1]], [0], dropout=0.5, epochs=1)
    first, second = to_host(net.weights[0])[:, :, 0] == 1
    assert 5 < np.count_nonzero(first != second) < 25


def test_folds_and_early_stopping_are_each_members_own(fast_setup, linear):
    X, y = linear[0], linear[1] + np.random.default_rng(1).normal(0, 2, 60)
    net = fast_setup.net([3, 30, 1], members=3, standardize=False)
    alone = [net.member(k) for k in range(3)]
    options = {"solver": anymlp.Adam(0.05), "batch_size": None, "patience": 3, "epochs": 300}
    history = fast_setup.fit(net, X, y, validation=FOLDS, **options)
    assert history.stop_reason == "early_stopping"
    assert len(set(history.best_epoch)) > 1
    for k, (single, held) in enumerate(zip(alone, FOLDS.T, strict=True)):
        own = fast_setup.fit(single, X[~held], y[~held], validation=(X[held], y[held]), **options)
        assert history.best_epoch[k] == own.best_epoch
        assert_allclose(parameters(net.member(k)), parameters(single), atol=1e-9)


@pytest.mark.parametrize(
    "solver", [anymlp.SGD([0.1, 1e4, 0.1]), anymlp.Adam([0.03, 1e3, 0.03])], ids=["NaN", "huge"]
)
def test_a_member_that_diverges_spoils_nothing(fast_setup, linear, solver, tmp_path):
    X, y, _ = linear
    net = fast_setup.net([3, 8, 1], members=3, dtype="float32")
    healthy = net.to(fast_setup.backend)
    with pytest.warns(anymlp.DivergenceWarning, match=r"members \[1\]"):
        history = fast_setup.fit(net, X, y, solver=solver, epochs=30, batch_size=20)
    fast_setup.fit(healthy, X, y, solver=type(solver)(solver.rate[0]), epochs=30, batch_size=20)
    assert (history.diverged, net.diverged) == ([1], (1,))
    assert np.isfinite([*parameters(net), *history.loss]).all()
    expected = healthy.predict_members(X)[[0, 2]].mean(axis=0)
    net.save(tmp_path / "model")
    for each in (net, anymlp.load(tmp_path / "model", fast_setup.backend)):
        assert_allclose(fast_setup.predict(each, X), expected, atol=1e-5)
    assert r_squared(expected, y) > 0.95


@pytest.mark.parametrize("rows", [2048, 2400, 4096])
def test_a_runaway_is_found_whatever_the_period_of_the_folds(rows):
    X = np.random.default_rng(0).standard_normal((rows, 3))
    y, folds = np.sin(X[:, 0]) + X[:, 1] * X[:, 2], np.arange(rows)[:, None] % 4 == np.arange(4)
    net, solver = anymlp.MLP([3, 32, 1], members=4, seed=0), anymlp.Adam([100.0, 1e-2, 3e-3, 1e-3])
    with pytest.warns(anymlp.DivergenceWarning, match=r"members \[0\]"):
        net.fit(X, y, solver=solver, validation=folds, epochs=10)
    assert r_squared(net.predict(X), y) > 0.8


def test_a_runaway_is_found_if_it_has_very_few_rows():
    X, weights = np.random.default_rng(0).standard_normal((50_000, 1)), np.ones((50_000, 2))
    weights[2:, 0] = 0
    net, solver = anymlp.MLP([1, 1], members=2, seed=0), anymlp.Adam([1e3, 0.1])
    with pytest.warns(anymlp.DivergenceWarning, match=r"members \[0\]"):
        net.fit(X, X, solver=solver, sample_weight=weights, batch_size=None, epochs=3, engine="array")


def test_many_members_are_checked_in_little_memory():
    X, members = np.random.default_rng(0).standard_normal((500, 3)), 1500
    net, rates = anymlp.MLP([3, 64, 1], members=members, seed=0), np.full(members, 1e-3)
    rates[[0, 700, -1]] = 100
    weights = np.arange(500)[:, None] % 2 == np.arange(members) % 2
    try:
        with pytest.warns(anymlp.DivergenceWarning, match=r"members \[0, 700, 1499\]"):
            net.fit(
                X,
                X[:, 0],
                solver=anymlp.Adam(rates),
                sample_weight=weights,
                epochs=1,
                callback=lambda history: tracemalloc.start(),
            )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 500 * members * 64 * 4 / 2  # half of one layer's values for all rows and members


def test_if_all_members_diverge_the_fit_has(fast_setup, linear):
    with pytest.raises(anymlp.DivergenceError):
        fast_setup.fit(fast_setup.net([3, 8, 1], members=2), *linear[:2], solver=anymlp.SGD([1e4, 1e5]))


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        (3, {"solver": anymlp.Adam([0.1, 0.2])}, "rate has 2 entries, but the network has 3 members"),
        (None, {"l2": [0.1]}, "l2 has 1 entries, but the network has no members"),
        (2, {"validation": FOLDS}, r"a \(60, 2\) array"),
        (2, {"sample_weight": FOLDS}, "or 2 with one for each member"),
        (3, {"validation": FOLDS & [True, False, True]}, "of member 1 sums to 0"),
    ],
)
def test_settings_must_match_the_members(linear, members, options, message):
    with pytest.raises(ValueError, match=message):
        anymlp.MLP([3, 1], members=members).fit(*linear[:2], **options)


def test_input_rates_scale_the_steps_of_each_inputs_weights(setup, linear):
    rates, changes = np.array([[1, 0, 2], [0.5, 1, 0]]), []
    for given in (None, rates):
        net = setup.net([3, 4, 1], members=2, standardize=False)
        before = net.to("numpy").weights
        setup.fit(net, *linear[:2], solver=anymlp.SGD(0.1), epochs=1, input_rates=given)
        changes.append([after - start for after, start in zip(net.to("numpy").weights, before, strict=True)])
    assert_allclose(changes[1][0], changes[0][0] * rates[:, None, :], atol=1e-12)
    assert_allclose(changes[1][1], changes[0][1], atol=1e-12)
    with pytest.raises(ValueError, match=r"shape \(3,\) or \(2, 3\)"):
        net.fit(*linear[:2], input_rates=[1, 1])
