"""The module's derivatives, against finite differences and against PyTorch's own autograd."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp import MLP, Activate, Dense, Embedding, Fourier, HashGrid, LayerNorm, Residual
from anymlp.formulas.architecture import BUILT_IN_LAYERS
from anymlp.formulas.layers import Dropout, Logarithm
from tests.files.frozen import Gain

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
prune = pytest.importorskip("torch.nn.utils.prune")


GRID = HashGrid(levels=2, table_size=8, coarsest=1, finest=5, box=[(0, 2), (-1, 3)])
NETWORKS = {
    "grid": ([GRID, Dense(3), Activate("silu"), Dropout(), Dense(2)], {"members": 2, "output": "softmax"}),
    "embedding": ([Embedding({0: 3}, 2), Dense(3), Activate("tanh"), Dense(1)], {"output": "exp"}),
    "blocks": ([Fourier(2, 0.3), Residual([LayerNorm(), Dense(4), Activate("gelu")]), Dense(3)], {}),
    "own": ([Logarithm([1, 0]), Gain(), Activate(anymlp.Activation("s", lambda xp, z: xp.sin(z)))], {}),
}


def make_module(layers, **options):
    """A module in float64 with random parameters and a scaling."""
    module = anymlp.torch.Module(MLP.from_layers(2, layers, standardize=False, dtype="float64", **options))
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1 if layers[0] is GRID else 0.7)
    if layers[0] is not GRID:
        module.input_scale[:, 1] = torch.tensor([0.2, 3.0])
    if options.get("output") != "softmax":
        module.target_scale[1] = 1.5
    return module


def test_each_layer_has_a_case():
    used = {type(layer) for layers, _ in NETWORKS.values() for layer in layers}
    assert used | {LayerNorm} >= set(BUILT_IN_LAYERS.values())


@pytest.mark.parametrize("name", NETWORKS)
def test_first_and_second_derivatives_match_finite_differences(name):
    layers, options = NETWORKS[name]
    module = make_module(layers, **options)
    x, ids = torch.rand(3, 2, dtype=torch.float64) + 0.1, torch.tensor([[0.0], [2], [2]])
    names, parameters = zip(*module.named_parameters(), strict=True)

    def function(x, *values):
        x = torch.cat([ids, x[:, 1:]], 1) if name == "embedding" else x
        return torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

    inputs = [x.requires_grad_(), *(each.detach().requires_grad_() for each in parameters)]
    assert torch.autograd.gradcheck(function, inputs)

    def gradient(seed, *inputs):  # as one vector, so that one program serves all its entries
        return torch.cat(
            [g.ravel() for g in torch.autograd.grad(function(*inputs), inputs, seed, True, True)]
        )

    seed = torch.randn_like(function(*inputs), requires_grad=True)
    assert torch.autograd.gradcheck(gradient, [seed, *inputs], fast_mode=True)


@pytest.fixture(scope="module")
def module():
    return make_module([Dense(5), Activate("tanh"), Dense(2)])


def plain(module, x):
    (mean, deviation), (offset, factor) = module.input_scale, module.target_scale
    hidden = torch.tanh((x - mean) / deviation @ module.weights[0] + module.biases[0][0])
    return (hidden @ module.weights[1] + module.biases[1][0]) * factor + offset


def eikonal(f, x, parameters):
    (slope,) = torch.autograd.grad(f(x)[..., 0].sum(), x, create_graph=True)
    return (slope.norm(dim=-1) - 1).square().sum() + f(x).sum()


def nested(f, x, parameters):
    """Several calls before one backward pass, of which one feeds the next."""
    return f(f(x).sin()).square().sum() + f(2 * x).relu_().sum()


def gradient_penalty(f, x, parameters):
    gradient = torch.autograd.grad(f(x).square().sum(), parameters, create_graph=True)
    return sum(each.square().sum() for each in gradient)


def checkpointed(f, x, parameters):
    return torch.utils.checkpoint.checkpoint(f, 2 * x, use_reentrant=False).square().sum()


@pytest.mark.parametrize("shape", [(7, 2), (2,), (3, 1, 1500, 2), (0, 2), (3, 0, 2)])
@pytest.mark.parametrize("loss", [eikonal, nested, gradient_penalty, checkpointed])
def test_a_loss_has_the_gradient_that_it_has_in_plain_pytorch(module, loss, shape):
    x = torch.randn(*shape[:-1], 4, dtype=torch.float64)[..., ::2].requires_grad_()  # it is not contiguous
    parameters = [*module.parameters()]
    found, expected = (
        torch.autograd.grad(loss(f, x, parameters), [x, *parameters], materialize_grads=True)
        for f in (module, lambda x: plain(module, x))
    )
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def test_only_what_is_asked_for_is_computed(module, monkeypatch):
    runner, requests = anymlp.torch.runner.Runner, []
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda *given: requests.append(given[1]) or run(*given))
    x = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    torch.autograd.grad(module(x).sum(), x)
    torch.autograd.grad(module(x).sum(), [*module.parameters()])
    with torch.no_grad():
        module(x)
    found = [(each.activations, each.inputs, len(each.parameters)) for each in requests]
    assert found == [
        (True, False, 0),
        (False, True, 0),
        (True, False, 0),
        (False, False, 4),
        (False, False, 0),
    ]


def test_frozen_parameters_get_no_gradient_and_the_others_add_up():
    module, x = make_module([Dense(5), Activate("tanh"), Dense(2)]), torch.ones(3, 2, dtype=torch.float64)
    module.biases.requires_grad_(False)
    loss = module(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    expected = torch.autograd.grad(2 * plain(module, x).sum(), [*module.weights])
    torch.testing.assert_close([each.grad for each in module.weights], [*expected])
    assert [each.grad for each in module.biases] == [None, None]
    assert not module.requires_grad_(False)(x).requires_grad


@pytest.mark.parametrize("changed", ["x", "parameter"])
def test_a_change_between_forward_and_backward_is_refused(module, changed):
    x = torch.ones(3, 2, dtype=torch.float64)
    y = module(x)
    with torch.no_grad():
        (x if changed == "x" else module.weights[1]).mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_third_derivative_is_refused(module):
    x = torch.ones(3, 2, dtype=torch.float64, requires_grad=True)
    (first,) = torch.autograd.grad(module(x)[:, 0].sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    assert_allclose(second.detach(), module.to_mlp().hessian(x.detach().numpy())[:, 0, 0])
    with pytest.raises(NotImplementedError, match="not a third time"):
        (second.sum() + module(x).sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # PyTorch's own, as it sets forward mode up
def test_forward_mode_and_transforms_are_refused(module):
    x = torch.ones(3, 2, dtype=torch.float64)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        module(forward_ad.make_dual(x, x))
    for transform in (torch.func.vmap, torch.func.jacrev, torch.func.jacfwd):
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            transform(module)(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers_are_refused(module):
    x = torch.ones(3, 2, dtype=torch.float64)
    for trace in (lambda: torch.jit.trace(module, x), lambda: make_fx(module)(x)):
        with pytest.raises(NotImplementedError, match="cannot trace"):
            trace()


def test_a_pruned_matrix_trains_where_it_is_not_masked(module):
    x = torch.ones(3, 2, dtype=torch.float64)
    prune.l1_unstructured(module.weights, "0", amount=0.5)
    optimizer, losses = torch.optim.SGD([module.get_parameter("weights.0_orig")], 1e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(module(x).square().sum())
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[1] < losses[0]
    assert (module.weights[0] == 0).double().mean() == 0.5


def test_a_backward_pass_has_the_scale_of_its_forward_pass(module):
    x = torch.ones(3, 2, dtype=torch.float64, requires_grad=True)
    (expected,), y = torch.autograd.grad(module(x).sum(), x), module(x)
    module.input_scale.mul_(2)
    assert_allclose(torch.autograd.grad(y.sum(), x)[0], expected)


def test_a_buffer_cannot_be_trained():
    module = make_module([Fourier(2), Dense(1)])
    module.frequencies[0].requires_grad_()
    with pytest.raises(ValueError, match="buffers are constants"):
        module(torch.ones(2))


def test_a_surrogate_gradient_is_passed_back_once():
    step = anymlp.Activation("step", lambda xp, z: xp.floor(z), lambda xp, z, a: 3 * z, exact=False)
    module = anymlp.torch.Module(MLP.from_weights([[[2.0]]], [[0.0]], output=step))
    x = torch.tensor([1.25], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(y := module(x), x, create_graph=True)
    assert (y.item(), slope.item()) == (2, 15)
    with pytest.raises(NotImplementedError, match="'step' has a surrogate"):
        slope.backward()


def test_a_formula_that_cannot_be_compiled_runs_on_arrays():
    activation = anymlp.Activation("t", lambda xp, z: np.tanh(np.asarray(z)), lambda xp, z, a: 1 - a * a)
    module = make_module([Dense(5), Activate(activation), Dense(2)])
    inputs = [torch.randn(3, 2, dtype=torch.float64, requires_grad=True), *module.parameters()]
    found, expected = (
        torch.autograd.grad(y.sum(), inputs) for y in (module(inputs[0]), plain(module, inputs[0]))
    )
    torch.testing.assert_close(found, expected)
