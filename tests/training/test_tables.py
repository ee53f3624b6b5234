"""Training the tables of `Embedding` and `HashGrid`: what a step touches, and the scaling of their inputs."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import MLP, SGD, Adam, Embedding, HashGrid
from anymlp.backends import to_host
from anymlp.compiler.cpu import executable
from tests.formulas.test_encodings import IDS, rows_for, small_grid, small_net
from tests.support import named, r_squared


@dataclasses.dataclass
class RowAdagrad(anymlp.GradientSolver):
    """Keeps one number for each row, as recommenders do. So its step is no loop over entries."""

    def init(self, xp, spec, parameter):
        return (xp.zeros_like(parameter[..., :1]),)

    def update(self, xp, spec, gradient, state, scalars):
        total = state[0] + xp.mean(gradient * gradient, axis=-1, keepdims=True)
        return -scalars["rate"] * gradient / xp.sqrt(total + 1e-12), (total,)


def test_adam_leaves_untouched_entries_and_their_moments_alone(fast_setup):
    """Adam with decay and l2, by hand. Id 0 is in the first and last step, 1 in the second, 2 in none."""
    net = fast_setup.from_layers(1, [Embedding({0: 3}, width=1)], standardize=False)
    net.set_parameters({"embedding.0": (w := np.array([[1.0], [2.0], [3.0]]))})
    ids, y, m, v = [0, 1, 0], [0.5, -1.0, 4.0], np.zeros(3), np.zeros(3)
    options = {"epochs": 1, "batch_size": 1, "shuffle": False, "l2": 0.3}
    fast_setup.fit(net, ids, y, solver=Adam(0.1, weight_decay=0.2, average=True), **options)
    for step, (i, target) in enumerate(zip(ids, y, strict=True), 1):
        g = w[i, 0] - target + 0.3 * w[i, 0]
        m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g * g
        length = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        w[i] -= length * m[i] / (np.sqrt(v[i]) + 1e-8) + 0.1 * 0.2 * w[i]
    assert_allclose(to_host(net.parameters["embedding.0"]), w, rtol=1e-12)


CASES = {
    "muon": ({}, {"solver": anymlp.Muon(average=True), "dropout": 0.2}),
    "clipped": ({}, {"solver": SGD(0.1, momentum=0.9, max_norm=0.05), "l2": 0.01}),
    "members": ({"members": 3}, {"solver": Adam([0.01, 0.02, 0.03], max_norm=0.1)}),
    "early stopping": ({"members": 2}, {"validation": 0.2, "patience": 1}),
    "own solver": ({}, {"solver": RowAdagrad(0.01)}),
    "frozen weights": ({}, {"solver": Adam(0.01, factors={"weights.0": 0, "biases.0": 0})}),
    "lbfgs": ({}, {"solver": anymlp.LBFGS()}),
}


def trained(encoding, case, make, engine, rows=40):
    (form, options), X = CASES[case], rows_for(encoding, rows)
    net = small_net(encoding, make, **form)
    assert net.fit(X, np.sin(X[:, :2]), epochs=2, batch_size=16, engine=engine, **options).engine == engine
    return named(net)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("encoding", [IDS, small_grid(2)], ids=["ids", "grid"])
def test_compiled_steps_are_those_on_arrays(encoding, case):
    assert_allclose(*(trained(encoding, case, MLP, engine) for engine in ("compiled", "array")), atol=1e-10)


def test_muon_gives_a_table_adam():
    nets = [MLP.from_layers(1, [Embedding({0: 4}, 3)], seed=0) for _ in range(2)]
    for net, solver in zip(nets, [anymlp.Muon(0.05, adam_factor=0.2), Adam(0.05 * 0.2)], strict=True):
        net.fit([0, 1, 3], np.eye(3), solver=solver, epochs=3, engine="array")
    assert_array_equal(*map(named, nets))


def test_a_batch_that_is_added_up_in_pieces_takes_the_same_step(monkeypatch):
    whole = trained(small_grid(2), "clipped", MLP, "compiled")
    monkeypatch.setattr("anymlp.training.accumulation.max_batch_rows", lambda *_: 4)
    assert_allclose(trained(small_grid(2), "clipped", MLP, "compiled"), whole, atol=1e-13)


def test_a_step_of_backward_is_one_of_fit(fast_setup):
    nets, X = [small_net(IDS, fast_setup.net) for _ in range(2)], rows_for(IDS)
    for part in (X[:3], X[3:6]):
        fast_setup.fit(nets[0], part, part[:, :2], solver=Adam(0.1), epochs=1)
        nets[1].backward(
            part, (nets[1].predict(part) - part[:, :2]) / 3, solver=Adam(0.1), engine=fast_setup.engine
        )
    assert_allclose(*map(named, nets), atol=1e-12)


@pytest.mark.parametrize(
    "encoding", [Embedding({0: 50, 1: 7}), HashGrid(5, table_size=256, finest=64)], ids=["ids", "grid"]
)
def test_any_number_of_threads_gives_the_same_bits(monkeypatch, encoding):
    X, found = np.random.default_rng(0).integers(0, [50, 7], (5000, 2)), []
    for cores in (1, 3):
        for name in ("core_count", "thread_limit"):
            monkeypatch.setattr(executable, name, lambda cores=cores: cores)
        net = MLP([2, 32, 1], encoding=encoding, seed=0)
        net.fit(X, np.sin(X).sum(axis=1), epochs=2, batch_size=2048, engine="compiled")
        found.append(named(net))
    assert_array_equal(*found)


def test_a_fit_with_a_table_resumes_from_its_checkpoint(tmp_path):
    def fit(**options):
        net, X = MLP([3, 4, 1], encoding=IDS, seed=0), rows_for(IDS)
        net.fit(X, X[:, 1], epochs=4, batch_size=5, engine="array", **options)
        return named(net)

    def crash(history):
        assert len(history.loss) < 3, "crash"

    with pytest.raises(AssertionError, match="crash"):
        fit(checkpoint=tmp_path / "run", callback=crash)
    assert_array_equal(fit(checkpoint=tmp_path / "run"), fit())


def test_an_id_that_training_never_saw_gets_the_average():
    random = np.random.default_rng(0)
    X, effects = (
        np.column_stack([random.integers(0, 300, 6000), random.normal(500, 100, 6000)]),
        random.normal(size=300),
    )
    y = 7 + effects[X[:, 0].astype(int)] + X[:, 1] / 100
    net = MLP([2, 32, 1], encoding=Embedding({0: 400}), seed=0)
    net.fit(X, y, epochs=30)
    assert r_squared(net.predict(X), y) > 0.99
    unseen = net.predict([[each, 500] for each in range(300, 400)])
    assert np.ptp(unseen) < 0.01
    assert unseen.mean() == pytest.approx(12 + effects.mean(), abs=0.15)


def test_a_stream_rescales_no_id_and_no_box():
    for encoding in (Embedding({0: 500}), HashGrid(2, finest=16)):
        net = MLP([2, 4, 1], encoding=encoding, seed=0)
        for start in (0, 400):
            X = np.column_stack([np.arange(start, start + 100)] * 2)
            net.fit(X, X[:, 0], epochs=1, rescale=True, engine="array")
        mean, deviation = net._model.state.scaling.inputs
        assert (mean[0, 0], deviation[0, 0]) == (0, 1 if isinstance(encoding, Embedding) else 99)


@pytest.mark.parametrize("standardize", [True, False])
def test_the_box_is_the_first_fits_wherever_it_lies(standardize):
    shares = np.vstack([[0, 0], [1, 1], np.random.default_rng(0).random((2000, 2))])
    X, y = [5e6, -3] + shares * [20, 1e-3], np.sin(20 * shares[:, 0]) * shares[:, 1]
    boxes = (None, [(5e6, 5e6 + 20), (-3, -3 + 1e-3)])
    nets = [
        MLP([2, 16, 1], encoding=HashGrid(4, 2, 1024, 4, 32, box), standardize=standardize, seed=0)
        for box in boxes
    ]
    for net in nets:
        net.fit(X, y, epochs=20)
    assert_array_equal(*(net.predict(X) for net in nets))
    assert r_squared(nets[0].predict(X), y) > 0.99
    assert_array_equal(nets[0].predict([0, 9]), nets[0].predict([X[0, 0], X[1, 1]]))


def test_a_box_that_cannot_be_known_is_asked_for():
    net = MLP([2, 1], encoding=HashGrid(1, finest=16), standardize=False)
    with pytest.raises(ValueError, match="needs the grid's box"):
        net.backward([[0, 1]], [1], solver="adam")
    with pytest.raises(ValueError, match="column 1 of X is constant"):
        net.fit([[0, 1], [2, 1]], [0, 1])


@pytest.mark.parametrize(("solver", "l2"), [(anymlp.LevenbergMarquardt(), 0), (anymlp.LBFGS(), 0.1)])
def test_a_solver_that_cannot_take_a_table_says_so(solver, l2):
    with pytest.raises(ValueError, match="table"):
        small_net(IDS).fit(X := rows_for(IDS), X[:, :2], solver=solver, l2=l2)


def test_unseen_ids_get_the_average_of_a_rare_class(fast_setup):
    """The trained vectors all drift towards low odds, so the origin would give the class twice its share."""
    random = np.random.default_rng(0)
    X, effects = random.integers(0, [100, 20], (10_000, 2)), random.normal(size=100)
    y = effects[X[:, 0]] + random.logistic(size=len(X)) > 3
    net = fast_setup.net([2, 64, 1], encoding=Embedding({0: 101, 1: 20}), output="sigmoid", members=2)
    before = to_host(net.parameters["embedding.0"])[:, 100]
    fast_setup.fit(net, X, y, epochs=1, batch_size=100, solver=Adam(0.005))
    average = fast_setup.predict(net, X).mean()
    assert fast_setup.predict(net, np.where([True, False], 100, X)).mean() == pytest.approx(average, rel=0.1)
    assert_array_equal(to_host(net.parameters["embedding.0"])[:, 100], before)
    assert not net.parameters["unseen.1"].any()


@pytest.mark.parametrize("members", [None, 2])
def test_an_ids_first_step_goes_on_from_the_average(fast_setup, members):
    net = fast_setup.from_layers(1, [Embedding({0: 9}, 3)], members=members, standardize=False)
    unseen = np.broadcast_to([[1.0, 2, 3]], net.parameters["unseen.0"].shape)
    net.set_parameters({"unseen.0": unseen.copy()})
    for _ in range(3):  # the later ones are single steps
        fast_setup.fit(net, [[4], [6]], [[1, 2, 3], [1, 2, 13]], solver=anymlp.SGD(1.0), epochs=1)
    expected = [[1, 2, 3], [1, 2, 3], [1, 2, 13 - 10 / 2**3]]
    assert_allclose(fast_setup.predict(net, [[0], [4], [6]]), expected, rtol=1e-5)


def test_members_that_hold_out_different_ids_each_give_theirs_the_average():
    """No id is unseen by both members, and each column has unseen ones."""
    random = np.random.default_rng(0)
    X, effects = random.integers(0, 60, (8000, 2)), random.normal(size=(2, 60))
    y = effects[0, X[:, 0]] + effects[1, X[:, 1]] + random.logistic(size=len(X)) > 3
    is_used = np.column_stack([(k != X).all(axis=1) for k in range(2)])
    net = MLP([2, 32, 1], encoding=Embedding({0: 60, 1: 60}), output="sigmoid", members=2, seed=0)
    net.fit(X, y, sample_weight=is_used, epochs=1, batch_size=100, solver=Adam(0.005), engine="array")
    for k, column in np.ndindex(2, 2):
        member, rows = net.member(k), X[is_used[:, k]]
        own, hidden = (
            member.predict(x, engine="array") for x in (rows, np.where(np.arange(2) == column, k, rows))
        )
        assert hidden.mean() == pytest.approx(own.mean(), rel=0.1)


@pytest.mark.parametrize(("options", "copies"), [({}, 1), ({"validation": 0.2}, 1), ({"patience": 9}, 6)])
def test_a_fit_copies_a_large_table_only_if_it_must_keep_each_epoch(monkeypatch, options, copies):
    def fit(**more):
        net, X = MLP([1, 4, 1], encoding=Embedding({0: 10_000}, 2), seed=0), np.arange(100)
        history = net.fit(X, np.sin(X), epochs=6, batch_size=10, **options | more)
        return [*named(net), *history.loss, *history.validation_loss]

    expected, calls = fit(callback=lambda history: None), []
    for name in ("copy_carried", "read"):
        method = getattr(executable.CpuExecutable, name)
        monkeypatch.setattr(executable.CpuExecutable, name, lambda *a, f=method: calls.append(f) or f(*a))
    assert fit() == expected
    assert len(calls) == 2 * copies


def test_a_table_that_diverges_between_copies_leaves_a_finite_network():
    net, X = MLP([1, 4, 1], encoding=Embedding({0: 10_000}, 2), activation="identity", seed=0), np.arange(100)
    with pytest.raises(anymlp.DivergenceError):
        net.fit(X, np.sin(X), solver=SGD(lambda step: 1e-3 if step < 35 else 1e4), epochs=9, batch_size=10)
    assert np.isfinite(named(net)).all()
