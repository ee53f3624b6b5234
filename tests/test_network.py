import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import to_host
from tests.support import parameters, run_python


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
