"""The values and derivatives of `Embedding` and `HashGrid`, against hand-work, differences and PyTorch."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import MLP, Dense, Embedding, HashGrid
from anymlp.backends import to_host
from tests.support import finite_differences

IDS = Embedding({0: 5, 2: 3}, width=2)


def small_grid(inputs, **changes):
    """Three levels, of which the last has more vertices than rows."""
    settings = {"levels": 3, "table_size": 16, "coarsest": 1, "finest": 5 if inputs > 1 else 25}
    return HashGrid(**settings | {"box": [(-2, 3)] * inputs} | changes)


def rows_for(encoding, count=12):
    random = np.random.default_rng(0)
    if isinstance(encoding, HashGrid):
        return random.uniform(-2.5, 3.5, (count, len(encoding.box)))  # some lie outside the box
    return np.column_stack(
        [random.integers(0, 4, count), random.normal(size=count), random.integers(0, 3, count)]
    )


def with_random_tables(net):
    random = np.random.default_rng(1)
    tables = {name: a for name, a in net.parameters.items() if name.startswith(("grid", "embedding"))}
    net.set_parameters({name: random.normal(0, 0.1, tuple(a.shape)) for name, a in tables.items()})
    return net


def small_net(encoding, make=MLP, outputs=2, **options):
    options = {"activation": "tanh", "standardize": False, "dtype": "float64", "seed": 0} | options
    return with_random_tables(make([rows_for(encoding).shape[1], 3, outputs], encoding=encoding, **options))


def test_an_embedding_puts_each_vector_in_its_ids_place(setup):
    net = setup.from_layers(3, [IDS], standardize=False)
    net.set_parameters(
        {"embedding.0": np.arange(10).reshape(5, 2), "embedding.2": -np.arange(6).reshape(3, 2)}
    )
    assert setup.predict(net, [[4, 0.5, 1], [0, -7, 2]]).tolist() == [[8, 9, 0.5, -2, -3], [0, 1, -7, -4, -5]]


def test_a_grid_interpolates_between_its_vertices_and_clamps(setup):
    net = setup.from_layers(
        2, [HashGrid(1, 1, coarsest=2, finest=2, box=[(10, 30), (0, 1)])], standardize=False
    )
    net.set_parameters({"grid.0": np.arange(9.0)[:, None] ** 2})  # vertex (i, j) has the row i + 3 j
    points = [[10, 0], [30, 1], [20, 0.5], [15, 0], [25, 0.75], [99, -1]]
    assert_allclose(setup.predict(net, points).ravel() / 10, [0, 64, 16, 0.5, (16 + 25 + 49 + 64) / 4, 4])


def reference_grid(torch, grid, table, x):
    """The grid as docs/mathematics.md states it, with a loop over levels and corners."""
    inputs, outputs, start = x.shape[1], [], 0
    low, high = torch.tensor(grid.box, dtype=x.dtype).T
    root = max(np.roots([1, *[0] * (max(inputs, 2) - 2), -1, -1]).real)
    for level in range(grid.levels):
        cells = round(grid.coarsest * (grid.finest / grid.coarsest) ** (level / (grid.levels - 1)))
        strides = [(cells + 1) ** d for d in range(inputs)]
        if (cells + 1) ** inputs > grid.table_size:
            strides = [1, *(int(grid.table_size / root**d) | 1 for d in range(1, inputs))]
        position = ((x - low) / (high - low)).clamp(0, 1) * cells
        cell, total = position.detach().floor().clamp(max=cells - 1), 0
        for corner in map(torch.tensor, itertools.product((0, 1), repeat=inputs)):
            row = ((cell.long() + corner) * torch.tensor(strides)).sum(1) % grid.table_size
            weight = torch.where(corner == 1, position - cell, 1 - position + cell).prod(1, keepdim=True)
            total = total + weight * table[start + row]
        outputs.append(10 * total)
        start += min((cells + 1) ** inputs, grid.table_size)
    assert start == len(table)
    return torch.cat(outputs, 1)


def reference(torch, encoding, p, x):
    if isinstance(encoding, HashGrid):
        features = reference_grid(torch, encoding, p["grid.0"], x)
    else:
        features = torch.cat(
            [p["embedding.0"][x[:, 0].long()], x[:, 1:2], p["embedding.2"][x[:, 2].long()]], 1
        )
    return torch.tanh(features @ p["weights.0"] + p["biases.0"]) @ p["weights.1"] + p["biases.1"]


@pytest.mark.parametrize(
    "encoding",
    [IDS, small_grid(1), small_grid(2, features=4), small_grid(3), small_grid(4, features=1)],
    ids=range(5),
)
def test_values_and_derivatives_are_pytorchs(fast_setup, encoding):
    torch = pytest.importorskip("torch")
    net, X, engine = small_net(encoding, fast_setup.net), rows_for(encoding), fast_setup.engine
    y = np.random.default_rng(2).standard_normal((len(X), 2))
    p = {name: torch.tensor(to_host(array), requires_grad=True) for name, array in net.parameters.items()}
    outputs = reference(torch, encoding, p, x := torch.tensor(X, requires_grad=True))
    ((outputs - torch.tensor(y)) ** 2 / (2 * len(X))).sum().backward()
    assert_allclose(fast_setup.predict(net, X), outputs.detach(), atol=1e-13)
    for name, found in net.parameter_gradients(X, y, engine=engine)[1].items():
        assert_allclose(found, p[name].grad, atol=1e-13, err_msg=name)
    assert_allclose(
        net.backward(X, (outputs.detach().numpy() - y) / len(X), engine=engine), x.grad, atol=1e-13
    )


@pytest.mark.parametrize("encoding", [IDS, small_grid(2)], ids=["ids", "grid"])
def test_gradients_match_finite_differences_with_members_too(setup, encoding):
    net, X = small_net(encoding, setup.net, members=2), rows_for(encoding)
    y = np.sin(X[:, :2])
    _, found = net.parameter_gradients(X, y, engine=setup.engine)
    expected = finite_differences(net.member(1).to("numpy"), X, y)
    assert len(found) == 4 + (2 if encoding is IDS else 1)
    for name, gradient in found.items():
        assert_allclose(gradient[1], expected[name], atol=1e-8, err_msg=name)


@pytest.mark.parametrize("members", [None, 2])
def test_a_grids_jacobian_and_hessian_match_finite_differences(fast_setup, members):
    net, X = small_net(small_grid(2), fast_setup.net, members=members), rows_for(small_grid(2))
    for function, derivative in (("predict", "jacobian"), ("jacobian", "hessian")):
        f, found = getattr(net.to("numpy"), function), getattr(net, derivative)(X, engine=fast_setup.engine)
        expected = [
            (f(X + step, engine="array") - f(X - step, engine="array")) / 2e-6 for step in 1e-6 * np.eye(2)
        ]
        assert_allclose(found, np.stack(expected, axis=-1), atol=1e-7)


@pytest.mark.parametrize(
    ("inputs", "outputs", "members"), [(2, 1, None), (2, 2, None), (1, 2, 2), (2, 3, None)]
)
def test_a_step_on_gradient_targets_goes_down_the_loss(fast_setup, inputs, outputs, members):
    grid = small_grid(inputs, levels=2, features=1)
    net, X = small_net(grid, fast_setup.net, outputs, members=members), rows_for(grid)
    random = np.random.default_rng(3)
    y, dy = random.standard_normal((len(X), outputs)), random.standard_normal((len(X), outputs, inputs))

    def loss_after(change):
        moved = net.to("numpy")
        moved.set_parameters({"grid.0": to_host(net.parameters["grid.0"]) + change})
        history = moved.fit(X, y, gradients=dy, solver=anymlp.SGD(0.0), epochs=1, engine="array")
        return np.sum(history.member_loss if members else history.loss)

    stepped = net.to()
    fast_setup.fit(stepped, X, y, gradients=dy, solver=anymlp.SGD(1.0), epochs=1)
    gradient = to_host(net.parameters["grid.0"] - stepped.parameters["grid.0"])
    direction = 1e-6 * random.standard_normal(gradient.shape)
    assert np.sum(gradient * direction) == pytest.approx(
        (loss_after(direction) - loss_after(-direction)) / 2, 1e-6
    )


def test_only_distant_vertices_share_a_row():
    for inputs, cells, nearest in ((2, 300, 32), (3, 60, 8), (4, 20, 4)):
        grid = HashGrid(1, 1, 4096, cells, cells, [(0, cells)] * inputs)
        net = MLP.from_layers(inputs, [grid], standardize=False, dtype="float64")
        net.set_parameters({"grid.0": np.arange(4096)[:, None] / 10})
        block = np.array([*itertools.product(range(nearest), repeat=inputs)])
        assert len(np.unique(net.predict(block + 3, engine="array").round())) == len(block)


@pytest.mark.parametrize("bad", [-1, 3, 1.5, 1e30])
def test_a_bad_id_is_named_and_changes_nothing(fast_setup, bad):
    net, X, engine = small_net(IDS, fast_setup.net, activation="relu"), rows_for(IDS), fast_setup.engine
    net.fit(X, X[:, :2], epochs=1, engine=engine)
    before, _ = pickle.dumps(net), net.predict(X, engine=engine)
    X[7, 2] = bad
    calls = [
        lambda: net.fit(X, X[:, :2], epochs=1, engine=engine),
        lambda: net.fit(X[:2], X[:2, :2], validation=(X, X[:, :2]), engine=engine),
        lambda: net.backward(X, X[:, :2], solver=anymlp.Adam(), engine=engine),
        lambda: net.predict(X, engine=engine),
        lambda: net.jacobian(X, engine=engine),
        lambda: net.trace(X),
    ]
    for call in calls:
        with pytest.raises(
            ValueError, match=r"in row 7, column 2: its ids must be whole numbers from 0 to 2"
        ):
            call()
    assert pickle.dumps(net) == before
    unchecked = net.predict(X, engine=engine, check_finite=False)
    assert np.flatnonzero(np.isnan(unchecked).any(axis=1)).tolist() == [7]


def test_ids_past_float32s_whole_numbers_stay_apart(tmp_path):
    last = 2**24 + 1
    net = MLP([2, 1], encoding=Embedding({1: last + 1}, width=1), seed=0)
    X, y = np.array([[5, last], [5, last - 1]]), [1.0, -1.0]
    net.fit(X, y, solver=anymlp.SGD(1.0), epochs=30)
    assert np.flatnonzero(abs(net.parameters["embedding.1"]) > 1e-3).tolist() == [last - 1, last]
    assert_allclose(net.predict(X).ravel(), y, atol=0.1)
    assert net.predict(X).dtype == net.jacobian(X).dtype == net.backward(X, y).dtype == np.float32
    for call in (net.predict, lambda X: net.fit(X, y)):
        with pytest.raises(ValueError, match="float32 cannot tell ids so large apart"):
            call(X.astype(np.float32))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Embedding([5]), "number of ids"),
        (lambda: Embedding({"user": 5}), "position must be a whole number"),
        (lambda: Embedding({0: 0}), "at least 1"),
        (lambda: MLP([2, 1], encoding=Embedding({2: 5})), "names column 2"),
        (lambda: MLP([2, 1], encoding=Embedding({0: 10**12})), "at most 2,147,483,647 numbers"),
        (lambda: MLP.from_layers(1, [Dense(1), Embedding({0: 5})]), "must be the first layer"),
        (lambda: MLP.from_layers(2, [anymlp.Residual([HashGrid(1)])]), "must be the first layer"),
        (lambda: MLP([2, 1], encoding=type("Own", (HashGrid,), {})()), "cannot subclass"),
        (lambda: MLP([5, 1], encoding=HashGrid()), "one to four inputs"),
        (lambda: MLP([2, 1], encoding=HashGrid(box=[(0, 1)])), "1 ranges"),
        (lambda: HashGrid(box=(0, 1)), "for each input"),
        (lambda: HashGrid(box=[(1, 1)]), "above 1"),
        (lambda: HashGrid(table_size=1000), "power of 2"),
        (lambda: HashGrid(finest=8), "at least coarsest"),
        (lambda: HashGrid(levels=10**9), "at most 64"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("encoding", [IDS, small_grid(2)], ids=["ids", "grid"])
def test_a_saved_network_predicts_and_trains_on_alike(tmp_path, encoding):
    net, X = small_net(encoding, members=2), rows_for(encoding)
    options = {"solver": anymlp.Adam(average=True), "epochs": 2, "engine": "array"}
    net.fit(X, X[:, :2], **options)
    net.save(tmp_path / "net")
    copies = [anymlp.load(tmp_path / "net"), pickle.loads(pickle.dumps(net)), MLP.from_dict(net.to_dict())]
    for each in (net, *copies):
        each.fit(X, X[:, :2], **options)
        assert each.layers[0] == encoding
        assert_array_equal(each.predict(X, engine="array"), net.predict(X, engine="array"))
