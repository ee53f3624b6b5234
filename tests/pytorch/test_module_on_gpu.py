"""The module on CUDA tensors: PyTorch's own where it has them, and stand-ins wherever CuPy runs."""

import contextlib
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp.compiler.cuda.device import Device
from anymlp.compiler.cuda.executable import CudaExecutable
from tests.compiler.cuda.conftest import occupy  # noqa: F401

torch = pytest.importorskip("torch")
from anymlp.torch.passes import Request  # noqa: E402

GPU = torch.device("cuda", 0)
NETWORKS = {
    "members": {"members": 2, "layer_norm": True, "output": "softmax"},
    "grid": {"encoding": anymlp.HashGrid(3, 2, 64, 2, 16, box=[(0, 1), (0, 2)])},
}


def make_module(name):
    net = anymlp.MLP([2, 20, 3], activation="silu", standardize=False, seed=0, **NETWORKS[name])
    module = anymlp.torch.Module(net)
    torch.manual_seed(0)
    module.target_scale[1] = 1 if name == "members" else 2
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


class CudaTensor:
    """As much of a CUDA tensor as a runner uses. It insists on being shared on PyTorch's current stream."""

    device, stream = GPU, None

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, getattr(torch, array.dtype.name)

    detach = resolve_neg = to_dense = lambda self: self

    def _is_zerotensor(self):
        return False

    def data_ptr(self):
        return self.array.data.ptr

    def is_contiguous(self):
        return self.array.flags.c_contiguous

    def contiguous(self):
        return CudaTensor(self.array.astype(self.array.dtype, "C", copy=False))

    def __dlpack__(self, stream, **options):
        assert stream == (self.stream.ptr or 1)
        return self.array.__dlpack__(stream=stream, **options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.fixture
def upload(cupy, monkeypatch):
    """Makes stand-ins of tensors. While it lasts, PyTorch's current stream is `CudaTensor.stream`."""
    monkeypatch.setattr(CudaTensor, "stream", cupy.cuda.Stream.null)
    monkeypatch.setattr(torch, "from_dlpack", lambda array: CudaTensor(cupy.from_dlpack(array)))
    for name in ("is_batchedtensor", "is_legacy_batchedtensor"):
        monkeypatch.setattr(torch._C._functorch, name, lambda tensor: False)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=CudaTensor.stream.ptr)
    )
    return lambda tensors: [CudaTensor(cupy.asarray(each.detach().numpy())) for each in tensors]


@torch.no_grad()
def all_passes(runner, tensors, x, grad, u):
    y, *activations = runner.run(Request(0, True, True), tensors, [x])
    first = runner.run(Request(1, parameters=runner.trained), tensors, [x, grad, *activations])
    request = Request(2, True, False, True, runner.trained, runner.trained[:1])
    return [y, *first, *runner.run(request, tensors, [x, grad, u], first[:1])]


def operands(module, *front):
    return [*module._tensors(), *(torch.rand(*front, width) for width in (2, 3, 2))]


def run_on(device, module, tensors):
    return all_passes(module._runner(torch.float32, device), tensors[:-3], *tensors[-3:])


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours.array.get(), theirs, rtol=1e-3, atol=1e-4 * float(theirs.abs().max()))


@pytest.mark.parametrize("name", NETWORKS)
def test_each_pass_agrees_with_the_cpu(upload, monkeypatch, name):
    module = make_module(name)
    monkeypatch.setattr(Device, "capture", None)  # no number of rows needs a CUDA graph of its own
    for front in [(40,), (3, 11)]:
        tensors = operands(module, *front)
        assert_same(run_on(GPU, module, upload(tensors)), run_on(torch.device("cpu"), module, tensors))


def test_it_follows_pytorchs_stream_without_a_copy_or_a_wait(cupy, upload, occupy, monkeypatch):  # noqa: F811
    module, read, run = make_module("grid"), set(), CudaExecutable.run
    tensors = operands(module, 40)
    expected = run_on(torch.device("cpu"), module, tensors)
    placed, zeros = upload(tensors), upload(map(torch.zeros_like, tensors))
    cupy.cuda.Device().synchronize()
    CudaTensor.stream = stream = cupy.cuda.Stream(non_blocking=True)
    run_on(GPU, module, zeros)  # the first calls compile, and wait

    def spy(executable, streams, *others):
        read.update(array.data.ptr for array in (*streams, *executable._bound))
        return run(executable, streams, *others)

    monkeypatch.setattr(CudaExecutable, "run", spy)
    with stream:
        occupy(0.5)
        for target, source in zip(zeros, placed, strict=True):
            target.array[...] = source.array
    event = stream.record()
    found = run_on(GPU, module, zeros)
    assert not event.done
    assert read >= {tensor.data_ptr() for tensor in zeros}
    stream.synchronize()
    assert_same(found, expected)


def test_two_streams_do_not_share_a_gradient(cupy, upload):
    module, cases, streams = make_module("grid"), [], [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    carries, clear = set(), CudaExecutable.clear
    with pytest.MonkeyPatch.context() as patch:
        for stream in streams:
            placed = upload(tensors := operands(module, 40))
            cupy.cuda.Device().synchronize()
            patch.setattr(
                CudaExecutable, "clear", lambda e, s=stream: carries.add((id(e), s.ptr)) or clear(e)
            )
            CudaTensor.stream = stream
            cases.append((run_on(GPU, module, placed), tensors, placed))
    cupy.cuda.Device().synchronize()
    assert len(dict(carries)) == len(carries)
    for found, tensors, _ in cases:
        assert_same(found, run_on(torch.device("cpu"), module, tensors))


def test_a_capture_is_refused(cupy, upload):
    module = make_module("grid")
    placed = upload(operands(module, 40))
    CudaTensor.stream = stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    with pytest.raises(RuntimeError, match="cannot capture"):
        run_on(GPU, module, placed)
    stream.end_capture()


def test_a_bad_id_gives_nan(upload):
    module = anymlp.torch.Module(anymlp.MLP([1, 3, 1], encoding=anymlp.Embedding({0: 4}), standardize=False))
    x = torch.tensor([[3.0], [4.0], [-1e9]])
    (y,) = module._runner(torch.float32, GPU).run(Request(0, True), upload(module._tensors()), upload([x]))
    assert np.isnan(y.array.get()).ravel().tolist() == [False, True, True]


@pytest.mark.parametrize("name", NETWORKS)
def test_pytorchs_own_tensors_train_on_gpu(cupy, name):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")

    def train(module, x):
        optimizer, x = torch.optim.SGD(module.parameters(), 1e-3), x.clone().requires_grad_()
        for rows in (50, 7, 0, 50):
            optimizer.zero_grad()
            y = module(x[:, :rows])
            (slope,) = torch.autograd.grad(y[..., 0].sum(), x, create_graph=True)
            (y.square().sum() + slope.square().mean()).backward()
            optimizer.step()
        return [each.detach().cpu() for each in (module(x), x.grad, *module.parameters())]

    on_cpu, x = make_module(name), torch.rand(4, 50, 2)
    start, expected = on_cpu.to_mlp(), train(on_cpu, x)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            module = anymlp.torch.Module(start.to("cupy"))
            torch.testing.assert_close(train(module, x.cuda()), expected, rtol=1e-3, atol=1e-3)
        back = module.to_mlp()
        assert back.backend == "cupy"
        assert_allclose(back.predict(x[0].numpy()), expected[0][0], rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(module.cpu()(x), expected[0], rtol=1e-3, atol=1e-3)
