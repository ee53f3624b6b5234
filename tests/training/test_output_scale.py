"""Losses whose outputs are no estimates of the targets: deviations, quantiles, mixtures and logits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from tests.custom.test_derivatives import gaussian

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (3000, 1))
NOISE, SIDES = RANDOM.normal(size=X.shape), RANDOM.choice([-1, 1], X.shape)
GRID = np.linspace(-0.8, 0.8, 9)[:, None]
UNITS = [(0, 1), (300, 20), (0, 1e-9), (0, 1e9), (1.7e9, 1)]
NLL = anymlp.Loss("nll", gaussian)


def pinball(xp, a, y):
    levels = xp.asarray([0.1, 0.5, 0.9], dtype=a.dtype)
    return xp.maximum(levels * (y - a), (levels - 1) * (y - a))


def mixture(xp, a, y):
    logits, means, log_deviations = a[..., :2], a[..., 2:4], a[..., 4:]

    def log_sum_exp(z):
        top = xp.max(z, axis=-1, keepdims=True)
        return top + xp.log(xp.sum(xp.exp(z - top), axis=-1, keepdims=True))

    densities = -(((y - means) * xp.exp(-log_deviations)) ** 2) / 2 - log_deviations
    return log_sum_exp(logits) - log_sum_exp(logits + densities)


def fitted(outputs, y, loss, epochs=60, **options):
    net = anymlp.MLP([1, 16, outputs], activation="tanh", seed=0)
    net.fit(X, y, loss=loss, solver=anymlp.Adam(0.01, average=True), epochs=epochs, **options)
    return net


@pytest.mark.parametrize(("offset", "unit"), UNITS)
def test_a_mean_and_a_deviation_are_learned_in_any_units(offset, unit):
    mean, log_deviation = fitted(2, offset + unit * (2 * X + np.exp(X - 1) * NOISE), NLL).predict(GRID).T
    assert_allclose((mean - offset) / unit, 2 * GRID[:, 0], atol=0.1)
    assert_allclose(log_deviation - np.log(unit), GRID[:, 0] - 1, atol=0.1)


@pytest.mark.parametrize("offset", [0, 300, -1e4])
def test_as_many_target_columns_as_outputs_do_not_make_them_estimates(offset):
    y = offset + 100 * NOISE
    net = fitted(2, np.c_[y, y], anymlp.Loss("nll", lambda xp, a, y: gaussian(xp, a, y[..., :1])), epochs=5)
    assert_allclose(net.predict(GRID)[:, 1], np.log(100), atol=0.1)


@pytest.mark.parametrize(("offset", "unit"), UNITS)
def test_quantiles_are_learned_in_any_units(offset, unit):
    found = fitted(3, offset + unit * (2 * X + NOISE), anymlp.Loss("pinball", pinball)).predict(GRID)
    assert_allclose((found - offset) / unit, 2 * GRID + [-1.2816, 0, 1.2816], atol=0.2)


def test_quantiles_are_learned_where_most_targets_are_tied():
    y = np.where(X > 0.85, 1e4, 0.0)
    found = fitted(3, y, anymlp.Loss("pinball", pinball), epochs=200).predict([[0.0], [0.97]])
    assert_allclose(found[:, 1], [0, 1e4], atol=500)


@pytest.mark.parametrize(("offset", "unit"), UNITS)
def test_a_mixture_finds_both_branches_in_any_units(offset, unit):
    y = offset + unit * (SIDES * (2 + X) + 0.2 * NOISE)
    a = fitted(6, y, anymlp.Loss("mixture", mixture), epochs=100).predict(GRID)
    assert_allclose(a[:, 0] - a[:, 1], 0, atol=0.4)
    assert_allclose(np.sort(a[:, 2:4] - offset) / unit, (2 + GRID) * [-1, 1], atol=0.1)
    assert_allclose(a[:, 4:] - np.log(unit), np.log(0.2), atol=0.2)


def test_a_label_that_the_first_fit_never_saw_can_be_learned_later():
    loss = anymlp.Loss("logistic", lambda xp, a, y: xp.logaddexp(0 * a, a) - y * a)
    net = fitted(2, np.c_[X > 0, X > 1], loss, epochs=1)
    net.fit(X, np.c_[X > 0, X < 0], loss=loss, solver=anymlp.Adam(0.01), epochs=10)
    assert (net.predict([[-0.5], [0.5]]) > 0).tolist() == [[False, True], [True, False]]


def test_rows_that_do_not_train_have_no_part_in_the_scale():
    counts, held_out = np.arange(len(X)) % 3 > 0, np.arange(len(X)) % 5 == 0
    y = np.where((counts & ~held_out)[:, None], NOISE, 1e6)
    net = fitted(2, y, NLL, epochs=5, sample_weight=counts, validation=held_out)
    assert_allclose(net.predict(GRID), 0, atol=0.2)


def test_a_head_streams_saves_and_resumes(fast_setup, tmp_path):
    def fit(net, epochs, **options):
        return fast_setup.fit(
            net, X[:200], 300 + NOISE[:200], loss=NLL, epochs=epochs, rescale=True, **options
        )

    whole, parted, resumed = (fast_setup.net([1, 4, 2]) for _ in "abc")
    history = fit(whole, 3)
    fit(parted, 2, checkpoint=tmp_path / "run")
    assert fit(resumed, 3, checkpoint=tmp_path / "run").loss == history.loss
    assert_allclose(fit(anymlp.MLP.from_dict(parted.to_dict(), fast_setup.backend), 1).loss, history.loss[2:])


def test_a_network_fitted_to_its_targets_can_go_on_under_a_narrower_y():
    net = fitted(3, np.tile(2 * X, 3), "squared_error", epochs=5, rescale=True)
    loss = anymlp.Loss("pinball", pinball)
    net.fit(X, 2 * X + NOISE, loss=loss, solver=anymlp.Adam(0.01, average=True), epochs=30, rescale=True)
    assert_allclose(net.predict(GRID), 2 * GRID + [-1.2816, 0, 1.2816], atol=0.2)


def test_validation_targets_have_the_width_of_the_others():
    with pytest.raises(ValueError, match="validation y has 2 columns, but y has 1"):
        fitted(2, NOISE, NLL, validation=(X, np.c_[NOISE, NOISE]))


@pytest.mark.parametrize("unit", [1, 1e3, 1e9])
@pytest.mark.parametrize("seed", range(3))
def test_a_loss_that_explodes_does_not_start_where_it_does(seed, unit):
    def weibull(xp, a, y):
        scale, shape = (xp.logaddexp(each, 0 * each) for each in (a[..., :1], a[..., 1:]))
        time, has_ended = y[..., :1] / scale, y[..., 1:]
        return time**shape - has_ended * xp.log(shape * time**shape)

    random = np.random.default_rng(seed)
    times, censored = np.exp(X / 2) * random.weibull(2, X.shape), random.exponential(2, X.shape)
    y = np.c_[unit * np.minimum(times, censored), times < censored]
    scale, shape = np.logaddexp(0, fitted(2, y, anymlp.Loss("weibull", weibull)).predict(GRID)).T
    assert_allclose(scale / unit, np.exp(GRID[:, 0] / 2), rtol=0.1)
    assert_allclose(shape, 2, rtol=0.15)


def test_targets_that_tell_no_units_are_refused():
    net = anymlp.MLP([1, 4, 2])
    with pytest.raises(ValueError, match="same in every row"):
        net.fit(X[:1], [1e5], loss=NLL)
    assert net.fit(X, 1e5 + NOISE, loss=NLL, epochs=1).loss[0] < 1


def test_a_loss_that_slices_away_all_its_terms_is_refused():
    with pytest.raises(ValueError, match="one term or several"):
        fitted(1, NOISE, NLL)


def test_a_loss_on_vectors_compiles_and_trains_as_on_columns():
    def on_vectors(xp, a, y):
        return ((y[:, 0] - a[:, 0]) * xp.exp(-a[:, 1])) ** 2 / 2 + a[:, 1]

    nets = [fitted(2, NOISE, loss, 2, engine="compiled") for loss in (anymlp.Loss("v", on_vectors), NLL)]
    assert_allclose(*(net.predict(GRID) for net in nets), atol=1e-5)
