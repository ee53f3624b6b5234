"""The module among PyTorch's tools: optimizers, copies, dtypes, modes, threads and `torch.compile`."""

import copy
import gc
import io
import pickle
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import MLP, engines
from tests.support import ROOT

torch = pytest.importorskip("torch")

X = np.random.default_rng(0).normal([5, -3, 0], [2, 0.1, 0], (40, 3)).astype(np.float32)  # one is constant
Y = np.c_[100 + X[:, 0] * X[:, 1], X[:, 0]]
x = torch.from_numpy(X)


def network(**options):
    return MLP([3, 8, 2], **{"activation": "tanh", "seed": 0} | options)


@pytest.fixture(scope="module")
def net():
    fitted = network()
    fitted.fit(X, Y, epochs=2, engine="array")
    return fitted


@pytest.fixture
def module(net):
    return anymlp.torch.Module(net)


def outputs(module, x=x):
    return module(x).detach().numpy()


def test_it_has_the_networks_function_and_parameters(net, module):
    assert_array_equal(outputs(module), net.predict(X))
    assert {name: p.tolist() for name, p in module.named_parameters()} == {
        name: p.tolist() for name, p in net.parameters.items()
    }
    assert [*module.state_dict()] == ["input_scale", "target_scale", *net.parameters]


def test_an_optimizer_trains_it_and_the_network_comes_back(net, module, tmp_path):
    before, optimizer, losses = net.predict(X), torch.optim.Adam(module.parameters(), 0.03), []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(module(x), torch.from_numpy(Y)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20
    back, expected = module.to_mlp(), outputs(module)
    optimizer.step()
    back.save(tmp_path / "net")
    assert_array_equal(anymlp.load(tmp_path / "net").predict(X), expected)
    assert_array_equal(net.predict(X), before)
    back.to_c(tmp_path / "net.c")
    assert back.fit(X, Y, epochs=1, engine="array").loss[0] < 0.1


def test_a_state_dict_brings_its_scaling_to_a_module_without_one(net, module):
    other, file = anymlp.torch.Module(network(standardize=False, seed=1)), io.BytesIO()
    other(x)
    torch.save(module.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_array_equal(outputs(other), net.predict(X))
    assert_array_equal(other.to_mlp().predict(X), net.predict(X))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_has_parameters_of_its_own(module, duplicate):
    expected = outputs(module)
    other = duplicate(module)
    torch.nn.init.zeros_(module.weights[1])
    assert_array_equal(outputs(other), expected)
    assert not np.ptp(outputs(module), axis=0).any()


@pytest.mark.parametrize(
    "change",
    [
        lambda module, new: setattr(module.weights[0], "data", new),
        lambda module, new: setattr(module.weights, "0", torch.nn.Parameter(new)),
        lambda module, new: setattr(module.weights[0], "data", new.T.contiguous().T),
        lambda module, new: module.share_memory().weights[0].data.copy_(new),
    ],
)
def test_a_parameter_may_move(net, module, change):
    module(x)
    change(module, torch.ones(3, 8))
    module(x)
    module.weights[0].data.mul_(0.5)
    expected = net.to()
    expected.set_parameters({"weights.0": np.full((3, 8), 0.5)})
    assert_array_equal(outputs(module), expected.predict(X))


def test_a_parameter_of_another_shape_or_dtype_is_refused(module):
    module(x)
    for wrong in (module.biases[0].data[:, :4], module.biases[0].data.double()):
        module.biases[0].data = wrong
        with pytest.raises(ValueError, match=r"biases.0 must be torch.float32 of shape \(1, 8\)"):
            module(x)


def test_a_parametrization_is_followed(module):
    torch.nn.utils.parametrizations.orthogonal(module.weights, "1")
    module(x).sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())
    assert_allclose((found := module.to_mlp().parameters["weights.1"]).T @ found, np.eye(2), atol=1e-6)


def test_a_cast_keeps_a_large_offset():
    net = MLP.from_weights([[[1.0]]], [[0.0]], input_scale=([1e9 + 1], [2]), dtype="float32")
    module, times = anymlp.torch.Module(net), torch.tensor([[10**9 + 4]])
    for dtype in (torch.float64, torch.float32):
        torch.nn.Sequential(module).to(dtype)
        assert (module(times).item(), module(times).dtype) == (1.5, dtype)
        assert (module(times.double()).item(), module(times.double()).dtype) == (1.5, torch.float64)
        assert module(times.float()).dtype == dtype == getattr(torch, module.to_mlp().dtype)
    with pytest.raises(TypeError, match="bf16=True"):
        module.half()(times)


def test_it_keeps_its_precision_under_autocast(module):
    before = torch.nn.Linear(3, 3)
    with torch.autocast("cpu"):
        y = module(rounded := before(x))
    y.sum().backward()
    assert rounded.dtype == torch.bfloat16
    assert_array_equal(y.detach(), outputs(module, rounded.float()))
    assert before.weight.grad.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_after_a_call_without_a_graph(net, module, mode):
    with mode():
        y = module(x.clone())
    assert_array_equal(y.numpy(), net.predict(X))
    module(x).sum().backward()
    assert_allclose(module.biases[1].grad[0], len(X) * Y.std(axis=0), rtol=1e-5)


def test_new_numbers_of_rows_compile_nothing(module, monkeypatch):
    module(x).sum().backward()
    monkeypatch.setattr(engines, "make_executable", None)
    for rows in (2, 3, 777, 5000):
        module.zero_grad()
        module(x[:1].expand(rows, 3)).sum().backward()
        assert_allclose(module.biases[1].grad[0], rows * Y.std(axis=0), rtol=1e-4)


def test_members_are_averaged_without_those_that_diverged():
    net = network(members=3, standardize=False)
    net._model.state = net._model.state._replace(diverged=(1,))
    module = anymlp.torch.Module(net)
    assert_allclose(outputs(module), net.predict_members(X)[::2].mean(axis=0), atol=1e-6)
    assert module.to_mlp().members == 2


def test_a_grid_keeps_its_box():
    grid = anymlp.HashGrid(2, 2, 16, 2, 4, box=[(0, 1)] * 3)
    net = anymlp.torch.Module(network(encoding=grid, standardize=False)).to_mlp()
    assert anymlp.torch.Module(net).input_scale.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_a_constant_in_a_users_formula_may_change():
    slope = [2.0]
    output = anymlp.Activation("line", lambda xp, z: slope[0] * z)
    module = anymlp.torch.Module(MLP.from_weights([[[1.0]]], [[0.0]], output=output))
    first, slope[0] = module(torch.ones(1)).item(), 3.0
    assert (first, module(torch.ones(1)).item()) == (2, 3)


def test_threads_get_their_own_results(module):
    def gradient(rows):
        return torch.autograd.grad(module(x[:rows]).square().sum(), [*module.parameters()])

    counts = [*range(2, 40)] * 5
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(gradient, counts)], [*map(gradient, counts)], rtol=0, atol=0)


def test_it_lets_go_of_its_memory(net):
    module = anymlp.torch.Module(net)
    module(x).sum().backward()
    old = weakref.ref(module.weights[0].untyped_storage())
    module.double()
    gc.collect()
    assert old() is None


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # PyTorch gives and hides it at any graph break
def test_compiling_around_it_changes_no_result(module):
    def step(x):
        module.zero_grad()
        (loss := module(2 * x).sin().sum()).backward()
        return loss, [parameter.grad for parameter in module.parameters()]

    torch.testing.assert_close(torch.compile(step, backend="eager")(x), step(x))


@pytest.mark.parametrize("bad", [-1, 4, 1.5, np.nan])
def test_a_bad_id_is_refused_by_name(bad):
    module = anymlp.torch.Module(MLP([2, 3, 1], encoding=anymlp.Embedding({1: 4}, 2), standardize=False))
    with pytest.raises(ValueError, match=r"row 1, column 1.*from 0 to 3"):
        module(torch.tensor([[0.5, 3], [0.5, bad]]))
    assert module(torch.tensor([[np.nan, 3], [0.5, 3]])).isnan().tolist() == [[True], [False]]


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (X, TypeError, "must be a tensor"),
        (x.T, ValueError, r"\(\.\.\., 3\), not \(3, 40\)"),
        (x[0, 0], ValueError, r"not \(\)"),
        (x.to("meta"), ValueError, "x is on meta"),
        (x * 1j, TypeError, "must be real"),
    ],
)
def test_wrong_inputs_are_refused(module, given, error, message):
    with pytest.raises(error, match=message):
        module(given)


def test_wrong_networks_are_refused(module):
    with pytest.raises(ValueError, match="scaling is settled"):
        anymlp.torch.Module(network())
    with pytest.raises(ValueError, match="grid's box"):
        anymlp.torch.Module(network(encoding=anymlp.HashGrid(1), standardize=False))
    with pytest.raises(TypeError, match=r"must be an anymlp\.MLP"):
        anymlp.torch.Module(module)
    module.biases[0].data[0, 0] = np.nan
    with pytest.raises(ValueError, match=r"biases\.0 has a value that is not finite"):
        module.to_mlp()


def test_the_example_learns_a_distance():
    example = runpy.run_path(ROOT / "examples" / "eikonal.py")
    field = anymlp.torch.Module(example["make_network"]())
    example["train"](field, 300)
    assert example["error"](field) < 0.04


@pytest.mark.parametrize("input_scale", [([0.0], [1.0]), ([3.0], [2.0])])
def test_a_cast_that_would_spoil_the_outputs_is_refused(input_scale):
    weights = [[[1.0], [1.0 + 1e-8]], [[-1e8, 1e8]]]  # a difference quotient of tanh
    scales = {"input_scale": input_scale, "target_scale": ([1.0], [2.0])}
    net = MLP.from_weights(weights, [[0.0, 0.0], [0.0]], activation="tanh", dtype="float64", **scales)
    module = anymlp.torch.Module(net)
    for cast in (module.float, lambda: torch.nn.Sequential(module).to(torch.float32)):
        with pytest.raises(ValueError, match="weights that cancel"):
            cast()
    assert module.weights[0].dtype == torch.float64


def test_moving_a_module_leaves_a_spectral_norm_as_it_was():
    module = anymlp.torch.Module(MLP([40, 40, 1], standardize=False, seed=0))
    torch.nn.utils.parametrizations.spectral_norm(module.weights, "0")  # each read is a power iteration
    before = copy.deepcopy(module.state_dict())
    torch.testing.assert_close(module.to("cpu").state_dict(), before, rtol=0, atol=0)
