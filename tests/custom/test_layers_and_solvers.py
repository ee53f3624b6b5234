"""A layer and solvers that use public names alone, and the mistakes that users make in theirs."""

import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import Activate, Dense, ParameterSpec
from tests.support import Setup, finite_differences, named

ARRAY, COMPILED = Setup("numpy", None, "array"), Setup("numpy", None, "compiled")


@dataclasses.dataclass
class Gated(anymlp.Layer):
    """y = (x W + c) · σ(sharpness · x V), a gated linear unit."""

    units: int
    sharpness: float = 1.0

    def output_width(self, inputs):
        return self.units

    def parameters(self, inputs):
        matrix = ParameterSpec((inputs, self.units))
        return {"weights": matrix, "gates": matrix, "biases": ParameterSpec((1, self.units), "bias")}

    def gate(self, xp, p, x):
        return 1 / (1 + xp.exp(-self.sharpness * (x @ p["gates"])))

    def forward(self, xp, p, x):
        return (x @ p["weights"] + p["biases"]) * self.gate(xp, p, x)

    def deltas(self, xp, p, x, y, grad):
        gate = self.gate(xp, p, x)
        return grad * gate, grad * y * (1 - gate) * self.sharpness

    def backward(self, xp, p, x, y, grad):
        by_value, by_gate = self.deltas(xp, p, x, y, grad)
        return by_value @ p["weights"].mT + by_gate @ p["gates"].mT

    def gradients(self, xp, p, x, y, grad):
        by_value, by_gate = self.deltas(xp, p, x, y, grad)
        biases = xp.sum(by_value, axis=-2, keepdims=True)
        return {"weights": x.mT @ by_value, "gates": x.mT @ by_gate, "biases": biases}


@dataclasses.dataclass
class Shampoo(anymlp.GradientSolver):
    """Multiplies a weight's gradient G by (Σ G Gᵀ)^(-1/4) and (Σ Gᵀ G)^(-1/4), renewed now and then."""

    rate: float = 0.1
    refresh_every: int = 3

    def init(self, xp, spec, parameter):
        if not spec.is_weight:
            return ()
        zeros = xp.zeros_like(parameter[..., :1, :1])
        left, right = (zeros + xp.eye(n, dtype=zeros.dtype, device=zeros.device) for n in spec.shape)
        return left, right, left, right

    def update(self, xp, spec, gradient, state, scalars):
        if not spec.is_weight:
            return -scalars["rate"] * gradient, state
        left, right, left_root, right_root = state
        sums = left + gradient @ gradient.mT, right + gradient.mT @ gradient
        return -scalars["rate"] * (left_root @ gradient @ right_root), (*sums, left_root, right_root)

    def refresh(self, xp, spec, state):
        def root(matrix):
            if matrix.ndim == 3:  # not every library decomposes a stack
                return xp.stack([root(matrix[k, ...]) for k in range(matrix.shape[0])])
            values, vectors = xp.linalg.eigh(matrix)
            return (vectors * values**-0.25) @ vectors.mT

        return (*state[:2], *map(root, state[:2]))


def network(setup, *layers, **options):
    return setup.from_layers(3, layers or [Gated(4), Dense(1)], **options)


def test_the_gated_layer_has_the_gradients_of_finite_differences(linear):
    net = network(ARRAY, Dense(4), Gated(5, 2.0), Gated(1))
    net.fit(*linear[:2], epochs=1, engine="array")
    _, gradients = net.parameter_gradients(*linear[:2], engine="array")
    for name, expected in finite_differences(net, *linear[:2]).items():
        assert_allclose(gradients[name], expected, atol=1e-7)


def test_both_train_on_every_engine_as_a_plain_loop_does(setup, linear):
    X, y, _ = linear
    layers = [Gated(1)] if setup.backend == "jax" else []  # each shape takes JAX many compilations
    net, by_hand = (network(each, *layers, standardize=False) for each in (setup, ARRAY))
    history = setup.fit(net, X, y, solver=Shampoo(), epochs=2, batch_size=15, shuffle=False)
    assert history.loss[1] < history.loss[0]

    solver, p = Shampoo(), by_hand.parameters
    specs = {name: ParameterSpec(a.shape, "bias" if "bias" in name else "weight") for name, a in p.items()}
    state = {name: solver.init(np, spec, p[name]) for name, spec in specs.items()}
    for step in range(1, 9):
        rows = slice((step - 1) % 4 * 15, ((step - 1) % 4 + 1) * 15)
        for name, gradient in by_hand.parameter_gradients(X[rows], y[rows], engine="array")[1].items():
            change, state[name] = solver.update(np, specs[name], gradient, state[name], {"rate": 0.1})
            p[name] += change
            if step % 3 == 0:
                state[name] = solver.refresh(np, specs[name], state[name])
        by_hand.set_parameters(p)
    assert_allclose(named(net), named(by_hand), atol=1e-10)


@pytest.mark.parametrize("members", [None, 2])
def test_both_save_load_pickle_and_resume_to_the_same_bits(fast_setup, linear, tmp_path, members):
    def fit(net, epochs, **options):  # 4 steps to an epoch, so refreshes fall inside epochs and at their ends
        return fast_setup.fit(net, *linear[:2], solver=Shampoo(), epochs=epochs, batch_size=16, **options)

    whole = network(fast_setup, members=members)
    history = fit(whole, 5)
    assert history.loss[-1] < 0.9 * history.loss[0]
    for done in (2, 3):
        parted, resumed, path = *(network(fast_setup, members=members) for _ in "ab"), tmp_path / f"{done}"
        fit(parted, done, checkpoint=path)
        parted.save(tmp_path / "net")
        assert fit(resumed, 5, checkpoint=path).loss == history.loss
        assert_array_equal(named(resumed), named(whole))
        loaded = anymlp.load(tmp_path / "net", fast_setup.backend, layers=[Gated])
        for copy in (pickle.loads(pickle.dumps(parted)), loaded):
            fit(copy, 5 - done)
            assert_array_equal(named(copy), named(whole))


def test_each_member_trains_as_it_would_alone(fast_setup, linear):
    together = network(fast_setup, members=2)
    alone, settings = together.member(1), {"epochs": 2, "batch_size": 30}
    fast_setup.fit(together, *linear[:2], solver=Shampoo([0.3, 0.1]), **settings)
    fast_setup._replace(engine="array").fit(alone, *linear[:2], solver=Shampoo(0.1), **settings)
    assert_allclose(named(together.member(1)), named(alone), atol=1e-10)


def test_steps_of_backward_refresh_as_those_of_a_fit_do(linear):
    X, y, _ = linear
    fitted, stepped = (network(ARRAY, standardize=False) for _ in "ab")
    ARRAY.fit(fitted, X, y, solver=Shampoo(), epochs=5, batch_size=None)
    for _ in range(5):
        stepped.backward(X, (ARRAY.predict(stepped, X) - y[:, None]) / 60, solver=Shampoo(), engine="array")
    assert_allclose(named(stepped), named(fitted), atol=1e-12)


def test_a_refresh_never_sees_a_member_that_has_diverged(linear):
    net = network(ARRAY, Dense(4), Dense(1), members=2)
    with pytest.warns(anymlp.DivergenceWarning):
        history = ARRAY.fit(net, *linear[:2], solver=Shampoo([1e200, 0.1]), epochs=3, batch_size=8)
    assert history.diverged == [0]
    assert history.member_loss[-1][1] < history.member_loss[0][1]


class Untraceable(anymlp.Layer):
    """Reads its input's values with NumPy."""

    def __init__(self, function=np.tanh):
        self.function = function

    def forward(self, xp, p, x):
        return self.function(np.asarray(x))

    def backward(self, xp, p, x, y, grad):
        return grad * (1 - y * y)


def test_a_layer_that_cannot_be_recorded_runs_on_the_array_engine(linear, tmp_path):
    own, built_in = (network(ARRAY, Dense(4), f, Dense(1)) for f in (Untraceable(), Activate("tanh")))
    for net in (own, built_in):  # learns the scaling
        net.fit(*linear[:2], solver=anymlp.SGD(0), epochs=1, engine="array")
    own.set_parameters(built_in.parameters)
    history = own.fit(*linear[:2], epochs=2)
    ARRAY.fit(built_in, *linear[:2], epochs=2)
    assert history.engine == "array"
    assert "reads an array's values" in history.engine_reason
    assert_allclose(own.predict(linear[0]), ARRAY.predict(built_in, linear[0]), atol=1e-12)
    with pytest.raises(ValueError, match="engine='compiled' cannot be used"):
        own.fit(*linear[:2], engine="compiled")
    with pytest.raises(ValueError, match="cannot be exported"):
        own.to_onnx(tmp_path / "net.onnx")


def test_layers_that_cannot_be_traced_are_still_told_apart(linear, tmp_path):
    net = network(ARRAY, Dense(4), Untraceable(np.tanh), Untraceable(np.sin), Dense(1))
    assert_array_equal(pickle.loads(pickle.dumps(net)).predict(linear[0]), net.predict(linear[0]))
    net.save(tmp_path / "net")
    with pytest.raises(ValueError, match="another function"):
        anymlp.load(tmp_path / "net", layers=[Untraceable])
    net.fit(*linear[:2], epochs=1, checkpoint=tmp_path / "run")
    other = network(ARRAY, Dense(4), Untraceable(), Untraceable(), Dense(1))
    with pytest.raises(ValueError, match="another architecture"):
        other.fit(*linear[:2], epochs=2, checkpoint=tmp_path / "run")


def test_loading_needs_the_same_layer(linear, tmp_path):
    path, net = tmp_path / "net", network(ARRAY, Gated(4, 2.0), Gated(1))
    net.save(path)
    for layers in ([Gated], [Gated(1), Gated(4, 2.0)]):
        assert_array_equal(
            ARRAY.predict(anymlp.load(path, layers=layers), linear[0]), ARRAY.predict(net, linear[0])
        )
    with pytest.raises(ValueError, match=r"your own layer Gated\(units=4, sharpness=2.0\): pass it again"):
        anymlp.load(path)
    namesake = type("Gated", (Gated,), {"gate": lambda self, xp, p, x: xp.tanh(x @ p["gates"])})
    for layers in ([Gated(4), Gated(1)], [Gated(4, 2.0)], [namesake]):
        with pytest.raises(ValueError, match="another function"):
            anymlp.load(path, layers=layers)
    with pytest.raises(TypeError, match=r"list of anymlp\.Layer"):
        anymlp.load(path, layers=["Gated"])


def test_a_file_cannot_make_a_layer_larger_than_its_weights():
    saved = network(ARRAY).to_dict()
    saved["content"]["network"]["layers"][0]["settings"]["units"] = 10**9
    with pytest.raises(ValueError, match="holds no such weights"):
        anymlp.MLP.from_dict(saved, layers=[Gated])


def test_a_checkpoint_needs_the_same_layer_and_solver(linear, tmp_path):
    def fit(layer, solver):
        net = network(ARRAY, layer, Dense(1))
        ARRAY.fit(net, *linear[:2], solver=solver, epochs=1, checkpoint=tmp_path / "run")

    fit(Gated(4), Shampoo())
    for other in [(Gated(4, 2.0), Shampoo()), (Gated(4), Shampoo(refresh_every=5))]:
        with pytest.raises(ValueError, match="other settings"):
            fit(*other)


class Gain(anymlp.Layer):
    def parameters(self, inputs):
        return {"factors": ParameterSpec((1, inputs), "gain")}

    def forward(self, xp, p, x):
        return x * p["factors"]

    def backward(self, xp, p, x, y, grad):
        return grad * p["factors"]

    def gradients(self, xp, p, x, y, grad):
        return {"factors": xp.sum(grad * x, axis=-2, keepdims=True)}


def summing(**how):
    return lambda self, xp, p, x, y, grad: {"factors": xp.sum(grad * x, **how)}


@pytest.mark.parametrize(
    ("method", "mistake", "message"),
    [
        ("output_width", lambda self, inputs: 0, r"Wrong\.output_width"),
        (
            "output_width",
            lambda self, inputs: 2,
            r"Wrong\.forward must be an array of shape \(\.\.\., \d, 2\)",
        ),
        (
            "parameters",
            lambda self, inputs: {"factors": (1, inputs)},
            r"dict from names .* anymlp\.ParameterSpec",
        ),
        ("parameters", lambda self, inputs: {"factors": ParameterSpec((inputs,))}, r"\(rows, columns\)"),
        ("parameters", lambda self, n: {"factors": ParameterSpec((1, n), "gain", lambda *_: [1])}, "initial"),
        ("forward", lambda self, xp, p, x: None, r"Wrong\.forward must be an array"),
        ("forward", lambda self, xp, p, x: x - xp.mean(x, axis=0), "each row on its own"),
        ("forward", lambda self, xp, p, x: x - xp.mean(x, axis=-2, keepdims=True), "each row on its own"),
        ("forward", lambda self, xp, p, x: x / xp.sum(x), "each row on its own"),
        ("forward", lambda self, xp, p, x: x / xp.sum(x, axis=1, keepdims=True), "axes from the end"),
        ("forward", lambda self, xp, p, x: x * x[:, :1], "axes from the end"),
        ("forward", lambda self, xp, p, x: setattr(self, "x", x) or x, "settings only"),
        ("backward", lambda self, xp, p, x, y, grad: grad[..., :1], r"Wrong\.backward must be an array"),
        ("gradients", anymlp.Layer.gradients, r"Wrong\.gradients must return a dict of \['factors'\]"),
        ("gradients", lambda self, xp, p, x, y, grad: [grad], "must return a dict"),
        ("gradients", lambda self, xp, p, x, y, grad: {"factors": grad * x}, r"shape \(\.\.\., 1, 4\)"),
        ("gradients", summing(axis=-2), r"shape \(\.\.\., 1, 4\)"),
        ("gradients", summing(axis=0, keepdims=True), "axes from the end"),
        (
            "gradients",
            lambda s, xp, p, x, y, g: {"factors": xp.mean(g * x, axis=-2, keepdims=True)},
            "summed",
        ),
    ],
)
def test_a_mistake_in_a_layer_is_named_when_the_network_is_made(method, mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        network(ARRAY, Dense(4), type("Wrong", (Gain,), {method: mistake})(), Dense(1))


def test_a_subclass_of_residual_can_choose_its_layers_but_not_its_formulas(linear):
    class Block(anymlp.Residual):
        def __init__(self):
            super().__init__([Dense(3)])

    class Halved(Block):
        def forward(self, xp, p, x):
            return x / 2

    net = network(ARRAY, Block(), Dense(1))
    assert_array_equal(*(ARRAY.predict(n, linear[0]) for n in (net, anymlp.MLP.from_dict(net.to_dict()))))
    for layer in (Halved(), type("Dropping", (anymlp.Dropout,), {"backward": Gain.backward})()):
        with pytest.raises(TypeError, match="cannot change"):
            network(ARRAY, layer, Dense(1))


class Momentum(anymlp.GradientSolver):
    def init(self, xp, spec, parameter):
        return (xp.zeros_like(parameter),)

    def update(self, xp, spec, gradient, state, scalars):
        velocity = 0.5 * state[0] + gradient
        return -scalars["rate"] * velocity, (velocity,)


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        ("init", lambda self, xp, spec, p: xp.zeros_like(p), r"Wrong\.init must return a tuple"),
        ("init", lambda self, xp, spec, p: {"v": xp.zeros_like(p)}, r"Wrong\.init must return a tuple"),
        ("init", lambda self, xp, spec, p: (0.0,), r"Wrong\.init must return a tuple of arrays"),
        ("init", lambda self, xp, spec, p: (xp.zeros(spec.shape),), "members first"),
        ("update", lambda self, xp, spec, g, state, s: -g, r"the pair \(change, state\)"),
        ("update", lambda self, xp, spec, g, state, s: (-g, g), r"the state that Wrong\.update gives"),
        ("update", lambda self, xp, spec, g, state, s: (-g, ()), r"the state that Wrong\.update gives"),
        ("update", lambda self, xp, spec, g, state, s: (g.mT, state), r"the change that Wrong\.update gives"),
        ("refresh", lambda self, xp, spec, state: None, r"the state that Wrong\.refresh gives"),
        ("refresh_every", 0, "refresh_every"),
    ],
)
def test_a_mistake_in_a_solver_is_named(linear, name, mistake, message):
    solver = type("Wrong", (Momentum,), {"refresh_every": 1} | {name: mistake})
    engine = "array" if name == "refresh" else "auto"  # only that mistake lets a step compile
    with pytest.raises((TypeError, ValueError), match=message):
        network(ARRAY, Dense(1), members=2).fit(*linear[:2], solver=solver(), epochs=2, engine=engine)


class CarelessGain(Gain):
    def forward(self, xp, p, x):
        p["factors"] *= 2
        x *= p["factors"] / 2
        return x

    def backward(self, xp, p, x, y, grad):
        grad *= p.pop("factors")
        x *= 0
        y *= 0
        return grad

    def gradients(self, xp, p, x, y, grad):
        grad *= x
        return {"factors": xp.sum(grad, axis=-2, keepdims=True)}


class CarelessMomentum(Momentum):
    def update(self, xp, spec, gradient, state, scalars):
        (velocity,) = state
        velocity *= 0.5
        velocity += gradient
        gradient *= 0
        return -scalars["rate"] * velocity, (velocity,)

    def init(self, xp, spec, parameter):
        parameter *= 0
        return (parameter,)


@pytest.mark.parametrize("members", [None, 2])
def test_changing_arguments_in_place_does_no_harm(fast_setup, linear, members):
    found = []
    for gain, solver in [(Gain(), Momentum(0.1)), (CarelessGain(), CarelessMomentum(0.1))]:
        net = network(fast_setup, gain, Dense(4), Activate("tanh"), gain, Dense(1), members=members)
        setup = fast_setup._replace(engine="array") if type(gain) is Gain else fast_setup
        setup.fit(net, *linear[:2], solver=solver, epochs=3)
        found.append(np.append(named(net), net.jacobian(linear[0], engine="array")))
    assert_allclose(*found, atol=1e-12)


def test_a_changed_constant_takes_effect_between_calls_and_in_a_callback(linear):
    constants = {"gate": 1.0, "step": 1.0}

    class Reading(Gated):
        def gate(self, xp, p, x):
            return constants["gate"] * super().gate(xp, p, x)

    class Descent(anymlp.GradientSolver):
        def update(self, xp, spec, gradient, state, scalars):
            return -constants["step"] * scalars["rate"] * gradient, state

    def run(setup):
        constants.update(gate=1.0, step=1.0)
        net, (X, y, _) = network(setup, Reading(1)), linear
        changes = iter([{"step": 2.0}, {"gate": 0.5}, {}])
        setup.fit(
            net, X, y, solver=Descent(0.1), epochs=3, callback=lambda _: constants.update(next(changes))
        )
        before = setup.predict(net, X)
        constants.update(gate=1.0, step=1.0)
        assert not np.allclose(setup.predict(net, X), before)
        setup.fit(net, X, y, solver=Descent(0.1), epochs=1)
        net.layers[0].sharpness = 3.0
        return np.append(named(net), [before, setup.predict(net, X)])

    assert_allclose(run(COMPILED), run(ARRAY), atol=1e-12)


def test_a_solver_of_yours_may_have_the_name_of_a_built_in_one(linear):
    net = network(ARRAY, Dense(1))
    ARRAY.fit(net, *linear[:2], solver=type("Adam", (Momentum,), {})(), epochs=1)
    history = ARRAY.fit(net, *linear[:2], solver=anymlp.Adam(0.1), epochs=2)
    assert history.loss[1] < history.loss[0]


def test_state_without_axes_is_saved_too(fast_setup, linear, tmp_path):
    class Normalized(anymlp.GradientSolver):
        def init(self, xp, spec, parameter):
            return (xp.zeros((), dtype=parameter.dtype, device=parameter.device),)

        def update(self, xp, spec, gradient, state, scalars):
            total = state[0] + xp.sum(gradient * gradient)
            return -scalars["rate"] * gradient / xp.sqrt(total + 1e-8), (total,)

    net = network(fast_setup, Dense(1))
    fast_setup.fit(net, *linear[:2], solver=Normalized(0.1), epochs=2)
    net.save(tmp_path / "net")
    loaded = anymlp.load(tmp_path / "net", fast_setup.backend)
    for each in (net, loaded):
        fast_setup.fit(each, *linear[:2], solver=Normalized(0.1), epochs=2)
    assert_array_equal(named(loaded), named(net))


class BarzilaiBorwein(anymlp.SearchSolver):
    """Takes the length of each step from the last change of the gradient."""

    def step(self, problem, point):
        w, (_, gradient) = point.w, problem.loss_and_gradient(point.w)
        length = point.scalars.get("length", 0.1)
        if point.memory:
            step, change = w - point.memory[0], gradient - point.memory[1]
            length = min(2 * length, float(step @ step) / float(step @ change))
        before = w + 0
        w -= length * gradient
        return anymlp.Point(w, (before, gradient), {"length": length}, problem.loss_and_gradient(w)[0])


def test_a_search_solver_of_yours_finds_the_least_squares_fit(setup, linear):
    X, y, _ = linear
    net = setup.net([3, 1])
    setup.fit(net, X, y, solver=BarzilaiBorwein(), epochs=12)
    assert_allclose(setup.predict(net, np.eye(3))[:, 0], [1, -2, 0.5], atol=1e-4)


def test_a_search_solver_of_yours_resumes_to_the_same_bits(linear, tmp_path):
    whole, parted, resumed = (network(ARRAY, anymlp.Fourier(2), Gated(1)) for _ in "abc")
    ARRAY.fit(whole, *linear[:2], solver=BarzilaiBorwein(), epochs=5)
    ARRAY.fit(parted, *linear[:2], solver=BarzilaiBorwein(), epochs=2, checkpoint=tmp_path / "run")
    ARRAY.fit(resumed, *linear[:2], solver=BarzilaiBorwein(), epochs=5, checkpoint=tmp_path / "run")
    assert_array_equal(named(resumed), named(whole))


def searching(step):
    return type(
        "Search", (anymlp.SearchSolver,), {"step": lambda self, problem, point: step(problem, point)}
    )()


@pytest.mark.parametrize("setup", [ARRAY, COMPILED], ids=["array", "compiled"])
def test_a_search_that_computes_in_float64_leaves_a_float32_network(setup, linear):
    def step(problem, point):
        w = point.w - np.float64(0.1) * problem.loss_and_gradient(point.w)[1]
        return anymlp.Point(w, [w], loss=problem.loss_and_gradient(w)[0])

    net = setup.net([3, 1], dtype="float32")
    history = setup.fit(net, *linear[:2], solver=searching(step), epochs=2)
    assert history.loss[1] < history.loss[0]
    assert anymlp.MLP.from_dict(net.to_dict()).parameters["weights.0"].dtype == np.float32


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda problem, point: point.w, r"must return an anymlp\.Point"),
        (lambda problem, point: anymlp.Point(point.w[1:], loss=1), r"like point\.w"),
        (lambda problem, point: anymlp.Point(point.w, 1.0), r"like point\.w"),
        (lambda problem, point: anymlp.Point(point.w), "with its loss"),
        (lambda problem, point: anymlp.Point(point.w, (), {"best": np.inf}, 1.0), "best"),
        (lambda problem, point: anymlp.Point(point.w * np.nan, loss=1.0), "diverged"),
    ],
)
def test_a_mistake_in_a_search_is_named(linear, step, message):
    net = ARRAY.net([3, 1])
    before = named(net)
    with pytest.raises((TypeError, ValueError), match=message):
        ARRAY.fit(net, *linear[:2], solver=searching(step))
    assert_array_equal(named(net), before)


def test_a_stall_is_not_called_convergence_if_a_layer_of_yours_has_a_kink(linear):
    formulas = {"forward": lambda self, xp, p, x: xp.abs(x) * p["factors"], "exact": False}
    kinked = type("Kinked", (Gain,), formulas)
    stalls = searching(lambda problem, point: anymlp.Point(point.w, loss=1.0, stop_reason="stalled"))
    reasons = [ARRAY.fit(network(ARRAY, f(), Dense(1)), *linear[:2], solver=stalls) for f in (Gain, kinked)]
    assert [history.stop_reason for history in reasons] == ["converged", "stalled"]
