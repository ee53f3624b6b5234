import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anymlp
from anymlp.distributed import rows_taken
from tests.support import ROOT

LOOPBACK = {
    "UCX_TLS": "self,sm",
    "MPIR_CVAR_CH4_NETMOD": "ucx",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
}


def run(scenario, folder, ranks=2):
    """How many ranks came to the end, and what they printed."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if not mpiexec:
        pytest.skip("needs mpiexec from the mpich package")
    launch = [mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", str(ranks)]
    script = [sys.executable, "-m", "mpi4py", Path(__file__).with_name("ranks.py"), scenario, folder]
    done = subprocess.run(
        launch + script, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600
    )
    return len(list(folder.glob("done *"))), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("scenario", "ranks"),
    [
        ("equal_to_one_process", 2),
        ("tables", 2),
        ("batches", 3),
        ("agreement", 2),
        ("changes", 2),
        ("failures", 2),
    ],
)
def test_real_ranks(tmp_path, scenario, ranks):
    finished, output = run(scenario, tmp_path, ranks)
    assert finished == ranks, output


def test_ranks_on_gpus_keep_their_communicator_and_fail_together(cupy, tmp_path):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    finished, output = run("on_two_gpus", tmp_path)
    assert finished == 2, output


def test_the_same_command_resumes_after_a_rank_is_killed(tmp_path):
    (tmp_path / "die").touch()
    assert run("resumable", tmp_path)[0] == 0
    finished, output = run("resumable", tmp_path)
    assert finished == 2, output


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_each_row_of_a_batch_falls_to_one_rank_in_proportion(counts):
    done = np.arange(sum(counts) + 1)
    taken = np.array([[rows_taken(counts, rank, rows) for rows in done] for rank in range(len(counts))])
    assert (taken.sum(axis=0) == done).all()
    assert (np.diff(taken) >= 0).all()
    assert taken[:, -1].tolist() == counts
    assert abs(taken - np.outer(counts, done) / sum(counts)).max() < len(counts)


def test_comm_must_be_a_communicator(linear):
    with pytest.raises(TypeError, match="mpi4py communicator"):
        anymlp.MLP([3, 1]).fit(*linear[:2], comm=2)
