"""Two ranks of one thread each against one, and against PyTorch's DistributedDataParallel on gloo."""

import functools
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from contenders import CONTENDERS, Setting
from report import child_environment, hardware, is_installed, print_table, ratio, sized
from workloads import parse

LOOPBACK = {"UCX_TLS": "self,sm", "MPIR_CVAR_CH4_NETMOD": "ucx", "GLOO_SOCKET_IFNAME": "lo"}


def on_rank(name: str, workload_name: str, folder: str) -> None:
    from mpi4py import MPI

    comm, workload = MPI.COMM_WORLD, parse(workload_name)
    contender = CONTENDERS[name](workload, Setting())
    X, y = (array[comm.rank :: comm.size].copy() for array in workload.data())
    if name == "anymlp":
        contender.fit = functools.partial(contender.net.fit, X, y, comm=comm, **contender.fit.keywords)
    else:
        torch = contender.torch
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/meeting", rank=comm.rank, world_size=comm.size
        )
        contender.model = torch.nn.parallel.DistributedDataParallel(
            contender.model, gradient_as_bucket_view=True
        )
        contender.X, contender.y = torch.from_numpy(X), torch.from_numpy(y).long()
        contender.workload = workload._replace(batch_size=workload.batch_size // comm.size)
    _, *times = timeit.repeat(lambda: contender.train(workload.epochs), comm.Barrier, number=1, repeat=4)
    if comm.rank == 0:
        print(statistics.median(times) / (workload.epochs * workload.steps) * 1e6)
    if name == "PyTorch":  # or gloo's threads may abort the process as it ends
        comm.Barrier()
        del contender.model
        torch.distributed.destroy_process_group()


def step(name: str, workload: str, ranks: int) -> float:
    mpiexec = [
        Path(sys.executable).with_name("mpiexec"),
        "-launcher",
        "fork",
        "-hosts",
        "127.0.0.1",
        "-iface",
        "lo",
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [*mpiexec, "-n", str(ranks), sys.executable, __file__, name, workload, folder]
        environment = child_environment() | LOOPBACK | {"OMP_NUM_THREADS": "1"}
        return float(subprocess.check_output(command, env=environment))


def row(workload: str) -> list[object]:
    runs = [("anymlp", 1), ("anymlp", 2), *[("PyTorch", 2)] * is_installed("PyTorch")]
    rounds = [[step(name, workload, ranks) for name, ranks in runs] for _ in range(sized(5, 1))]
    one, two, *peer = map(statistics.median, zip(*rounds, strict=True))
    theirs = peer[0] if peer else None
    return [workload, one, two, theirs, one / two, ratio(theirs, two)]


if __name__ == "__main__" and sys.argv[1:]:
    on_rank(*sys.argv[1:])
elif __name__ == "__main__":
    print(hardware())
    header = ["Workload", "One rank", "Two ranks", "PyTorch DDP, two", "One / two", "DDP / two"]
    print_table("Microseconds per step", header, map(row, sized(["table", "wide"], ["table"])))
