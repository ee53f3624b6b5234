"""Each library's fastest ways to train a ReLU network behind a hash grid or embeddings, with Adam.

All have equal tables, and read the same rows of them. A library is imported only when it is used.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import anymlp

GAIN = 10  # of a grid's outputs over its entries, which speeds up the peers' training as it does anymlp's


class Task(NamedTuple):
    encoding: Any  # anymlp's layer, which describes the tables. A grid's box is the unit cube
    hidden: list[int]
    X: Any
    y: Any
    batch_size: int
    rate: float = 1e-3  # the peers'. anymlp keeps its default

    @property
    def is_grid(self) -> bool:
        return isinstance(self.encoding, anymlp.HashGrid)

    def start(self) -> tuple[list[Any], list[Any]]:
        """The tables, and each dense layer's weights and biases in turn."""
        p = self.network().parameters
        dense = [p[f"{kind}.{k}"] for k in range(len(self.hidden) + 1) for kind in ("weights", "biases")]
        return [array for name, array in p.items() if name.startswith(("grid", "embedding"))], dense

    def network(self, **options: Any) -> anymlp.MLP:
        sizes = [self.X.shape[1], *self.hidden, self.y.shape[1]]
        return anymlp.MLP(sizes, encoding=self.encoding, standardize=False, seed=0, **options)

    def corners(self, put: Callable[[Any], Any], floor: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Make the function that gives the rows and weights of points' corners, (rows, levels, corners)."""
        inputs, mask = self.X.shape[1], self.encoding.table_size - 1
        cells, strides, starts = self.encoding._levels(inputs)
        ends = np.array([*itertools.product((0, 1), repeat=inputs)]).T
        offsets, starts = put((strides.T @ ends).astype(np.int32)), put(starts[:-1, None].astype(np.int32))
        cells, strides, ends = (
            put(cells[:, None].astype(np.float32)),
            put(strides.astype(np.int32)),
            put(ends.astype(np.float32)),
        )

        def find(x: Any) -> tuple[Any, Any]:
            rows, weights = offsets, 1.0
            for column in range(inputs):
                position = x[:, column, None, None] * (1 - 1e-7) * cells
                cell = floor(position)
                rows = rows + cell * strides[column][:, None]
                weights = weights * (1 - ends[column] + (2 * ends[column] - 1) * (position - cell))
            return starts + (rows & mask), GAIN * weights

        return find


class Trainer(NamedTuple):
    train: Callable[[int], None]  # for so many more epochs. It returns when the work is done
    predict: Callable[[Any], Any]


def with_anymlp(task: Task, gpu: bool) -> Trainer:
    net, (X, y) = task.network(backend="cupy" if gpu else "numpy"), (task.X, task.y)
    if gpu:
        import cupy

        X, y = cupy.asarray(X), cupy.asarray(y)

    def train(epochs: int) -> None:
        net.fit(X, y, epochs=epochs, batch_size=task.batch_size, progress=False)

    return Trainer(train, net.predict)


def with_pytorch(task: Task, gpu: bool, sparse: bool = False, compiled: bool = False) -> Trainer:
    import torch

    torch.set_flush_denormal(True)  # as JAX and anymlp do
    put = functools.partial(torch.tensor, device="cuda" if gpu else "cpu")
    tables, dense = ([put(array).requires_grad_() for array in part] for part in task.start())
    solvers = [torch.optim.Adam(dense + tables * (not sparse), task.rate, fused=True)]
    solvers += [torch.optim.SparseAdam(tables, task.rate)] if sparse else []
    corners = task.is_grid and task.corners(put, lambda position: position.int())

    def predict(x: Any) -> Any:
        if corners:
            rows, weights = corners(x)
            if sparse:
                values = torch.nn.functional.embedding(rows, tables[0], sparse=True)
            else:  # its gradient is far quicker than that of `embedding`
                values = tables[0].index_select(0, rows.flatten().long()).view(*rows.shape, -1)
            x = (values * weights[..., None]).sum(2).flatten(1)
        else:
            x = torch.cat(
                [torch.nn.functional.embedding(x[:, k], t, sparse=sparse) for k, t in enumerate(tables)], 1
            )
        for k in range(0, len(dense), 2):
            x = torch.addmm(dense[k + 1], x.relu() if k else x, dense[k])
        return x

    def loss(x: Any, y: Any) -> Any:
        return (predict(x) - y).square().sum() / (2 * len(y))

    X, y, loss = put(task.X), put(task.y), torch.compile(loss) if compiled else loss

    def train(epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(X), device=X.device).split(task.batch_size):
                loss(X[rows], y[rows]).backward()
                for solver in solvers:
                    solver.step()
                    solver.zero_grad()
        dense[0].sum().item()

    return Trainer(train, lambda x: predict(put(x)).numpy(force=True))


def with_jax(task: Task, gpu: bool, sparse: bool = False) -> Trainer:
    """An epoch is one jitted scan. With `sparse`, Adam touches only the rows that the batch names."""
    import jax
    import jax.numpy as jnp

    corners = task.is_grid and task.corners(jnp.asarray, lambda position: position.astype(jnp.int32))

    def find(x: Any) -> tuple[list[Any], Any]:
        rows, weights = corners(x) if corners else (x.T, None)
        return [rows] if corners else list(rows), weights

    def head(values: list[Any], dense: list[Any], weights: Any) -> Any:
        x = (
            (values[0] * weights[..., None]).sum(2).reshape(len(weights), -1)
            if corners
            else jnp.hstack(values)
        )
        for k in range(0, len(dense), 2):
            x = (jax.nn.relu(x) if k else x) @ dense[k] + dense[k + 1]
        return x

    def adam(w: Any, m: Any, v: Any, g: Any, step: Any) -> tuple[Any, Any, Any]:
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return w - task.rate * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step) * m / (jnp.sqrt(v) + 1e-8), m, v

    def table_step(state: Any, rows: Any, terms: Any, step: Any) -> Any:
        *state, zeros = state
        sums = zeros.at[rows].add(terms)
        if not sparse:
            return (*adam(*state, sums, step), zeros)
        new = adam(*(each[rows] for each in state), sums[rows], step)
        return tuple(
            old.at[rows].set(each) for old, each in zip((*state, sums), (*new, 0 * new[0]), strict=True)
        )

    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        (tables, dense, count), (x, y) = carry, batch
        rows, weights = find(x)
        by_values, by_dense = jax.grad(
            lambda *p: ((head(*p, weights) - y) ** 2).sum() / (2 * len(y)), (0, 1)
        )([table[0][at] for table, at in zip(tables, rows, strict=True)], [each[0] for each in dense])
        tables = [table_step(*each, count) for each in zip(tables, rows, by_values, strict=True)]
        return (tables, [adam(*s, g, count) for s, g in zip(dense, by_dense, strict=True)], count + 1), None

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(carry: Any, X: Any, y: Any, order: Any) -> Any:
        return jax.lax.scan(step, carry, (X[order], y[order]))[0]

    tables, dense = (
        [(jnp.asarray(w), *(jnp.zeros_like(w) for _ in range(count))) for w in part]
        for part, count in zip(task.start(), (3, 2), strict=True)
    )
    carry, random, data = (
        [(tables, dense, jnp.float32(1))],
        np.random.default_rng(0),
        jax.device_put((task.X, task.y)),
    )

    def train(epochs: int) -> None:
        for _ in range(epochs):
            order = random.permutation(len(task.X))[len(task.X) % task.batch_size :]
            carry[0] = epoch(carry[0], *data, order.reshape(-1, task.batch_size))
        jax.block_until_ready(carry)

    @jax.jit
    def predict(carry: Any, x: Any) -> Any:
        rows, weights = find(x)
        return head(
            [t[0][at] for t, at in zip(carry[0], rows, strict=True)], [s[0] for s in carry[1]], weights
        )

    return Trainer(train, lambda x: np.asarray(predict(carry[0], x)))


LIBRARIES: dict[str, Callable[[Task, bool], Trainer]] = {
    "anymlp": with_anymlp,
    "PyTorch": with_pytorch,
    "PyTorch, sparse": functools.partial(with_pytorch, sparse=True),
    "PyTorch, compiled": functools.partial(with_pytorch, compiled=True),
    "JAX": with_jax,
    "JAX, sparse": functools.partial(with_jax, sparse=True),
}
