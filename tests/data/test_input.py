"""Data as users hold it gives the clean result, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import to_host
from tests.conftest import make_setup
from tests.support import parameters, r_squared


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"-" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def mapped(array, folder):
    path = folder / f"{array.ndim}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


FORMS = {
    "list": lambda a, _: a.tolist(),
    "integers": lambda a, _: a.astype(np.int8),
    "unsigned": lambda a, _: a.astype(np.uint64),
    "booleans": lambda a, _: a.astype(bool),
    "float16": lambda a, _: a.astype(np.float16),
    "objects": lambda a, _: a.astype(object),
    "big-endian": lambda a, _: a.astype(">f4"),
    "Fortran": lambda a, _: np.asfortranarray(a),
    "strided": lambda a, _: a.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda a, _: a[::-1].copy()[::-1],
    "read-only": lambda a, _: read_only(a),
    "unaligned": lambda a, _: unaligned(a),
    "memory map": mapped,
    "frame": lambda a, _: pd.DataFrame(a, index=np.arange(len(a))[::-1]),
    "nullable frame": lambda a, _: pd.DataFrame(a).astype("Int64"),
    "column": lambda a, _: a.reshape(len(a), -1),
}


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(fast_setup, form, standardize, tmp_path):
    X = np.random.default_rng(0).integers(2, size=(20, 3)).astype(np.float32)
    y = X[:, 0] * X[:, 1]

    def result(X, y):
        net = fast_setup.net([3, 4, 1], dtype="float32", standardize=standardize)
        fast_setup.fit(net, X, y, epochs=2, batch_size=8)
        return [*parameters(net), *fast_setup.predict(net, X)[:, 0]]

    held_X, held_y = FORMS[form](X.copy(), tmp_path), FORMS[form](y.copy(), tmp_path)
    assert_array_equal(result(held_X, held_y), result(X, y))
    assert_array_equal(np.asarray(held_X, np.float32), X)
    assert_array_equal(np.asarray(held_y, np.float32).ravel(), y)


def test_labels_equal_one_hot_rows(setup, linear):
    X, _, labels = linear
    results = []
    for y in (labels, labels[:, None].astype(float), np.eye(3, dtype=bool)[labels]):
        net = setup.net([3, 3], output="softmax")
        setup.fit(net, X, y, epochs=2)
        results.append(parameters(net))
    assert_allclose(results[1:], [results[0]] * 2, atol=1e-14)


def test_results_come_in_the_kind_that_came_in(setup, linear):
    X, y, _ = linear
    on_host, on_device = setup.net([3, 4, 1]), setup.net([3, 4, 1])
    setup.fit(on_host, X, y, epochs=2)
    setup.fit(on_device, setup.array(X), setup.array(y), epochs=2, sample_weight=setup.array(np.ones(60)))
    predicted = on_device.predict(setup.array(X), engine=setup.engine)
    assert all(map(setup.place.holds, [predicted, *on_device.weights, *on_device.biases]))
    assert type(on_host.predict(X)) is np.ndarray
    assert_allclose(to_host(predicted), on_host.predict(X), atol=1e-10)
    assert_allclose(on_device.to("numpy").predict(X), on_host.predict(X), atol=1e-10)


def changed(array, place, value):
    array = array.astype(type(value))
    array[place] = value
    return array


BAD_FITS = {
    "y has -1 in row 7": lambda X, k: {"y": changed(k, 7, -1)},
    "y has 3 in row 7": lambda X, k: {"y": changed(k, 7, 3)},
    "y has 1.5 in row 7": lambda X, k: {"y": changed(k, 7, 1.5)},
    "y has NaN in row 7": lambda X, k: {"y": changed(k, 7, np.nan)},
    "X has NaN in row 5, column 2": lambda X, k: {"X": changed(X, (5, 2), np.nan)},
    "X has -infinity in row 5, column 2": lambda X, k: {"X": changed(X, (5, 2), -np.inf)},
    r"X has 1e\+39 in row 5, column 2: that overflows float32": lambda X, k: {"X": changed(X, (5, 2), 1e39)},
    r"NaN in row 1, column 1 \('b'\)": lambda X, k: {
        "X": pd.DataFrame(changed(X, (1, 1), np.nan), columns=[*"abc"])
    },
    "X has 'red' in row 0, column 2": lambda X, k: {"X": pd.DataFrame(X[:, :2]).assign(colour="red")},
    "X has a masked entry": lambda X, k: {"X": np.ma.masked_greater(X, 1)},
    "X must hold real numbers": lambda X, k: {"X": X + 1j},
    "X must have rows of equal length": lambda X, k: {"X": [[1, 2, 3], [1]]},
    "X has no rows": lambda X, k: {"X": X[:0], "y": k[:0]},
    "X has 2 columns, but the network has 3 inputs": lambda X, k: {"X": X[:, :2]},
    "y has 59 rows, but X has 60": lambda X, k: {"y": k[1:]},
    "y has 2 columns": lambda X, k: {"y": X[:, :2]},
    "row 0 of y sums to 3": lambda X, k: {"y": np.ones((60, 3))},
    "sample_weight has -2 in row 9": lambda X, k: {"sample_weight": changed(k, 9, -2)},
    "sample_weight is zero for every row": lambda X, k: {"sample_weight": 0 * k},
    "validation X has NaN": lambda X, k: {"validation": (X * np.nan, k)},
    "epochs must be at least 1": lambda X, k: {"epochs": 0},
    "batch_size must be a whole number": lambda X, k: {"batch_size": 1.5},
    "dropout must be": lambda X, k: {"dropout": 1},
    "loss must be one of": lambda X, k: {"loss": "mse"},
    "needs output='exp'": lambda X, k: {"loss": "poisson"},
    "solver must be one of": lambda X, k: {"solver": "newton"},
}


@pytest.mark.parametrize("message", BAD_FITS)
def test_bad_input_is_named_and_changes_nothing(backend, linear, message):
    X, _, labels = linear
    net = backend.net([3, 4, 3], output="softmax", dtype="float32")
    before = net._model.state
    with pytest.raises((ValueError, TypeError), match=message):
        net.fit(**{"X": X, "y": labels} | BAD_FITS[message](X, labels))
    assert net._model.state is before


@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (np.inf, "infinity"), (1e39, r"1e\+39")])
def test_predict_names_what_is_not_finite(setup, linear, value, shown):
    X, y, _ = linear
    net = setup.net([3, 4, 1], dtype="float32")
    setup.fit(net, X, y, epochs=1)
    with pytest.raises(ValueError, match=f"X has {shown} in row 59, column 1"):
        setup.predict(net, setup.array(changed(X, (59, 1), value)))
    assert np.isfinite(setup.predict(net, X)).all()


def test_reordered_columns_are_refused(linear):
    frame, net = pd.DataFrame(linear[0], columns=[*"abc"]), anymlp.MLP([3, 1])
    net.fit(frame, linear[1], epochs=1)
    with pytest.raises(ValueError, match="column 0 of X is 'b', but the network was fitted with 'a'"):
        net.predict(frame[[*"bac"]])


def test_a_negative_poisson_target_is_refused():
    with pytest.raises(ValueError, match="y has -1 in row 1"):
        anymlp.MLP([1, 1], output="exp").fit([1, 2], [1, -1])


def test_a_gamma_target_of_0_is_refused_unless_it_has_no_weight():
    net, y = anymlp.MLP([1, 2], output="exp"), [[1, 0], [2, 0]]
    with pytest.raises(ValueError, match=r"y has 0 in row 0, column 1: .* 'gamma' must be above 0"):
        net.fit([1, 2], y, loss="gamma")
    assert np.isfinite(net.fit([1, 2], y, loss="gamma", target_weight=[1, 0], epochs=2).loss).all()


@pytest.mark.parametrize(
    ("offset", "scale", "target_offset", "target_scale"),
    [(1.7e9, 10, 0, 1), (0, 1, 1e6, 0.01), (0, 1e-20, 0, 1e-20), (0, 1e30, 0, 1e30)],
)
def test_units_do_not_matter_in_float32(setup, linear, offset, scale, target_offset, target_scale):
    X, y, _ = linear
    plain, net = (setup.net([3, 8, 1], dtype="float32") for _ in range(2))
    setup.fit(plain, X, y, epochs=3, solver=anymlp.Adam(0.05))
    setup.fit(net, X * scale + offset, y * target_scale + target_offset, epochs=3, solver=anymlp.Adam(0.05))
    predicted = (setup.predict(net, X * scale + offset) - target_offset) / target_scale
    assert_allclose(predicted, setup.predict(plain, X), atol=1e-3)


def test_constant_and_nearly_constant_columns_are_not_blown_up(fast_setup, linear):
    X, y, _ = linear
    noise = np.random.default_rng(1).standard_normal(60)
    net = fast_setup.net([5, 16, 1])
    fast_setup.fit(net, np.c_[X, np.full(60, 0.1), 0.3 + 1e-16 * noise], y, batch_size=5)
    assert r_squared(fast_setup.predict(net, np.c_[X, np.full((60, 2), [0.11, 0.31])]), y) > 0.97


def test_frames_do_not_hide_dates_or_missing_categories():
    polars = pytest.importorskip("polars")
    net = anymlp.MLP([2, 1])
    with pytest.raises(ValueError, match="X has NaN in row 1, column 1"):
        net.predict(pd.DataFrame({"a": [1, 2], "b": pd.Categorical([5, None])}))
    for library in (pd, polars):
        with pytest.raises(TypeError, match=r"column 'b' of X holds [dD]atetime"):
            net.predict(library.DataFrame({"a": [1.0], "b": np.array(["2020-01-01"], "datetime64[ms]")}))


def test_swapped_target_columns_are_refused(linear):
    targets = pd.DataFrame(linear[0][:, :2], columns=["a", 0])
    with pytest.raises(ValueError, match="column 0 of validation y is '0'"):
        anymlp.MLP([3, 2]).fit(linear[0], targets, validation=(linear[0], targets[[0, "a"]]))


def test_classes_that_a_sigmoid_cannot_reach_are_refused():
    with pytest.raises(ValueError, match="y has 2 in row 1: a sigmoid output"):
        anymlp.MLP([1, 1], output="sigmoid").fit([0, 1], [1, 2])


def test_a_second_fit_refuses_swapped_target_columns(linear, tmp_path):
    targets, net = pd.DataFrame(linear[0][:, :2], columns=[*"ab"]), anymlp.MLP([3, 2])
    net.fit(linear[0], targets, epochs=1)
    net.save(tmp_path / "net")
    for call in (anymlp.load(tmp_path / "net").fit, net.loss_and_gradient):
        with pytest.raises(ValueError, match="column 0 of y is 'b', but the network was fitted with 'a'"):
            call(linear[0], targets[[*"ba"]])


def test_plain_forms_of_the_arguments_are_accepted(linear):
    X, y, _ = linear

    def outcome(rows=60, **options):
        net = anymlp.MLP([3, 1], seed=0)
        history = net.fit(X[:rows], y[:rows], epochs=1, engine="array", **options)
        return [*history.validation_loss, *parameters(net)]

    for rows in (60, 3):
        held_out = np.arange(rows) % 3 == 0
        assert outcome(rows, validation=held_out.tolist()) == outcome(rows, validation=held_out)
    assert outcome(validation=0.0) == outcome(solver="adam") == outcome()
    assert outcome(solver="lm") == outcome(solver=anymlp.LevenbergMarquardt())


def test_one_point_may_be_a_vector(backend, linear):
    X = linear[0]
    nets = [backend.net([3, 4, 2], standardize=False) for _ in range(2)]
    nets[0].fit(backend.array(X[0]), [1, 2], epochs=1, engine="array")
    nets[1].fit(X[:1], [[1, 2]], epochs=1, engine="array")
    assert_allclose(to_host(nets[0].predict(backend.array(X[1]))), nets[1].predict(X[1:2]))
    assert_allclose(nets[0].backward(X[1], [1, 0]), nets[1].jacobian(X[1])[:, 0])


def test_a_row_of_a_frame_is_checked_by_its_names(linear):
    frame, net = pd.DataFrame(linear[0], columns=[*"abc"]), anymlp.MLP([3, 1])
    net.fit(frame, linear[1], epochs=1)
    assert net.predict(frame.iloc[0]) == net.predict(frame[:1])
    with pytest.raises(ValueError, match="column 0 of X is 'c'"):
        net.predict(frame.iloc[0, ::-1])


@pytest.mark.parametrize("X", [np.ones((1, 2), complex), [[1, 2j]], pd.DataFrame({"a": [True], "b": [2j]})])
def test_complex_data_gets_its_own_advice(X):
    with pytest.raises(TypeError, match="the real and the imaginary part a column each"):
        anymlp.MLP([2, 1]).predict(X)


def test_masks_are_seen_in_lists_and_in_every_argument(linear):
    X, y, _ = linear
    mask, net = np.arange(60) == 7, anymlp.MLP([3, 1])
    for name, value in {
        "X": list(np.ma.array(X, mask=np.tile(mask[:, None], 3))),
        "y": list(np.ma.array(y, mask=mask)),
        "sample_weight": np.ma.array(abs(y), mask=mask),
        "validation": np.ma.array(y > 0, mask=mask),
    }.items():
        with pytest.raises(ValueError, match=f"{name} has a masked entry in row 7"):
            net.fit(**{"X": X, "y": y, name: value})


def test_autograd_is_not_cut_in_silence(request):
    setup = make_setup(request.config, "torch", "array")
    import torch

    net, X = setup.net([2, 1]), torch.ones((1, 2), dtype=torch.float64, requires_grad=True)
    for call in (net.predict, net.logits, net.to("numpy").predict):
        with pytest.raises(TypeError, match=r"requires a gradient.*jacobian"):
            call(X)
    with torch.no_grad():
        assert net.predict(X) == net.predict(X.detach())
    assert_allclose(net.jacobian(X)[0], net.weights[0])


def test_jax_transformations_get_the_true_cause(request):
    setup = make_setup(request.config, "jax", "array")
    import jax

    for net in (setup.net([2, 1]), anymlp.MLP([2, 1])):
        for transform in (jax.grad, jax.jit, jax.vmap):
            with pytest.raises(TypeError, match=r"traced by jax.*jacobian"):
                transform(lambda X, net=net: net.predict(X).sum())(jax.numpy.ones((1, 2)))
