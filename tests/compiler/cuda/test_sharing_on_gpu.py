"""A network within a larger GPU program: other libraries' arrays, calls that do not wait, and captures."""

import gc
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import inference
from anymlp.compiler.cuda.executable import CudaExecutable
from tests.support import parameters

X = np.random.default_rng(0).standard_normal((200, 48), np.float32) * 3 + 5
Y = X[:, :3] * X[:, 3:6]


class ByDLPack:
    """An array on the GPU that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class LikeNumba:
    """An array with the CUDA array interface, which would also copy itself to the host."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    def __array__(self, *args, **options):
        raise AssertionError("it went through the host")


class LikeJax(ByDLPack):
    """An array with an Array API namespace of its own, which has no float64."""

    device = "its GPU"
    dtype, ndim = property(lambda self: self.array.dtype), property(lambda self: self.array.ndim)

    def __array_namespace__(self, api_version=None):
        import cupy

        xp = types.ModuleType("other")
        xp.from_dlpack = lambda array: LikeJax(cupy.from_dlpack(array))
        xp.permute_dims = lambda x, axes: LikeJax(x.array.transpose(axes))
        xp.__array_namespace_info__ = lambda: types.SimpleNamespace(dtypes=lambda device: {"float32": None})
        return xp


def fitted(sizes=(48, 60, 3), y=Y, **options):
    net = anymlp.MLP(sizes, activation="tanh", backend="cupy", seed=0, **options)
    net.fit(X, y, epochs=1)
    return net


@pytest.mark.parametrize("kind", [ByDLPack, LikeNumba, LikeJax])
def test_another_librarys_array_is_read_where_it_lies_and_answered_in_kind(cupy, monkeypatch, kind):
    net, x, read, run = fitted(members=2), cupy.asarray(X), [], CudaExecutable.run
    monkeypatch.setattr(CudaExecutable, "run", lambda *args: read.append(args[1][0].data.ptr) or run(*args))
    for call in (net.predict, net.predict, net.jacobian, net.predict_members):
        found = call(kind(x))
        assert type(found) is (kind if kind is LikeJax else cupy.ndarray)
        assert_array_equal(getattr(found, "array", found).get(), call(x).get())
    assert set(read) == {x.data.ptr}


@pytest.mark.parametrize("kind", [ByDLPack, LikeNumba, LikeJax])
def test_another_librarys_arrays_train_and_get_their_gradients(cupy, kind):
    arrays = [*map(cupy.asarray, (X, Y, abs(X[:, 0]), X[:, 1] > 7))]
    found = []
    for x, y, weights, held_out in (arrays, map(kind, arrays)):
        net = anymlp.MLP([48, 5, 3], backend="cupy", seed=0)
        net.fit(x, y, sample_weight=weights, validation=held_out, epochs=2)
        answers = [net.backward(x, y), net.trace(x, y)[0].delta]
        found.append([parameters(net), *(getattr(each, "array", each).get() for each in answers)])
    for expected, each in zip(*found, strict=True):
        assert_array_equal(each, expected)


def test_a_result_is_narrowed_for_a_library_without_float64(cupy):
    net, x = fitted(y=Y.astype(float) + 1e7), cupy.asarray(X)
    assert net.predict(x).dtype == np.float64
    assert net.predict(LikeJax(x)).dtype == np.float32


def test_an_array_on_another_device_is_refused_by_name(cupy):
    with pytest.raises(ValueError, match=r"X is on cupy.*network is on numpy"):
        anymlp.MLP([48, 3]).predict(ByDLPack(cupy.asarray(X)))
    if cupy.cuda.runtime.getDeviceCount() > 1:
        for kind in (ByDLPack, LikeNumba):
            with cupy.cuda.Device(1):
                elsewhere = kind(cupy.asarray(X))
            with pytest.raises(ValueError, match="move the data"):
                fitted().predict(elsewhere)


def test_the_stream_that_an_array_names_is_followed_without_a_wait(cupy, occupy):
    net, x, rows = fitted(), cupy.zeros(X.shape, X.dtype), cupy.asarray(X)
    expected = net.predict(rows, check_finite=False).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        occupy(0.5)
        x[...] = rows
        named, event = LikeNumba(x), stream.record()
    found = net.predict(named, check_finite=False)
    assert not event.done
    assert_array_equal(found.get(), expected)


def test_weights_and_settings_may_be_bare_arrays(cupy):
    def outcome(kind):
        weights, biases, x, rates = (kind(cupy.asarray(a)) for a in (X[:1, :3], X[0, :1], Y, [1.0, 0, 2]))
        net = anymlp.MLP.from_weights([weights], [biases], seed=0)
        net.set_weights([weights], [biases])
        net.fit(x, X[:, 0], epochs=1, input_rates=rates, gradients=x, gradient_weight=rates)
        return net.backend, parameters(net).tolist()

    assert outcome(ByDLPack) == outcome(cupy.asarray)


def test_an_estimator_takes_bare_arrays(cupy):
    from anymlp.sklearn import MLPRegressor

    x, y = cupy.asarray(X), cupy.asarray(Y)
    models = [MLPRegressor(random_state=0).partial_fit(*data) for data in [(x, y), map(ByDLPack, (x, y))]]
    assert_array_equal(models[1].predict(ByDLPack(x)).get(), models[0].predict(x).get())


def test_pytorchs_tensors_come_and_go_on_gpu(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    net, x = fitted(), torch.from_numpy(X).cuda()
    found = net.predict(x, check_finite=False)
    assert found.device == x.device
    assert_array_equal(found.cpu().numpy(), net.predict(X))


@pytest.mark.parametrize("name", ["predict", "logits", "jacobian", "hessian"])
def test_an_unchecked_call_does_not_wait(cupy, occupy, name):
    call, x = getattr(fitted(), name), cupy.asarray(X[:4])
    expected = call(x).get()
    call(x, check_finite=False)
    occupy(0.5)
    event = cupy.cuda.get_current_stream().record()
    found = call(x, check_finite=False)
    assert not event.done
    assert_allclose(found.get(), expected, atol=1e-5)


def test_unchecked_calls_on_two_streams_share_no_memory(cupy, monkeypatch):
    net, x, used, launch = fitted((48, 300, 300, 3)), cupy.asarray(X), [], CudaExecutable._launch
    expected = net.predict(x, check_finite=False).get()
    monkeypatch.setattr(
        CudaExecutable, "_launch", lambda *a: used.append(a[2].working.data.ptr) or launch(*a)
    )
    streams, found = [cupy.cuda.Stream(non_blocking=True) for _ in "ab"], []
    for stream in streams:
        with stream:
            found.append(net.predict(x, check_finite=False))
    assert len(set(used)) == 2
    for stream, each in zip(streams, found, strict=True):
        assert_array_equal(each.get(stream), expected)


def test_a_deleted_network_keeps_its_weights_until_its_queued_calls_are_done(cupy, occupy):
    net, x = fitted(), cupy.asarray(X)
    expected = net.predict(x, check_finite=False).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        occupy()
        found = net.predict(x, check_finite=False)
    del net
    litter = [cupy.full(2**power, np.nan, np.float32) for power in range(5, 16) for _ in range(9)]
    assert cupy.isnan(litter[-1]).all()
    assert_array_equal(found.get(stream), expected)


def captured(cupy, work):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            result = work()
        finally:
            graph = stream.end_capture()
    return graph, result, stream


@pytest.mark.parametrize("bf16", [False, True])
def test_the_callers_graph_replays_the_network_as_it_was(cupy, schedule, monkeypatch, bf16):
    """The input needs a copy, and takes several steps. The graph outlives a fit, and the pool's memory."""
    monkeypatch.setattr(inference, "piece_rows", lambda *_: 64)
    net, x = anymlp.MLP([48, 60, 3], backend="cupy", bf16=bf16, seed=0), cupy.zeros((48, 200), np.float32).T
    net.fit(X, Y, epochs=1, engine="array")
    expected = net.predict(X, check_finite=False)
    graph, result, stream = captured(cupy, lambda: net.predict(x, check_finite=False))
    net.fit(X, Y, epochs=1, engine="array")
    net.bf16 = False
    gc.collect()
    with stream:
        litter = [cupy.full(2**power, np.nan, np.float32) for power in range(5, 20) for _ in "abc"]
        x[...] = cupy.asarray(X)
        graph.launch()
        assert_array_equal(result.get(), expected)
        assert all(cupy.isnan(each).all() for each in litter)


def test_a_capture_says_what_it_needs(cupy):
    net, x = fitted(), cupy.asarray(X)
    with pytest.raises(RuntimeError, match="once before the capture"):
        captured(cupy, lambda: net.predict(x, check_finite=False))
    with pytest.raises(RuntimeError, match="pass check_finite=False"):
        captured(cupy, lambda: net.predict(x))
    with pytest.raises(RuntimeError, match="needs X on the network's GPU"):
        captured(cupy, lambda: net.predict(X, check_finite=False))
    expected = net.predict(x).get()
    with pytest.raises(RuntimeError, match="needs the compiled engine"):
        captured(cupy, lambda: net.predict(x, check_finite=False, engine="array"))
    with pytest.raises(RuntimeError, match="once before the capture"):
        captured(cupy, lambda: net.predict(x, check_finite=False))
    assert_allclose(net.predict(x, engine="compiled", check_finite=False).get(), expected, atol=1e-5)
