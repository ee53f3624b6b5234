import copy
import functools

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import to_host
from tests.conftest import make_setup
from tests.support import Setup, named, parameters, run_python

ARRAY = Setup("numpy", None, "array")


def test_weights_have_a_row_for_each_output(backend):
    net = backend.net([4, 3, 2], dtype="float32")
    assert [tuple(array.shape) for array in (*net.weights, *net.biases)] == [(3, 4), (2, 3), (3,), (2,)]
    assert_array_equal(parameters(net), parameters(anymlp.MLP([4, 3, 2], seed=0)))
    twin = anymlp.MLP.from_weights(net.weights, net.biases)
    assert (twin.backend, twin.device, twin.dtype) == (net.backend, net.device, "float32")
    assert_array_equal(parameters(twin), parameters(net))


def test_networks_without_a_seed_differ():
    assert (parameters(anymlp.MLP([4, 3])) != parameters(anymlp.MLP([4, 3]))).any()


def test_weights_are_copied_in_and_out():
    weights = np.ones((1, 1))
    net = anymlp.MLP.from_weights([weights], [[0]])
    weights[:] = net.weights[0][:] = 5
    assert net.predict([[2]]) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: anymlp.MLP([3]), "at least the inputs and the outputs"),
        (lambda: anymlp.MLP([3, 0, 1]), r"sizes\[1\] must be at least 1"),
        (
            lambda: anymlp.MLP([10**7, 10**7, 1]),
            "100,000,020,000,001 parameters, which take 1,200,000,240 MB",
        ),
        (lambda: anymlp.MLP([3, 4, 1], activation="swish"), "activation must be one of 'sigmoid'"),
        (lambda: anymlp.MLP([3, 4, 1], activation=["relu"] * 2), "2 entries for 1 hidden"),
        (lambda: anymlp.MLP([3, 1], output="softmax"), "always 1"),
        (lambda: anymlp.MLP([3, 1], dtype="float16"), "dtype must be"),
        (lambda: anymlp.MLP([3, 1], backend="cuda"), "backend must be"),
        (lambda: anymlp.MLP([3, 1], device="gpu"), "cannot use the device"),
        (lambda: anymlp.MLP([3, 1]).predict([1, 2]), r"or \(3,\) for one row, not \(2,\)"),
        (lambda: anymlp.MLP.from_weights([[[1]], [[1, 2]]], [[0], [0]]), r"weights\[1\] must have shape"),
        (lambda: anymlp.MLP.from_weights([[[np.nan]]], [[0]]), r"weights\[0\] has NaN"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_device_data_on_another_backend_names_the_way_out():
    array_api_strict = pytest.importorskip("array_api_strict")
    X = array_api_strict.ones((2, 3), device=array_api_strict.Device("device1"))
    with pytest.raises(ValueError, match=r"net\.to\("):
        anymlp.MLP([3, 1]).predict(X)


@pytest.mark.parametrize("cupy", ["None", "types.SimpleNamespace(is_available=lambda: False)"])
def test_without_cupy_or_a_gpu_one_sentence_says_what_to_install(cupy):
    message = run_python(f"""
        import sys, types, anymlp
        sys.modules["cupy"] = {cupy}
        try:
            anymlp.MLP([1, 1], backend="cupy")
        except ImportError as error:
            print(error)
    """)
    assert "cupy-cuda13x" in message
    assert ". " not in message


@pytest.mark.parametrize("name", ["predict", "logits", "predict_members", "jacobian", "hessian"])
def test_check_finite_changes_only_what_is_refused(fast_setup, linear, name):
    net, X = fast_setup.net([3, 4, 2], activation="tanh", members=2), linear[0][:5].copy()
    call = functools.partial(getattr(net, name), engine=fast_setup.engine)
    expected, X[4, 1] = to_host(call(fast_setup.array(X))), np.nan
    sound = np.s_[:, :4] if name == "predict_members" else np.s_[:4]
    for _ in "ab":  # the second call finds its code at hand
        found = to_host(call(fast_setup.array(X), check_finite=False))
        assert_allclose(found[sound], expected[sound], rtol=1e-12)
        with pytest.raises(ValueError, match="NaN in row 4, column 1"):
            call(fast_setup.array(X))
    with pytest.raises(TypeError, match="check_finite must be True or False"):
        call(X, check_finite="no")


def test_backward_passes_through_the_average_of_members(fast_setup, linear):
    X, net = linear[0], fast_setup.net([3, 4, 3], members=2, output="softmax")
    expected = np.einsum("ro,roi->ri", X, net.jacobian(X, engine="array"))
    assert_allclose(net.backward(X, X, engine=fast_setup.engine), expected, atol=1e-12)


@pytest.mark.parametrize("call", ["backward", "loss_and_gradient", "parameter_gradients", "trace"])
def test_each_call_takes_an_engine(linear, call):
    net = anymlp.MLP([3, 1], backend=pytest.importorskip("array_api_strict"))
    with pytest.raises(ValueError, match="no compiled engine"):
        getattr(net, call)(linear[0], linear[1][:, None], engine="compiled")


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


@pytest.mark.parametrize("name", ["predict", "predict_members", "jacobian", "hessian", "backward"])
def test_a_result_that_overflows_names_its_row(fast_setup, name):
    weights, biases = [np.ones((2, 1, 1), np.float32)], [np.zeros((2, 1), np.float32)]
    net = anymlp.MLP.from_weights(weights, biases, output="exp", backend=fast_setup.backend)
    more = [[[1], [1]]] if name == "backward" else []
    X, call = np.array([[1.0], [99]]), lambda net, X: getattr(net, name)(X, *more, engine=fast_setup.engine)
    for _ in "ab":  # the second call takes the shortcut
        assert_allclose(call(net, X[[0, 0]]), np.e, rtol=1e-6)
        with pytest.raises(ValueError, match=r"row 1 of X overflows float32.*float64"):
            call(net, X)
    assert_allclose(call(net.to(dtype="float64"), X).max(), np.exp(99))


def test_probabilities_and_unscaled_outputs_cannot_overflow_in_silence(setup):
    place = {"backend": setup.backend, "device": setup.device, "dtype": "float32"}
    softmax = anymlp.MLP.from_weights([[[2], [1]]], [[0, 0]], output="softmax", **place)
    scaled = anymlp.MLP.from_weights([[[1]]], [[0]], target_scale=([0], [1e4]), **place)
    for net, value in ((softmax, 3e38), (scaled, 9.97e36)):
        with pytest.raises(ValueError, match="row 2 of X overflows"):
            setup.predict(net, [[0], [1], [value]])
        assert not np.isfinite(net.predict([[value]], engine=setup.engine, check_finite=False)).all()


def test_sparse_rows_and_steps_that_overflow_are_refused():
    net = anymlp.MLP.from_weights([np.ones((1, 50), np.float32)], [[0]], output="exp")
    X = scipy.sparse.csr_matrix(([1.0, 999], ([0, 1], [3, 7])), (2, 50))
    with pytest.raises(ValueError, match="row 1 of X overflows"):
        net.predict(X, engine="array")
    with pytest.raises(anymlp.DivergenceError, match="row 1 of X overflows"):
        net.backward(X, [[1], [1]], solver="sgd", engine="array")
    assert (net.weights[0] == 1).all()


def test_parameters_are_refused_until_there_is_a_scaling_to_read_them_in(linear):
    fitted = ARRAY.net([3, 4, 1])
    fresh = copy.deepcopy(fitted)
    ARRAY.fit(fitted, linear[0], 50 + 10 * linear[1], epochs=1)
    with pytest.raises(ValueError, match="set_parameters needs a network whose scaling is settled"):
        fresh.set_parameters(fitted.parameters)
    assert_array_equal(named(fresh), named(ARRAY.net([3, 4, 1])))
