"""Sparse rows on a GPU."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import Backend
from anymlp.compiler.cuda.executable import CudaExecutable
from tests.data.test_sparse import FITS, data, never_dense, products, tables, trained  # noqa: F401


def test_sparse_products_equal_numpys(cupy, device, schedule):
    random = np.random.default_rng(0)
    X = random.integers(1, 4, (21, 150)) * (random.random((21, 150)) < np.linspace(-0.1, 1.1, 21)[:, None])
    weights, order = random.integers(-2, 3, (150, 5)), random.permutation(21).astype(np.int32)
    executable = CudaExecutable(products(150, weights.shape, "float64"), device)
    executable.bind([*map(cupy.asarray, [weights * 1.0, *tables(scipy.sparse.csr_array(X * 1.0))])])
    assert_array_equal(executable.run([cupy.asarray(order)])[0].get(), (X @ weights)[order])
    assert_allclose(executable.peek(0).get(), X.T @ (X @ weights), atol=1e-9)


def test_sparse_products_stay_within_their_tables(cupy, device):
    spans, columns, values = tables(scipy.sparse.csr_array(np.eye(5)))
    spans[0], spans[4], columns[1:3, 0] = (-1, 1), (4, 10**9), (-7, 10**9)
    executable = CudaExecutable(products(5, (5, 2), "float64"), device)
    executable.bind([*map(cupy.asarray, [np.arange(10.0).reshape(5, 2), spans, columns, values])])
    assert executable.run([cupy.arange(5, dtype="int32")])[0][:, 1].tolist() == [0, 1, 9, 7, 9]


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize(
    ("name", "engine"), [*((name, "compiled") for name in FITS), ("everything", "array")]
)
def test_a_sparse_fit_equals_that_of_the_dense_matrix(cupy, data, name, engine):  # noqa: F811
    (X, y), (form, options) = data, FITS[name]
    found = trained(scipy.sparse.csr_array(X), y, form | {"backend": "cupy"}, engine=engine, **options)
    assert_allclose(found, trained(X, y, form, engine="array", **options), rtol=1e-6, atol=1e-8)


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("rows", [100, 512])
def test_uploads_follow_the_entries(cupy, monkeypatch, rows):
    X = scipy.sparse.random(rows, 30_000, density=0.001, format="csr", random_state=np.random.default_rng(0))
    net, sizes, put = anymlp.MLP([30_000, 4, 1], standardize=False, backend="cupy"), [], Backend.put

    def counting(backend, array, *dtype):
        sizes.append(array.nbytes * (backend.is_cupy and isinstance(array, np.ndarray)))
        return put(backend, array, *dtype)

    monkeypatch.setattr(Backend, "put", counting)
    for _ in range(2):
        net.fit(X, np.arange(rows) % 2, epochs=1, engine="compiled")
    assert type(net.predict(X)) is np.ndarray
    assert 3 * 8 * X.nnz < sum(sizes) < 3 * 12 * X.nnz
