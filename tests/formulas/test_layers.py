"""The built-in layers, and networks that are lists of them."""

import copy
import json
import pickle
import re
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import Activate, Dense, Dropout, Fourier, LayerNorm, Residual
from anymlp.backends import to_host
from tests.custom.test_layers_and_solvers import Gain, Gated
from tests.support import ROOT, Setup, finite_differences, flat, named, r_squared

ARRAY = Setup("numpy", None, "array")
TANH = Activate("tanh")
# All of them in one network, which costs one compilation.
EVERYTHING = [
    Fourier(2, scale=0.2),
    Residual([Dense(4), LayerNorm(), Activate(anymlp.sine(2)), Dropout(), Residual([Dense(4), TANH])]),
    Dense(2),
]
STACKS = {
    "everything": EVERYTHING,
    "residual first": [Residual([Residual([Dense(3), TANH]), Dense(3)]), Dense(2)],
    "residual last": [Dense(2), Residual([Dense(4), TANH, Dense(2)])],
    "norm first, activation last": [LayerNorm(), Dense(2), Activate("softplus")],
    "own first and last": [Gated(4), Dense(2), Gain()],
    "untrained first": [Residual([TANH]), Dropout(), Dense(4), Fourier(1, scale=0.1)],
    "nothing dense": [Gated(2)],
}
every_stack = pytest.mark.parametrize("layers", STACKS.values(), ids=STACKS)


@pytest.fixture
def data(linear):
    """Inputs and two targets, all far from the mean 0 and the deviation 1."""
    X, y, _ = linear
    return X * [1, 5, 0.2] + [2, -3, 1], np.column_stack([3 * y + 5, np.sin(X[:, 0]) / 2 - 1])


def fitted(layers, data, **options):
    net = ARRAY.from_layers(3, layers, **options)
    ARRAY.fit(net, *data, solver=anymlp.Adam(0.02), epochs=2)
    return net


def test_the_options_and_their_gradients_are_those_of_pytorch(data):
    torch = pytest.importorskip("torch")
    options = {"layer_norm": True, "residual": True, "encoding": Fourier(2, 0.3), "standardize": False}
    net = ARRAY.net([3, 4, 4, 5, 5, 2], activation=anymlp.sine(frequency=3), **options)
    ARRAY.fit(net, *data, solver=anymlp.Adam(0.1), epochs=2)
    p = {name: torch.tensor(array, requires_grad=True) for name, array in net.parameters.items()}
    angles = torch.tensor(data[0]) @ p["frequencies.0"][:, :2]
    a = torch.cat([angles.sin(), angles.cos()], dim=1)
    for k in range(4):
        z = a @ p[f"weights.{k}"] + p[f"biases.{k}"]
        z = torch.nn.functional.layer_norm(z, z.shape[1:], p[f"gains.{k}"][0], p[f"shifts.{k}"][0])
        a = torch.sin(3 * z) + (a if k in (1, 3) else 0)
    outputs = a @ p["weights.4"] + p["biases.4"]
    (((outputs - torch.tensor(data[1])) ** 2).sum() / 120).backward()
    assert_allclose(ARRAY.predict(net, data[0]), outputs.detach(), atol=1e-10)
    gradients = net.parameter_gradients(*data, engine="array")[1]
    assert set(p) - set(gradients) == {"frequencies.0", "phases.0"}
    for name, gradient in gradients.items():
        assert_allclose(gradient, p[name].grad, atol=1e-9)


def test_fourier_draws_frequencies_of_its_scale_and_never_trains_them(data):
    drawn = ARRAY.net([3, 1], encoding=Fourier(500, scale=3)).parameters["frequencies.0"]
    assert np.std(drawn) == pytest.approx(2 * np.pi * 3, rel=0.05)
    net = ARRAY.from_layers(3, EVERYTHING)
    before = net.parameters
    ARRAY.fit(net, *data, solver=anymlp.Adam(0.1, weight_decay=0.1), l2=0.1, epochs=2)
    kept = [name for name, array in net.parameters.items() if (array == before[name]).all()]
    assert kept == ["frequencies.0", "phases.0"]


def test_a_siren_starts_as_in_its_paper():
    first, hidden, last = ARRAY.net([2, 300, 300, 3], activation=anymlp.sine(frequency=30)).weights
    bounds = [abs(each).max() for each in (first, hidden, last)]
    assert bounds == pytest.approx([1 / 2, np.sqrt(6 / 300) / 30, np.sqrt(6 / 300) / 30], rel=0.02)


def test_fourier_features_a_siren_and_a_grid_fit_a_photograph_10_decibels_better(capsys):
    pytest.importorskip("PIL")
    runpy.run_path(ROOT / "examples/photograph.py")["main"]()
    plain, *others = map(float, re.findall(r"(\S+) dB", capsys.readouterr().out))
    assert [each > plain + 10 for each in others] == [True] * 3


@every_stack
def test_all_derivatives_are_those_of_finite_differences(layers, data):
    net, (X, y) = fitted(layers, data), (each[:5] for each in data)
    loss, gradients = net.parameter_gradients(X, y, engine="array")
    assert loss == pytest.approx(np.sum((ARRAY.predict(net, X) - y) ** 2) / 10)
    differences = finite_differences(net, X, y)
    for name, gradient in gradients.items():
        assert_allclose(gradient, differences[name], rtol=1e-5, atol=1e-6)
    by_inputs = [(ARRAY.predict(net, X + h) - ARRAY.predict(net, X - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    jacobian = np.stack(by_inputs, axis=-1)
    assert_allclose(net.jacobian(X, engine="array"), jacobian, rtol=1e-5, atol=1e-6)
    assert_allclose(net.backward(X, y, engine="array"), np.einsum("ro,roi->ri", y, jacobian), 1e-5, 1e-5)


@pytest.mark.parametrize("name", [name for name in STACKS if name != "nothing dense"])
def test_weights_go_back_in_and_have_the_gradient_of_loss_and_gradient(name, data):
    net = fitted(STACKS[name], data)
    before, given = ARRAY.predict(net, data[0]), [net.weights, net.biases]
    _, *gradients = net.loss_and_gradient(*data, engine="array")
    random = np.random.default_rng(0)
    direction = [[random.normal(size=array.shape) for array in arrays] for arrays in given]

    def loss_at(step):
        net.set_weights(
            *(
                [a + step * d for a, d in zip(*pair, strict=True)]
                for pair in zip(given, direction, strict=True)
            )
        )
        return np.sum((ARRAY.predict(net, data[0]) - data[1]) ** 2) / 120

    slope = (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6
    assert sum(flat(g) @ flat(d) for g, d in zip(gradients, direction, strict=True)) == pytest.approx(slope)
    loss_at(0)
    assert_allclose(ARRAY.predict(net, data[0]), before, atol=1e-12)


def outcome(setup, layers, data, members):
    net = setup.from_layers(3, layers, members=members)
    dropout = 0.2 if "Dropout" in repr(layers) else 0
    setup.fit(net, *data, solver=anymlp.Adam(0.02), epochs=2, batch_size=30, dropout=dropout, l2=0.01)
    return flat([named(net), setup.predict(net, data[0]), net.jacobian(data[0], engine=setup.engine)])


def test_every_backend_and_engine_trains_alike(setup, data):
    def briefly(setup):  # each new shape takes JAX many compilations
        net = setup.from_layers(3, [Fourier(1), Residual([LayerNorm(), Dense(2)])], standardize=False)
        setup.fit(net, *data, solver=anymlp.SGD(), epochs=2)
        return named(net)

    run = briefly if setup.backend == "jax" else lambda each: outcome(each, EVERYTHING, data, 2)
    assert_allclose(run(setup), run(ARRAY), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "members"), [("everything", None), ("own first and last", 2), ("untrained first", 2)]
)
def test_the_compiled_engines_take_other_stacks(fast_setup, data, name, members):
    assert_allclose(*(outcome(each, STACKS[name], data, members) for each in (fast_setup, ARRAY)), atol=1e-9)


@every_stack
def test_members_train_and_average_as_single_networks(layers, data):
    net = ARRAY.from_layers(3, layers, members=3)
    singles = [net.member(k) for k in range(3)]
    for each in (net, *singles):
        ARRAY.fit(each, *data, solver=anymlp.Muon(), epochs=2)
    for ask in (anymlp.MLP.predict, anymlp.MLP.jacobian):
        expected = np.mean([ask(each, data[0], engine="array") for each in singles], axis=0)
        assert_allclose(ask(net, data[0], engine="array"), expected, atol=1e-9)


@every_stack
@pytest.mark.parametrize(
    "solver",
    [anymlp.Adam(0.03), anymlp.SGD(0.1), anymlp.Muon(0.05), "lbfgs", "lm"],
    ids=lambda s: repr(s)[:4],
)
def test_every_solver_lowers_the_loss(layers, solver, data):
    net = ARRAY.from_layers(3, layers)
    ARRAY.fit(net, *data, solver=anymlp.SGD(0), epochs=1)
    before = np.mean((ARRAY.predict(net, data[0]) - data[1]) ** 2 / data[1].var(axis=0))
    ARRAY.fit(net, *data, solver=solver, epochs=12)
    assert np.mean((ARRAY.predict(net, data[0]) - data[1]) ** 2 / data[1].var(axis=0)) < 0.95 * before


@every_stack
def test_levenberg_marquardt_finds_a_nearby_network_exactly(layers, data):
    """Only the right Jacobian of each row converges so fast."""
    X, net = (
        (data[0] - data[0].mean(axis=0)) / data[0].std(axis=0),
        ARRAY.from_layers(3, layers, standardize=False),
    )
    y, random = ARRAY.predict(net, X), np.random.default_rng(1)
    trained = net.parameter_gradients(X, y, engine="array")[1]
    net.set_parameters(
        {n: p + random.normal(0, 1e-3, p.shape) for n, p in net.parameters.items() if n in trained}
    )
    before = net.parameter_gradients(X, y, engine="array")[0]
    history = ARRAY.fit(net, X, y, solver=anymlp.LevenbergMarquardt(damping=1e-8), epochs=4)
    assert history.loss[-1] < 1e-6 * before


@every_stack
@pytest.mark.parametrize("members", [None, 2])
def test_files_pickles_checkpoints_and_onnx_keep_the_network(layers, members, data, tmp_path):
    def fit(net, epochs, **options):
        ARRAY.fit(net, *data, epochs=epochs, batch_size=32, **options)
        return net

    def new():
        return ARRAY.from_layers(3, layers, members=members)

    whole, parted = fit(new(), 2), fit(new(), 1, checkpoint=tmp_path / "run")
    parted.save(tmp_path / "net")
    loaded = anymlp.load(tmp_path / "net", layers=[Gated, Gain])
    assert (loaded.sizes, [*map(type, loaded.layers)]) == (whole.sizes, [*map(type, layers)])
    copies = [fit(each, 1) for each in (loaded, pickle.loads(pickle.dumps(parted)), copy.deepcopy(parted))]
    for each in (*copies, fit(new(), 2, checkpoint=tmp_path / "run")):
        assert_array_equal(ARRAY.predict(each, data[0]), ARRAY.predict(whole, data[0]))

    whole.to_onnx(tmp_path / "net.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "net.onnx")
    assert_allclose(session.run(["y"], {"X": data[0]})[0], ARRAY.predict(whole, data[0]), atol=1e-5)


def test_a_checkpoint_of_other_layers_is_refused(data, tmp_path):
    def fit(**options):
        ARRAY.fit(ARRAY.net([3, 4, 4, 2], **options), *data, epochs=1, checkpoint=tmp_path / "run")

    fit(encoding=Fourier(2))
    for options in [{}, {"encoding": Fourier(2, scale=7)}, {"encoding": Fourier(2), "residual": True}]:
        with pytest.raises(ValueError, match="another architecture"):
            fit(**options)


def trained_long(layers, X, y, **options):
    """Past the steps up to which a change of scaling may choose another start."""
    net = ARRAY.from_layers(3, layers, **options)
    ARRAY.fit(net, X, y, epochs=1, batch_size=1)
    return net


@every_stack
def test_a_change_of_scaling_keeps_the_function(layers, data):
    X, y = (np.tile(each, (2, 1)) for each in data)
    net = trained_long(layers, X * [1, 0, 1], y)
    before = ARRAY.predict(net, X * [1, 0, 1])
    for later, rescale in [((X, y), False), ((3 * X + 4, 2 * y - 9), True)]:
        ARRAY.fit(net, *later, solver=anymlp.SGD(0), epochs=1, rescale=rescale)
        assert_allclose(ARRAY.predict(net, X * [1, 0, 1]), before, atol=1e-10)


@pytest.mark.parametrize("first", [Fourier(16, scale=0.1), Residual([Dense(3), TANH]), Gain()], ids=repr)
def test_a_column_that_starts_to_vary_can_be_learned(first, data):
    X, y = np.tile(data[0], (2, 1)), np.tile(data[0][:, 1], 2)
    net = trained_long([first, Dense(8), TANH, Dense(1)], X * [1, 0, 1], X[:, 0])
    ARRAY.fit(net, X, y, solver="lbfgs", epochs=15)
    others = ARRAY.predict(net, X * [1, 0, 1])
    assert r_squared(ARRAY.predict(net, X), y) > 0.9 > r_squared(others, y)


@pytest.mark.parametrize("layer_norm", [False, True])
def test_fifty_residual_layers_start_tame_and_train(linear, layer_norm):
    X, y = linear[0], linear[0][:, 0] * linear[0][:, 1]
    net = ARRAY.net([3, *[16] * 50, 1], residual=True, layer_norm=layer_norm)
    sizes = [np.sqrt(np.mean(to_host(each.a) ** 2)) for each in net.trace(X, engine="array")[:-1]]
    assert sizes[0] <= max(sizes) < 3 * sizes[0]
    ARRAY.fit(net, X, y, solver=anymlp.Adam(2e-3), epochs=80)
    assert r_squared(ARRAY.predict(net, X), y) > 0.8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ARRAY.from_layers(3, [Residual([Dense(4)])]), "turns 3 into 4"),
        (
            lambda: ARRAY.from_layers(3, [Dense(4), "relu", Dense(1)]),
            r"wrap an activation in anymlp\.Activate",
        ),
        (lambda: ARRAY.from_layers(3, [Dense, Dense(1)]), r"layers\[0\] must be an instance"),
        (lambda: ARRAY.from_layers(3, []), "layers must be a list"),
        (lambda: ARRAY.from_layers(3, [Fourier(), TANH]), "needs a layer with parameters"),
        (lambda: ARRAY.from_layers(3, [Residual([Residual([TANH] * 999)] * 999)]), "at most 50,000 layers"),
        (lambda: ARRAY.net([3, 1, 1], layer_norm=True), "single unit"),
        (lambda: ARRAY.net([3, 1], encoding="fourier"), "encoding must be a layer"),
        (lambda: ARRAY.net([Dense(3), Dense(1)]), "from_layers"),
        (lambda: ARRAY.from_layers(1, [Dense(2), Dense(1)]).fit([1], [1], dropout=0.5), r"anymlp\.Dropout"),
        (lambda: ARRAY.from_layers(1, [Gain(), Dense(1)]).fit([1], [1], dropout=0.5), r"anymlp\.Dropout"),
        (lambda: ARRAY.net([1, 1], encoding=Fourier()).fit([1], [1], input_rates=[1]), "input_rates needs"),
        (lambda: ARRAY.net([3, 1]).set_parameters({"gains.0": [[1]]}), "a parameter's name"),
        (lambda: ARRAY.net([3, 1]).set_parameters({"biases.0": [1]}), r"shape \(1, 1\)"),
        (lambda: ARRAY.net([3, 1]).set_parameters({"biases.0": [[np.nan]]}), r"biases\.0"),
    ],
)
def test_a_wrong_network_is_refused_with_the_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def nested(depth):
    return json.loads('[{"kind": "Residual", "layers": ' * depth + '[{"kind": "Dropout"}]' + "}]" * depth)


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: [],
        lambda layers: 7,
        lambda layers: "Dense",
        lambda layers: [None],
        lambda layers: [{"kind": "Convolution"}],
        lambda layers: [{"kind": "Dense"}],
        lambda layers: [{"kind": "Dense", "units": 10**12}],
        lambda layers: [{"kind": "Dense", "units": 2, "bias": False}],
        lambda layers: [{"kind": "Fourier", "frequencies": 10**5, "scale": 1}, *layers[1:]],
        lambda layers: [{"kind": "Residual", "layers": []}, *layers],
        lambda layers: [{"kind": "Activate"}, *layers],
        lambda layers: [{"own": "Gated", "settings": 3}],
        lambda layers: [{"own": "Gated", "settings": {"size": 3}}],
        lambda layers: [layers[0], layers[-1]],
        lambda layers: [{"kind": "Dropout"}] * 10**6 + layers,
        lambda layers: [*layers, {"kind": "Residual", "layers": nested(200)}, {"kind": "LayerNorm"}],
    ],
)
def test_malformed_layers_in_a_file_are_refused(change):
    saved = ARRAY.from_layers(3, EVERYTHING).to_dict()
    network = saved["content"]["network"]
    network["layers"] = change(network["layers"])
    with pytest.raises(ValueError, match=r"malformed|claims|needs|do not match|keep its width"):
        anymlp.MLP.from_dict(saved, layers=[Gated])


def test_residuals_nest_only_as_deep_as_can_be_saved(tmp_path):
    nest = anymlp.Dense(2)
    for _ in range(50):
        nest = anymlp.Residual([nest])
    net = anymlp.MLP.from_layers(2, [nest], seed=0)
    net.save(tmp_path / "net")
    for twin in (anymlp.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))):
        assert repr(twin) == repr(net)
    with pytest.raises(ValueError, match="at most 50 Residual"):
        anymlp.MLP([2, 1], encoding=anymlp.Residual([nest]))
    for _ in range(2000):
        nest = anymlp.Residual([nest])
    with pytest.raises(ValueError, match="at most 50 Residual"):
        anymlp.MLP.from_layers(2, [nest])


@pytest.mark.parametrize("engine", ["compiled", "array"])
def test_layer_normalization_does_not_hide_an_overflow(engine):
    net, huge = anymlp.MLP.from_layers(2, [anymlp.LayerNorm()], standardize=False), [[2e19, -2e19]]
    with pytest.raises(ValueError, match=r"row 0.*float64"):
        net.predict(huge, engine=engine)
    with pytest.raises(anymlp.DivergenceError):
        net.fit(huge, [[1, -1]], epochs=1, engine=engine)
    assert net.to(dtype="float64").predict(huge, engine=engine).tolist() == [[1, -1]]
