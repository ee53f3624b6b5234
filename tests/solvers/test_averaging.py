"""`average=True`: the network predicts from a running average of the weights that the steps lead to."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from tests.custom.test_layers_and_solvers import Shampoo
from tests.support import Setup, flat, named

ARRAY = Setup("numpy", None, "array")
SOLVERS = {"Adam": anymlp.Adam, "SGD": anymlp.SGD, "Muon": anymlp.Muon, "own": Shampoo}


def by_hand(net, X, y, solver, steps):
    """Take full-batch steps without averaging. Returns the average after each."""
    averages = [0]
    for k in range(1, steps + 1):
        ARRAY.fit(net, X, y, solver=solver, epochs=1, batch_size=None)
        averages.append(averages[-1] + 8 / (k + 7) * (named(net) - averages[-1]))
    return averages[1:]


def test_step_k_moves_it_8_over_k_plus_7_of_the_way(setup, linear):
    net = setup.net([3, 1])
    setup.fit(net, *linear[:2], solver=anymlp.SGD(0.1, average=True), epochs=6)
    assert_allclose(named(net), by_hand(ARRAY.net([3, 1]), *linear[:2], anymlp.SGD(0.1), 6)[-1], atol=1e-12)


@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("make", SOLVERS.values(), ids=SOLVERS)
def test_it_works_with_every_gradient_solver(linear, make, members):
    averaged, plain = (ARRAY.net([3, 4, 1], layer_norm=True, members=members) for _ in "ab")
    ARRAY.fit(averaged, *linear[:2], solver=make(0.05, average=True), epochs=7)
    assert_allclose(named(averaged), by_hand(plain, *linear[:2], make(0.05), 7)[-1], atol=1e-12)


def test_validation_early_stopping_and_weights_use_it(fast_setup, linear):
    X, y, _ = linear
    net, held = fast_setup.net([3, 1], standardize=False), (X, 0.7 * y)  # the best epoch is on the way
    history = fast_setup.fit(net, X, y, solver=anymlp.SGD(0.2, average=True), validation=held, patience=3)
    averages = by_hand(ARRAY.net([3, 1], standardize=False), X, y, anymlp.SGD(0.2), len(history.loss))
    losses = [np.mean((X @ a[:3] + a[3] - held[1]) ** 2) / 2 for a in averages]
    assert_allclose(history.validation_loss, losses)
    assert (history.stop_reason, history.best_epoch) == ("early_stopping", np.argmin(losses))
    best = averages[history.best_epoch]
    assert_allclose(flat([*net.weights, *net.biases]), best)
    assert_allclose(fast_setup.predict(net, X)[:, 0], X @ best[:3] + best[3])


def test_early_stopping_on_the_training_loss_keeps_an_average(linear):
    """The training loss belongs to the weights before the step, and so does the average that is kept."""
    net = ARRAY.net([3, 1])
    history = ARRAY.fit(net, *linear[:2], solver=anymlp.Adam(0.1, average=True), epochs=60, patience=60)
    kept = by_hand(ARRAY.net([3, 1]), *linear[:2], anymlp.Adam(0.1), history.best_epoch)[-1]
    assert_allclose(named(net), kept, atol=1e-12)


@pytest.mark.parametrize("members", [None, 2])
def test_parted_fits_files_and_checkpoints_go_on_to_the_same_bits(fast_setup, linear, tmp_path, members):
    def fit(net, epochs, **options):
        solver = anymlp.Adam(0.02, average=True)
        fast_setup.fit(net, *linear[:2], solver=solver, epochs=epochs, batch_size=25, **options)
        return net

    whole, parted, resumed, stepped = (fast_setup.net([3, 4, 1], members=members) for _ in range(4))
    fit(whole, 5)
    fit(parted, 2, checkpoint=tmp_path / "run").save(tmp_path / "net")
    assert_array_equal(named(fit(resumed, 5, checkpoint=tmp_path / "run")), named(whole))
    for copy in (
        anymlp.load(tmp_path / "net", fast_setup.backend),
        pickle.loads(pickle.dumps(parted)),
        parted.to(),
    ):
        assert_array_equal(named(fit(copy, 3)), named(whole))
    for _ in range(5):
        fit(stepped, 1)
    assert_array_equal(named(stepped), named(whole))
    assert_array_equal(named(anymlp.MLP.from_dict(whole.to_dict(solver_state=False))), named(whole))


def test_a_member_takes_its_own_steps_along(linear):
    together, solver = ARRAY.net([3, 4, 1], members=2), anymlp.Adam(0.05, average=True)
    ARRAY.fit(together, *linear[:2], solver=solver, epochs=4)
    alone = together.member(1)
    for net in (together, alone):
        ARRAY.fit(net, *linear[:2], solver=solver, epochs=2)
    assert_allclose(named(alone), named(together.member(1)), atol=1e-12)


def test_a_member_that_diverges_leaves_the_others_as_they_would_be(linear):
    together = ARRAY.net([3, 4, 1], members=2)
    alone = together.member(1)
    with pytest.warns(anymlp.DivergenceWarning):
        ARRAY.fit(together, *linear[:2], solver=anymlp.SGD([1e90, 0.1], average=True), epochs=6)
    ARRAY.fit(alone, *linear[:2], solver=anymlp.SGD(0.1, average=True), epochs=6)
    assert_allclose(named(together.member(1)), named(alone), atol=1e-12)


@pytest.mark.parametrize("in_a_callback", [False, True])
def test_it_can_be_turned_on_and_off(fast_setup, linear, in_a_callback):
    """It starts afresh from the present weights, and without it the steps go on from the average."""
    (X, y, _), plain = linear, ARRAY.net([3, 1])
    ARRAY.fit(plain, X, y, solver=anymlp.SGD(0.1), epochs=3)
    average = by_hand(plain, X, y, anymlp.SGD(0.1), 3)[-1]
    plain.set_parameters({"weights.0": average[:3, None], "biases.0": average[3:, None]})
    ARRAY.fit(plain, X, y, solver=anymlp.SGD(0.1), epochs=3)

    net, solver = fast_setup.net([3, 1]), anymlp.SGD(0.1)
    if in_a_callback:
        switch = lambda history: setattr(solver, "average", 3 <= len(history.loss) < 6)  # noqa: E731
        fast_setup.fit(net, X, y, solver=solver, epochs=9, callback=switch)
    else:
        for solver.average in (False, True, False):
            fast_setup.fit(net, X, y, solver=solver, epochs=3)
    assert_allclose(named(net), named(plain), atol=1e-12)


def test_a_step_of_backward_refuses_it(linear):
    net = ARRAY.net([3, 1], standardize=False)
    before = named(net)
    with pytest.raises(ValueError, match="lagging"):
        net.backward(linear[0], linear[1], solver=anymlp.Adam(average=True))
    assert_array_equal(named(net), before)


def test_a_change_of_scaling_keeps_the_function_of_the_steps_too(linear):
    X, y = np.tile(linear[0], (2, 1)), np.tile(linear[1], 2)
    averaged, plain = (ARRAY.net([3, 4, 1]) for _ in "ab")
    for net in (averaged, plain):
        ARRAY.fit(net, X, y, solver=anymlp.SGD(0.01, average=net is averaged), epochs=1, batch_size=1)
    assert not np.allclose(ARRAY.predict(averaged, X), ARRAY.predict(plain, X), atol=1e-3)
    # At the rate 0, the average closes in on where the steps had led.
    still = {"solver": anymlp.SGD(0, average=True), "epochs": 6, "batch_size": 1, "rescale": True}
    ARRAY.fit(averaged, 3 * X + 1, 5 * y, **still)
    assert_allclose(ARRAY.predict(averaged, X), ARRAY.predict(plain, X), atol=1e-5)
