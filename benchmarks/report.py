"""What the benchmarks share: their size, the peers that are there, child processes, and Markdown tables.

With ANYMLP_BENCHMARK_SMALL=1, every script runs at a tiny size. That tests it, and its figures mean nothing.
"""

import functools
import importlib.util
import itertools
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
SMALL = os.environ.get("ANYMLP_BENCHMARK_SMALL") == "1"
_OLD_BLAS_KERNELS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would slow the peers that use NumPy
_PACKAGES = {
    "scikit-learn": ["sklearn"],
    "PyTorch": ["torch"],
    "bare products": ["torch"],
    "JAX": ["jax", "optax"],
    "ONNX Runtime": ["onnx", "onnxruntime"],
    "CatBoost": ["catboost"],
    "LightGBM": ["lightgbm"],
}


def sized(full: T, small: T) -> T:
    return small if SMALL else full


@functools.cache
def is_installed(library: str) -> bool:
    """Whether a library can run, in any form such as "PyTorch, compiled". If it cannot, this says why."""
    packages = _PACKAGES.get(library.split(",")[0], [])
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        print(f"{library} is absent: it needs {' and '.join(missing)}", file=sys.stderr)
    return not missing


def child_environment() -> dict[str, str]:
    """A small run times nothing, so it keeps the choice of BLAS kernels, which some machines need."""
    dropped = sized(_OLD_BLAS_KERNELS, ())
    return {name: value for name, value in os.environ.items() if name not in dropped}


def child_lines(script: str, *arguments: str, **variables: str) -> Iterator[str]:
    """Each line as soon as a script prints it, in a process of its own. Raises if that process fails."""
    command = [sys.executable, Path(__file__).parent / script, *arguments]
    environment = child_environment() | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield from process.stdout
        except BaseException:  # one that waits for a GPU would not notice Ctrl-C
            process.kill()
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def child(script: str, *arguments: str, **variables: str) -> str:
    return "".join(child_lines(script, *arguments, **variables))


def hardware(gpu: bool = False) -> str:
    note = sized("", ", at a tiny size")
    if gpu:
        import cupy

        return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode() + note
    from anymlp import cores
    from anymlp.compiler.cpu import target

    return f"{cores.core_count()} cores, {target.host().cpu}{note}"


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    """None if either figure is missing."""
    return numerator / denominator if numerator and denominator else None


def show(value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):  # each as soon as it is measured
        print("|", " | ".join(map(show, row)), "|", flush=True)


# OpenBLAS reads its variables as NumPy is imported, so a script that has got them starts again without.
if (
    Path(sys.argv[0]).resolve().parent == Path(__file__).resolve().parent
    and child_environment() != os.environ
):
    os.execve(sys.executable, sys.orig_argv, child_environment())
