"""What the benchmarks share: child processes, the hardware's name, and Markdown tables."""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path


def child_lines(script: str, *arguments: str, **variables: str) -> Iterator[str]:
    """Each line as soon as a script prints it, in a process of its own. If it fails, its error shows."""
    command = [sys.executable, Path(__file__).parent / script, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        yield from process.stdout


def child(script: str, *arguments: str, **variables: str) -> str:
    return "".join(child_lines(script, *arguments, **variables))


def hardware(gpu: bool = False) -> str:
    if gpu:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True).splitlines()[0]
    from anymlp.compiler.cpu import target, threads

    return f"{threads.core_count()} cores, {target.host().cpu}"


def show(value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):  # each as soon as it is measured
        print("|", " | ".join(map(show, row)), "|", flush=True)
