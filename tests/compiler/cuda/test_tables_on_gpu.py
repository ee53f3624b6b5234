"""Embeddings and hash grids in each CUDA schedule."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from anymlp import MLP, HashGrid
from anymlp.compiler.cuda.program import make_program
from anymlp.compiler.kernels import Matmul, indexed_buffers
from tests.compiler.support import H100
from tests.formulas.test_encodings import IDS, small_grid
from tests.support import named
from tests.training.test_tables import trained


@pytest.mark.parametrize("case", ["muon", "clipped", "members", "own solver", "lbfgs"])
@pytest.mark.parametrize("encoding", [IDS, small_grid(2)], ids=["ids", "grid"])
def test_each_schedule_trains_a_table_as_numpy_does(schedule, encoding, case):
    found = trained(encoding, case, functools.partial(MLP, backend="cupy"), "compiled")
    assert_allclose(found, trained(encoding, case, MLP, "array"), atol=1e-9)


@pytest.mark.parametrize("bf16", [False, True])
def test_many_blocks_that_add_to_one_entry_give_the_same_bits_each_time(cupy, bf16):
    X, found = np.random.default_rng(0).random((3000, 2)), []
    for backend in ("cupy", "cupy", "numpy"):
        net = MLP([2, 32, 1], encoding=HashGrid(8, 2, 256, 2, 40), backend=backend, bf16=bf16, seed=0)
        net.fit(X, np.sin(9 * X).sum(axis=1), solver="sgd", epochs=1, batch_size=1500, engine="compiled")
        found.append(named(net))
    assert_array_equal(*found[:2])
    assert_allclose(*found[1:], atol=1e-3 if bf16 else 1e-6)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("inputs", [2, 3])
def test_a_grids_step_takes_four_launches_with_the_lookup_in_the_tiled_one(step_graph, inputs, bf16):
    form = {"encoding": HashGrid(table_size=2**14, box=[(0, 1)] * inputs), "output": "identity", "bf16": bf16}
    program = make_program(step_graph([inputs, 64, 64, 3], 65536, form), H100)
    assert program.schedule == "tiled"
    assert len(program.step) <= 4 + bf16
    kernels = [[nest.kernel for task in launch.tasks for nest in task.nests] for launch in program.launches]
    looking_up = next(each for each in kernels if any(map(indexed_buffers, each)))
    assert sum(isinstance(kernel, Matmul) for kernel in looking_up) >= 9
