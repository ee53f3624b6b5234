import copy
import pickle
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import trees
from anymlp.backends import to_host
from tests.support import flat, parameters, python_command, r_squared


def test_it_learns_by_default(fast_setup, linear):
    X, y, labels = linear
    regressor = fast_setup.net([3, 32, 1], dtype="float32")
    history = fast_setup.fit(regressor, X, y, batch_size=10)
    assert r_squared(fast_setup.predict(regressor, X), y) > 0.95
    assert (len(history.loss), history.validation_loss, history.stop_reason) == (100, [], "epochs")
    classifier = fast_setup.net([3, 32, 3], output="softmax", dtype="float32")
    fast_setup.fit(classifier, X, labels, batch_size=10)
    assert np.mean(fast_setup.predict(classifier, X).argmax(axis=1) == labels) > 0.8


def test_weights_count_at_batch_size_one(fast_setup):
    net = fast_setup.from_weights([[[0]]], [[0]])
    solver = anymlp.SGD(anymlp.CosineDecay(0.05))
    fast_setup.fit(net, [0, 0], [0, 101], sample_weight=[100, 1], batch_size=1, solver=solver, epochs=300)
    assert parameters(net)[1] == pytest.approx(1, abs=0.05)


def test_a_batch_whose_weights_are_all_zero_changes_nothing(setup):
    net = setup.from_weights([[[0]]], [[0]])
    options = {"batch_size": 2, "shuffle": False, "solver": anymlp.SGD(0.25), "epochs": 1}
    history = setup.fit(net, [0, 0, 0, 0], [9, 9, 1, 1], sample_weight=[0, 0, 5, 5], **options)
    assert parameters(net)[1] == pytest.approx(0.5)  # each weight is twice the mean
    assert history.loss == [pytest.approx(0.5)]


def test_whole_weights_equal_repeated_rows(setup, linear):
    X, y, _ = linear
    counts = np.arange(60) % 4
    weighted, repeated = setup.net([3, 4, 1]), setup.net([3, 4, 1])
    setup.fit(weighted, X, y, sample_weight=counts, batch_size=None, epochs=3)
    setup.fit(repeated, X.repeat(counts, axis=0), y.repeat(counts), batch_size=None, epochs=3)
    assert_allclose(parameters(weighted), parameters(repeated), atol=1e-10)


def test_divergence_names_the_cause_and_keeps_finite_weights(setup, linear):
    X, y, _ = linear
    net, kept = setup.net([3, 8, 1], dtype="float32"), []
    with pytest.raises(anymlp.DivergenceError, match=r"rate 30\b.*scaling") as raised:
        setup.fit(net, X, y, solver=anymlp.SGD(30), callback=lambda _: kept.append(parameters(net)))
    assert f"epoch {len(kept) + 1}:" in str(raised.value)
    assert len(raised.value.history.loss) == len(kept)
    assert_array_equal(parameters(net), kept[-1])


def test_no_subnormal_weights_or_moments(fast_setup, linear):
    X, y, _ = linear
    net = fast_setup.net([4, 16, 1], dtype="float32")
    fast_setup.fit(net, np.c_[X, np.zeros(60)], y, epochs=400, batch_size=10, l2=1e-2)
    values = abs(flat(trees.leaves((net._model.state.parameters, net._model.state.solver.by_parameter))))
    assert values.min() < 1e-30  # the column's weights have decayed as far as they can
    assert not ((values > 0) & (values < np.finfo(np.float32).smallest_normal)).any()


@pytest.mark.parametrize(
    "between", [lambda net: net, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))]
)
def test_short_fits_equal_one_long_fit(setup, linear, between):
    X, y, _ = linear
    options = {"batch_size": 25, "dropout": 0.2, "validation": 0.2}
    whole, pieces = setup.net([3, 8, 1]), setup.net([3, 8, 1])
    losses = setup.fit(whole, X, y, epochs=4, **options).loss
    for loss in losses:
        pieces = between(pieces)
        assert setup.fit(pieces, X, y, epochs=1, **options).loss == [loss]
    assert_array_equal(parameters(pieces), parameters(whole))
    assert (pieces.backend, pieces.device) == (whole.backend, whole.device)


def test_a_copy_shares_no_memory(linear):
    net = anymlp.MLP([3, 4, 1])
    net.fit(*linear[:2], epochs=1)
    for twin in (copy.deepcopy(net), net.to("numpy")):
        ours, theirs = (
            trees.leaves((n._model.state.parameters, n._model.state.solver.by_parameter)) for n in (net, twin)
        )
        assert not any(np.shares_memory(a, b) for a, b in zip(ours, theirs, strict=True))


def test_a_new_rate_applies_and_the_moments_stay(setup, linear):
    X, y, _ = linear
    scheduled, continued = setup.net([3, 4, 1]), setup.net([3, 4, 1])
    setup.fit(scheduled, X, y, solver=anymlp.Adam(lambda step: 0.1 if step < 2 else 0.03), epochs=4)
    for rate in (0.1, 0.03):
        setup.fit(continued, X, y, solver=anymlp.Adam(rate), epochs=2)
    assert_allclose(parameters(continued), parameters(scheduled), atol=1e-12)


def test_a_callback_can_change_the_rate(setup, linear):
    net, solver, seen = setup.net([3, 4, 1]), anymlp.SGD(0.1), []

    def freeze(history):
        solver.rate = 0.0
        seen.append(parameters(net))

    setup.fit(net, *linear[:2], solver=solver, epochs=2, callback=freeze)
    assert_array_equal(*seen)


def test_stopping_starts_afresh(fast_setup, linear):
    X, y, _ = linear
    net = fast_setup.net([3, 16, 1])
    for target in (y, -y):
        options = {"solver": anymlp.Adam(0.02), "epochs": 2000, "patience": 10, "min_improvement": 1e-4}
        assert fast_setup.fit(net, X, target, **options).stop_reason == "early_stopping"
        assert r_squared(fast_setup.predict(net, X), target) > 0.95


def test_early_stopping_restores_the_best_weights(setup):
    # Training pulls the bias to 1: 0.5, 0.75, 0.875, 0.9375. Validation wants 0.75.
    net = setup.from_weights([[[0]]], [[0]])
    history = setup.fit(net, [0], [1], solver=anymlp.SGD(0.5), validation=([0], [0.75]), patience=2)
    assert_allclose(history.validation_loss, np.array([0.25, 0, 0.125, 0.1875]) ** 2 / 2)
    assert (history.stop_reason, history.best_epoch) == ("early_stopping", 1)
    assert parameters(net)[1] == 0.75


def test_held_out_rows_take_no_part_in_training(fast_setup):
    net = fast_setup.from_weights([np.zeros((1, 20))], [[0]])
    history = fast_setup.fit(net, np.eye(20), np.ones(20), validation=0.25, epochs=2, batch_size=4)
    assert np.count_nonzero(to_host(net.weights[0]) == 0) == 5
    assert history.validation_loss[-1] == pytest.approx((1 - parameters(net)[-1]) ** 2 / 2)


def test_only_true_from_a_callback_stops(setup, linear):
    net = setup.net([3, 1])
    history = setup.fit(net, *linear[:2], callback=lambda history: len(history.loss) == 3 or 7)
    assert (len(history.loss), history.stop_reason) == (3, "callback")


def test_the_time_limit(fast_setup, linear):
    history = fast_setup.fit(fast_setup.net([3, 1]), *linear[:2], epochs=10**9, time_limit=1e-9)
    assert history.stop_reason == "time_limit"
    assert history.loss


@pytest.mark.parametrize(("rows", "batch_size"), [(1, 128), (5, 128), (9, 4), (9, None)])
def test_every_row_trains_once_an_epoch(setup, rows, batch_size):
    net = setup.from_weights([np.zeros((1, rows))], [[0]])
    options = {"loss": "absolute_error", "solver": anymlp.SGD(1.0), "reduction": "sum"}
    setup.fit(net, np.eye(rows), np.full(rows, 1000), batch_size=batch_size, epochs=2, **options)
    assert_array_equal(parameters(net), [2] * rows + [2 * rows])


def test_a_batch_too_large_to_take_at_once_is_still_one_step(fast_setup):
    random = np.random.default_rng(0)
    X, y = random.standard_normal((9001, 2)), random.standard_normal(9001)
    net = fast_setup.net([2, 1000, 1], standardize=False)
    (first, second), (c2, c1) = ([*map(to_host, arrays)] for arrays in (net.weights, net.biases))
    hidden = np.maximum(X @ first.T + c2, 0)
    expected = second - (hidden @ second.T + c1 - y[:, None]).T @ hidden / 9001
    fast_setup.fit(net, X, y, solver=anymlp.SGD(1.0), batch_size=None, epochs=1)
    assert_allclose(to_host(net.weights[1]), expected, atol=1e-12)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("engine", ["compiled", "array"])
def test_ctrl_c_leaves_a_completed_step(engine):
    code = f"""
        import signal, numpy as np, anymlp
        signal.signal(signal.SIGINT, signal.default_int_handler)
        net = anymlp.MLP.from_weights([np.zeros((300, 300))], [np.zeros(300)])
        ones = np.ones((20_000, 300))
        options = dict(loss="absolute_error", solver=anymlp.SGD(1.0), batch_size=64, engine={engine!r})
        try:
            net.fit(ones, 1e12 * ones, epochs=10**6, callback=lambda _: print(flush=True), **options)
        except KeyboardInterrupt:  # each step adds exactly 1 to every parameter
            print(*np.unique(np.append(net.weights, net.biases)))
    """
    with subprocess.Popen(python_command(code), stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        (steps,) = process.communicate(timeout=600)[0].split()
    assert float(steps) >= 313
    assert float(steps).is_integer()


def test_the_bar_shows_only_when_wanted(linear, capsys, monkeypatch):
    def bar(**options):
        anymlp.MLP([3, 1]).fit(*linear[:2], epochs=3, **options)
        return capsys.readouterr().err

    assert "3.0/3 epochs" in bar(progress=True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("anymlp.budget._QUIET_SECONDS", 60)
    assert bar() == ""
    monkeypatch.setattr("anymlp.budget._QUIET_SECONDS", 0)
    assert "loss=" in bar()
    assert bar(progress=False) == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: False)
    assert bar() == ""


def test_the_bar_promises_the_earlier_of_the_two_ends(linear, capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("anymlp.budget.clock", lambda: clock[0])

    def two_seconds(history):
        clock[0] += 2
        return len(history.loss) == 2

    anymlp.MLP([3, 1]).fit(*linear[:2], epochs=1000, time_limit=9.5, callback=two_seconds, progress=True)
    last = capsys.readouterr().err.split("\r")[-1]
    assert re.search(r"21%.* 2.0/1000 epochs \[00:0[12]<00:07", last)


def test_divergence_in_the_last_step_is_seen_too(fast_setup, linear):
    """Each epoch's loss precedes its one step, so no reported loss shows what the last step has done."""
    X, y, _ = linear
    net = fast_setup.net([3, 16, 1], dtype="float32")
    with pytest.raises(anymlp.DivergenceError) as caught:
        fast_setup.fit(net, X, y, solver=anymlp.SGD(lambda step: [50.0, 1e18][step]), epochs=2)
    assert len(caught.value.history.loss) == 2
    assert np.isfinite(caught.value.history.loss).all()
    assert np.isfinite(fast_setup.predict(net, X)).all()


def test_divergence_under_early_stopping_leaves_the_best_weights(fast_setup, linear):
    net = fast_setup.net([3, 16, 1], dtype="float32")
    start = fast_setup.net([3, 16, 1], dtype="float32")
    fast_setup.fit(start, *linear[:2], solver=anymlp.SGD(0), epochs=1)
    with pytest.raises(anymlp.DivergenceError):
        fast_setup.fit(net, *linear[:2], solver=anymlp.SGD(5.0), patience=50)
    assert_array_equal(parameters(net), parameters(start))


@pytest.mark.parametrize("options", [{}, {"solver": "lbfgs"}, {"validation": 0.2, "patience": 9}], ids=str)
def test_weights_that_a_callback_sets_take_effect(fast_setup, linear, options):
    net, seen = fast_setup.net([3, 1]), []

    def prune(history):
        (weights,), biases = net.to("numpy").weights, net.to("numpy").biases
        seen.append(weights[0, 0])
        net.set_weights([weights * [0, 1, 1] + [50, 0, 0]], biases)

    history = fast_setup.fit(net, *linear[:2], epochs=3, callback=prune, **options)
    assert parameters(net)[0] == pytest.approx(50)
    assert len(history.loss) == 3
    assert "solver" in options or seen[1:] == pytest.approx([50, 50], abs=0.1)


def test_ctrl_c_carries_the_history_so_far(linear):
    def interrupt(history):
        if len(history.loss) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        anymlp.MLP([3, 1], seed=0).fit(*linear[:2], callback=interrupt, engine="array")
    assert (
        caught.value.result.loss == anymlp.MLP([3, 1], seed=0).fit(*linear[:2], epochs=3, engine="array").loss
    )
