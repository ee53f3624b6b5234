import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from tests.support import named, parameters


def trained(X, y, seed, **form):
    net = anymlp.MLP([3, 6, 1], **{"dtype": "float64", "activation": "tanh"} | form, seed=seed)
    net.fit(X, y, epochs=2, engine="array")
    return net


@pytest.mark.parametrize("form", [{}, {"encoding": anymlp.Fourier(4), "layer_norm": True, "members": 2}])
def test_a_whole_copy_has_the_function_and_the_scaling(backend, linear, form):
    X, y = linear[0] * 7 + 100, linear[1] * 30
    net, target = trained(X, y, 1, **form), backend.net([3, 6, 1], activation="tanh", **form)
    target.copy_from(net)
    outputs = net.predict(X, engine="array")
    net.fit(X, y, epochs=1, engine="array")
    assert_allclose(backend.predict(target, X), outputs)


def test_a_share_mixes_the_weights_in_the_users_units_whatever_the_scalings(linear):
    X, y, _ = linear
    target, net = trained(X * [1, 1, 0], y, 0), trained(X * 7 + 100, y * 30 - 5, 1)
    for _ in range(2):
        expected = 0.9 * parameters(target) + 0.1 * parameters(net)
        target.copy_from(net, share=0.1)
        assert_allclose(parameters(target), expected)
    net.copy_from(trained(X * [0, 1, 1], y, 2), share=0.5)
    assert np.isfinite(named(net)).all()


def test_another_form_is_refused(linear):
    target = trained(*linear[:2], 0)
    before = named(target)
    for other, share, error, message in [
        (anymlp.MLP([3, 7, 1]), 1, ValueError, "same sizes"),
        (anymlp.MLP([3, 6, 1]), 1, ValueError, "same activations"),
        (anymlp.MLP([3, 6, 1], activation="tanh", members=2), 1, ValueError, "same members"),
        (anymlp.MLP([3, 6, 1], activation="tanh", layer_norm=True), 1, ValueError, r"layers.*LayerNorm\("),
        (anymlp.MLP([3, 6, 1], activation="tanh", output="exp"), 1, ValueError, "identity and the other exp"),
        (target.parameters, 1, TypeError, "must be an anymlp.MLP"),
        (target, 1.5, ValueError, "share must be"),
    ]:
        with pytest.raises(error, match=message):
            target.copy_from(other, share)
    assert_array_equal(named(target), before)


def test_grids_over_different_boxes_are_copied_but_not_mixed(linear):
    X, y, _ = linear
    form = {"encoding": anymlp.HashGrid(levels=2, coarsest=2, finest=4)}
    target, net = trained(X, y, 0, **form), trained(X + 1, y, 1, **form)
    with pytest.raises(ValueError, match="different boxes"):
        target.copy_from(net, share=0.01)
    for each, share in [
        (anymlp.MLP([3, 6, 1], activation="tanh", standardize=False, **form), 0.5),
        (target, 1),
    ]:
        each.copy_from(net, share)
    target.copy_from(net, share=0.5)
    assert_allclose(target.predict(X, engine="array"), net.predict(X, engine="array"))


def test_a_share_mixes_the_vectors_that_ids_read_and_leaves_unseen_ids_unseen():
    def embedding(seed, column, vector, unseen):
        net = anymlp.MLP.from_layers(1, [anymlp.Embedding({0: 3}, 1)], standardize=False, seed=seed)
        table = net.parameters["embedding.0"]
        table[column] = vector
        net.set_parameters({"embedding.0": table, "unseen.0": [[unseen]]})
        return net

    target, net = embedding(0, 0, 1, unseen=10), embedding(1, 1, 2, unseen=20)
    target.copy_from(net, share=0.1)
    assert_allclose(target.predict([[0], [1], [2]], engine="array")[:, 0], [2.9, 9.2, 11], 1e-6)
    target.set_parameters({"unseen.0": [[5]]})
    assert target.predict([[2]], engine="array") == 5
