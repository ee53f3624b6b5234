"""What a step asks of a device, read from its plan. It needs no GPU."""

import itertools

import numpy as np
import pytest

import anymlp
from anymlp.compiler.cuda.cublas import Gemm
from anymlp.compiler.cuda.nests import is_rows
from anymlp.compiler.cuda.program import Launch, make_program
from anymlp.compiler.cuda.tilings import passes
from anymlp.compiler.graph import NotCompilable
from tests.compiler.support import A100, H100, T4

EXTRAS = {"dropout": 0.1, "l2": 0.01}


@pytest.mark.parametrize("options", [{}, EXTRAS], ids=["plain", "extras"])
@pytest.mark.parametrize(
    ("sizes", "batch_size", "form"),
    [
        ([8, 32, 32, 3], 32, {}),
        ([8, 32, 32, 3], 32, {"members": 64}),
        ([13, 47, 29, 1], 50, {"dtype": "float64", "members": 5}),
        ([12, 48, 24, 4], 64, {}),
    ],
)
def test_a_batch_that_fits_a_block_takes_hundreds_of_steps_in_a_launch(
    step_graph, sizes, batch_size, form, options
):
    program = make_program(step_graph(sizes, batch_size, form, **options), H100)
    assert (program.schedule, len(program.step)) == ("resident", 1)
    assert program.steps_in_a_launch > 500
    assert program.launches[0].tasks[0].blocks(batch_size) == form.get("members", 1)
    assert not program.memory.working_bytes


@pytest.mark.parametrize("options", [{}, EXTRAS], ids=["plain", "extras"])
@pytest.mark.parametrize(
    ("sizes", "batch_size", "form"),
    [
        ([2, 64, 64, 64, 1], 65536, {}),
        ([7, 50, 33, 5], 40001, {"dtype": "float64", "activation": "sine"}),
        ([3, 32, 32, 2], 20000, {"members": 3}),
    ],
)
def test_a_large_batch_of_narrow_layers_takes_two_launches(step_graph, sizes, batch_size, form, options):
    program = make_program(step_graph(sizes, batch_size, form, **options), H100)
    assert (program.schedule, len(program.step)) == ("tiled", 2)
    # All that it writes to global memory is each block's share of the gradient, once.
    assert program.memory.nbytes + program.memory.working_bytes < 150 * batch_size
    assert 0.9 * H100.processors < program.launches[0].tasks[0].blocks(batch_size)


@pytest.mark.parametrize("width", [40, 48, 50, 64, 80, 96])
def test_narrow_gradients_stay_in_registers_from_tile_to_tile(step_graph, width):
    source = make_program(step_graph([3, width, width, width, 2], 65536), H100).source
    assert "= is_first_tile" not in source  # only sums in global memory ask for it


def test_wide_layers_go_to_cublas_with_their_gradients_on_a_second_branch(step_graph):
    program = make_program(step_graph([784, 256, 128, 10], 128), H100)
    on_first_branch = [type(call.target) for call in program.step if not call.is_aside]
    assert (program.schedule, on_first_branch) == ("wide", [Launch, Gemm] * 4 + [Launch])
    assert [call.target.matmul.shape for call in program.step if call.is_aside] == [(256, 128), (128, 10)]
    assert [call.joins for call in program.step] == [False] * 10 + [True]


def test_one_network_of_some_work_is_spread_over_the_multiprocessors(step_graph):
    for sizes, batch_size in [([20, 100, 3], 200), ([10, 64, 64, 2], 64)]:
        program = make_program(step_graph(sizes, batch_size), H100)
        assert (program.schedule, len(program.step)) == ("tiled", 2)


def test_members_are_spread_while_each_can_have_two_multiprocessors(step_graph):
    half = H100.processors // 2
    graphs = (step_graph([10, 64, 64, 2], 64, {"members": count}) for count in (half, half + 1))
    assert [make_program(graph, H100).schedule for graph in graphs] == ["tiled", "resident"]


@pytest.mark.parametrize("batch_size", [32, 2048])
def test_a_small_batch_is_tiled_though_the_weights_fit_only_one_at_a_time(step_graph, batch_size):
    program = make_program(step_graph([300, 128, 64, 10], batch_size), H100)
    assert (program.schedule, len(program.step)) == ("tiled", 2)


def test_bf16_keeps_tiny_cuda_nns_weights_activations_and_gradients_on_the_chip(step_graph):
    program = make_program(step_graph([64] * 13, 131072, {"bf16": True, "output": "identity"}), H100)
    (task,) = program.launches[1].tasks
    assert (program.schedule, len(program.step)) == ("tiled", 3)
    assert [nest.writes[0].buffer.dtype for nest in task.before].count("bfloat16") == 12
    assert (program.source.count("multiply_bf16<"), program.source.count("multiply_tf32<")) == (35, 0)
    assert "= is_first_tile" not in program.source
    tiles = [buffer.dtype for buffer in task.slots if buffer.shape[-1] == 64 and is_rows(buffer.shape[0])]
    assert (tiles.count("bfloat16"), tiles.count("float32")) == (24, 14)  # each δ, y and the outputs


def test_bf16_gives_cublas_operands_that_the_loops_before_it_store(step_graph):
    exact, rounded = (
        make_program(step_graph([512, 1024, 1024, 256], 2048, {"bf16": b}), H100) for b in (False, True)
    )
    dtypes = {tuple(access.buffer.dtype for access in gemm.accesses) for gemm in rounded.gemms}
    assert dtypes == {("bfloat16", "bfloat16", "float32")}
    assert len(rounded.step) == len(exact.step)
    assert rounded.memory.working_bytes < 1.1 * exact.memory.working_bytes


def test_the_devices_limits_decide(step_graph):
    graph = step_graph([20, 100, 3], 200, {"members": 100})
    assert [make_program(graph, limits).schedule for limits in (H100, A100)] == ["resident", "tiled"]
    with pytest.raises(NotCompilable, match="does not fit"):
        make_program(graph, A100, schedule="resident")
    graph = step_graph([2, 128, 128, 128, 1], 9000)
    assert [make_program(graph, limits).schedule for limits in (H100, T4)] == ["tiled", "wide"]


@pytest.mark.parametrize("limits", [H100, A100, T4], ids=["H100", "A100", "T4"])
@pytest.mark.parametrize(
    ("sizes", "batch_size"), [([8, 32, 32, 3], 32), ([64] * 9, 9000), ([9, 300, 300, 900], 99)]
)
def test_buffers_share_memory_only_if_no_phase_needs_both(step_graph, sizes, batch_size, limits):
    program = make_program(step_graph(sizes, batch_size, **EXTRAS), limits)
    for task in (task for launch in program.launches for task in launch.tasks):
        assert task.shared_bytes <= limits.shared_bytes
        used = [{access.buffer for nest in phase for _, access, _ in nest.uses()} for phase in task.phases]
        lasting = {nest.writes[0].buffer for nest in task.before}
        for number in range(len(used)):
            live = lasting | (set().union(*used[: number + 1]) & set().union(*used[number:]))
            spans = sorted((task.offsets[b], task.slots[b].nbytes) for b in live if b in task.slots)
            assert all(start + size <= later for (start, size), (later, _) in itertools.pairwise(spans))


def test_tensor_cores_need_tf32_and_a_device_that_has_it(step_graph):
    def uses_them(limits, **form):
        return "multiply_tf32<" in make_program(step_graph([2, 32, 32, 1], 9000, form), limits).source

    assert uses_them(H100, tf32=True)
    assert not any([uses_them(H100), uses_them(T4, tf32=True), uses_them(H100, tf32=True, dtype="float64")])


def test_no_step_adds_up_the_squared_weights_without_a_penalty(step_graph):
    def whole_sums(**options):
        return sum(node.op == "sum" for node in step_graph([4, 5, 6, 1], 8, **options).nodes)

    assert (whole_sums(), whole_sums(l2=0.1)) == (0, 2)  # the last matrix has one column


@pytest.mark.parametrize(("sizes", "most_bytes"), [([8, 32, 32, 3], 1000), ([784, 256, 128, 10], 400_000)])
def test_a_predictions_grids_and_memory_follow_its_rows(graphs, sizes, most_bytes):
    net = anymlp.MLP(sizes, output="softmax")
    for rows in (*range(1, 65), 20000):
        net.predict(np.zeros((rows, sizes[0]), np.float32))
    few, _, many = (make_program(graph, H100) for graph in graphs)
    assert few.memory.nbytes + few.memory.working_bytes - few.workspaces[0].nbytes < most_bytes
    assert not few.is_replayed
    for program in (few, many):
        assert max(launch.blocks(2) for launch in program.launches) <= 2


def test_passes_through_memory_by_hand():
    lanes = np.arange(32)
    assert passes(4 * lanes, 4, is_shared=True) == passes(0 * lanes, 4, is_shared=True) == 1
    assert passes(8 * lanes, 4, is_shared=True) == 2
    assert passes(64 * 4 * lanes, 16, is_shared=True) == 32  # down a column of unpadded rows
    assert passes(68 * 4 * lanes, 16, is_shared=True) == 4
    assert passes(16 * (lanes // 2), 16, is_shared=True) == 2
    assert (passes(4 * lanes, 4, is_shared=False), passes(512 * lanes, 4, is_shared=False)) == (1, 32)
