"""Each benchmark runs at a tiny size, is fair, and keeps its figures when a part of it fails."""

import contextlib
import importlib
import importlib.util
import io
import itertools
import json
import math
import multiprocessing
import os
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import anymlp
from tests.support import ROOT

BENCHMARKS = ROOT / "benchmarks"
SMALL = {
    "ANYMLP_BENCHMARK_SMALL": "1",
    "OMP_NUM_THREADS": "1",
    "JAX_ENABLE_X64": "0",
    "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
}
NO_COMPILING = ["--without", "PyTorch, compiled"]  # it takes half a minute
# For each script: the modules that it needs, and for each of its tables a column of anymlp's figures.
SCRIPTS = {
    "accuracy": ([], ["Accuracy"]),
    "c_export": ([], ["cc -O2"]),
    "calls": (["sklearn"], ["anymlp, small"]),
    "derivatives": ([], ["anymlp", "anymlp", "With gradients"]),
    "trained_tables": (["sklearn", "PIL", "torch"], ["anymlp", "anymlp", "anymlp"]),
    "equations": (["scipy"], ["Error"]),
    "estimators": (["sklearn"], ["anymlp", "anymlp"]),
    "functions": (["sklearn"], ["anymlp / process"]),
    "latency": (["sklearn"], ["Seconds", "anymlp", "anymlp", "Seconds to predict", "% for it"]),
    "members": ([], ["All / one"]),
    "own_formulas": ([], ["4-8, 16"]),
    "precision": (["scipy"], ["On fresh points", "RMSE after 0.05 s", "Evidence rule"]),
    "ranks": (["mpi4py"], ["One / two"]),
    "sparse_input": (["sklearn", "resource"], ["Fit, s"]),
    "streaming": (["resource"], ["% of the speed"]),
    "table_costs": (["sklearn", "pandas", "resource"], ["anymlp", "anymlp", "explain"]),
    "tables": (["sklearn", "pandas"], ["anymlp, s"] * 3 + ["Error, median"]),
    "thread_pool": ([], ["Executor / native"]),
    "torch_module": (["torch"], ["anymlp"]),
    "unequal_cores": (["resource"], ["Equal cores"]),
    "uci": (["sklearn", "pandas"], ["RMSE"]),
}
WITH_OWN_TESTS = {"devices", "measure", "schedules", "speed"}


def tables_in(output):
    """The Markdown tables, each as its columns of text by heading."""
    blocks = re.findall(r"(?:^\|.*\n)+", re.sub(r"(?m)^[^|\n].*\n", "", output), re.MULTILINE)
    rows = [[[cell.strip() for cell in line.split("|")[1:-1]] for line in b.splitlines()] for b in blocks]
    return [{name: cells for name, _, *cells in zip(*table, strict=True)} for table in rows]


def numbers(cells):
    found = [float(cell.split(" ")[0].replace(",", "")) for cell in cells]
    assert found
    assert all(map(math.isfinite, found))
    return found


def run_here(script, *arguments):
    """What a script prints. Its children run here too, so that their libraries are imported only once."""

    def child_lines(script, *arguments, **variables):
        return run_here(script, *arguments).splitlines(keepends=True)

    report = importlib.import_module("report")
    if script == "streaming.py":  # its children limit their memory for good
        child_lines = report.child_lines
    with (
        mock.patch.object(report, "child_lines", child_lines),
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(BENCHMARKS / script), run_name="__main__")
    return output.getvalue()


def prepare_process():
    os.environ.update(SMALL)
    sys.path.insert(0, str(BENCHMARKS))


@pytest.fixture(scope="module")
def run_small():
    """Runs scripts at their tiny size. They change libraries' settings, so they share a process apart."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process) as pool:
        yield lambda *command: pool.submit(run_here, *command).result()


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_each_script_has_a_case():
    texts = {path.stem: path.read_text(encoding="utf-8") for path in BENCHMARKS.glob("*.py")}
    imported = re.findall(r"^(?:from|import) (\w+)", "\n".join(texts.values()), re.MULTILINE)
    scripts = {name for name, text in texts.items() if "__main__" in text or name not in imported}
    assert scripts == {*SCRIPTS, *WITH_OWN_TESTS}


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_gives_figures(run_small, tmp_path, linear, script):
    modules, columns = SCRIPTS[script]
    program = {"c_export": "cc", "ranks": Path(sys.executable).with_name("mpiexec")}.get(script)
    if not all(map(importlib.util.find_spec, modules)) or (program and not shutil.which(program)):
        pytest.skip(f"needs {', '.join(map(str, filter(None, [*modules, program])))}")
    np.savez(tmp_path / "set.npz", X=linear[0], y=linear[1], test_indices=[range(10)])
    arguments = {
        "c_export": ["tiny"],
        "trained_tables": NO_COMPILING,
        "tables": ["UNSEEN", "COUNTS", "FORECASTS"],
        "uci": [tmp_path / "set.npz"],
    }
    tables = tables_in(run_small(f"{script}.py", *arguments.get(script, [])))
    for table, column in zip(tables, columns, strict=True):
        assert any(numbers(table[column]))


def check_speed(output, precision):
    """All that are there have a time, and have trained alike."""
    times, losses, *_ = tables_in(output)
    assert times["Hardware"][0].endswith(precision)
    names = list(losses)[2:]
    assert ("anymlp, float32" in names) == (precision == "bf16")
    for name in names:
        assert min(numbers(times[name])) > 0
        if name != "bare products":
            assert numbers(losses[name]) == pytest.approx(numbers(losses["anymlp"]), rel=0.02)
    return times


def test_all_train_alike(run_small):
    check_speed(run_small("speed.py", "table", *NO_COMPILING), "float32")


def test_all_train_alike_in_bf16(run_small):
    times = check_speed(run_small("speed.py", "--bf16", "table", *NO_COMPILING), "bf16")
    own, float32 = (numbers(times[name])[0] for name in ("anymlp", "anymlp, float32"))
    assert numbers(times["Own float32 / anymlp"]) == pytest.approx([float32 / own], rel=0.02)


@pytest.mark.parametrize("peer", ["PyTorch", "PyTorch, sparse", "JAX", "JAX, sparse"])
@pytest.mark.parametrize(
    "encoding", [anymlp.HashGrid(3, 2, 64, 2, 20, [(0, 1)] * 2), anymlp.Embedding({0: 9, 1: 9})]
)
def test_peers_train_the_same_tables(benchmark, peer, encoding):
    pytest.importorskip({"P": "torch", "J": "jax"}[peer[0]])
    libraries, X = benchmark("encoding_libraries"), np.random.default_rng(0).random((64, 2), np.float32)
    X = X if isinstance(encoding, anymlp.HashGrid) else (9 * X).astype(int)
    task = libraries.Task(encoding, [8], X, np.sin(5 * X).astype(np.float32), 64)
    ours, theirs = (libraries.LIBRARIES[name](task, False) for name in ("anymlp", peer))
    before = ours.predict(X)
    for each in (ours, theirs):
        each.train(10)
    assert abs(theirs.predict(X) - ours.predict(X)).max() < 0.05 * abs(before - ours.predict(X)).max()


@pytest.mark.parametrize(("name", "module"), [("PyTorch", "torch"), ("JAX", "optax")])
def test_bf16_rounds_a_peers_operands(run_small, name, module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    exact, rounded = (json.loads(run_small("measure.py", *flag, name, "table")) for flag in ([], ["--bf16"]))
    assert 0 < abs(rounded["loss"] - exact["loss"]) < 0.01


@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16"])
def test_the_precision_reaches_anymlp_but_not_its_float32_twin(benchmark, precision):
    contenders, workload = benchmark("contenders"), benchmark("workloads").Workload((2, 1), "tanh", 4, 1, 1)
    setting = contenders.Setting(precision=precision)
    net, twin = (contenders.CONTENDERS[name](workload, setting).net for name in ("anymlp", "anymlp, float32"))
    assert (net.tf32, net.bf16, twin.tf32, twin.bf16) == (precision == "tf32", precision == "bf16", 0, 0)


def test_anymlp_trains_without_a_callback(benchmark):
    contenders, workload = benchmark("contenders"), benchmark("workloads").Workload((2, 1), "tanh", 4, 5, 3)
    with mock.patch.object(anymlp.MLP, "fit") as fit:
        contenders.AnyMLP("array", workload, contenders.Setting()).train(7)
    assert [(call.kwargs["epochs"], call.kwargs.get("callback")) for call in fit.call_args_list] == [
        (7, None)
    ]


@pytest.mark.parametrize(("set_up", "epoch"), [(0, 2), (0, 1e-4), (3, 0.01)])
@pytest.mark.parametrize("disturbed", range(6))
def test_an_epochs_time_holds_neither_set_up_nor_a_disturbed_run(benchmark, set_up, epoch, disturbed):
    measure, clock, runs = benchmark("measure"), mock.Mock(return_value=0.0), itertools.count()

    def train(epochs):
        clock.return_value += set_up + epochs * epoch + 50 * (next(runs) % 6 == disturbed)

    with mock.patch.object(measure, "time", mock.Mock(perf_counter=clock)):
        assert measure.epoch_seconds(train) == pytest.approx(epoch)


@pytest.fixture
def speed_with(benchmark, monkeypatch):
    """Runs speed.py on three workloads, with children that meet these fates and else take 1, 2 or 4 µs."""
    measure = benchmark("measure")

    def run(fates):
        def child_lines(script, name, *workloads):
            yield "a library's own remark\n"
            for workload in workloads:
                if fate := fates.get((name, workload)):
                    raise subprocess.CalledProcessError(fate, script) if isinstance(fate, int) else fate
                step = {"anymlp": 1.0, "JAX": 2.0}.get(name, 4.0)
                yield json.dumps({"contender": name, "step_us": step, "loss": 1.0, "first_step_s": 1.0})

        monkeypatch.setattr(measure, "child_lines", child_lines)
        monkeypatch.setattr(measure, "is_installed", lambda name: name != "scikit-learn")
        monkeypatch.setattr(sys, "argv", ["speed.py", "--rounds=1", "tiny", "table", "wide"])
        benchmark("speed").main()

    return run


def test_absent_peers_are_named_and_no_failure(speed_with, capsys):
    speed_with({("JAX", "tiny"): 3})
    output = capsys.readouterr().out
    assert "Absent: JAX (no CUDA); scikit-learn (not installed)" in output
    assert tables_in(output)[0]["Best peer / anymlp"] == ["4"] * 3


@pytest.mark.parametrize(("name", "ratios"), [("JAX", ["2", "4", "2"]), ("anymlp", ["2", "", "2"])])
def test_a_crash_is_a_failure_and_loses_one_figure(speed_with, capsys, name, ratios):
    with pytest.raises(SystemExit, match=f"^failed: {name} on table$"):
        speed_with({(name, "table"): -11})
    assert tables_in(capsys.readouterr().out)[0]["Best peer / anymlp"] == ratios


def test_an_interrupted_run_prints_what_it_has(speed_with, capsys):
    with pytest.raises(KeyboardInterrupt):
        speed_with({("PyTorch", "wide"): KeyboardInterrupt})
    assert tables_in(capsys.readouterr().out)[0]["Best PyTorch / anymlp"] == ["4", "4", ""]


def test_shared_data_is_made_once_and_removed(benchmark):
    workloads = benchmark("workloads")
    Workload, made = workloads.Workload, workloads.Workload._made_data
    first, second = Workload((3, 5, 2), "relu", 7, 2, 1), Workload((3, 9, 2), "tanh", 2, 7, 1, members=4)
    Workload.data.cache_clear()
    with workloads.shared_data(), mock.patch.object(Workload, "_made_data", side_effect=[made(first)]):
        folder, found = Path(os.environ["ANYMLP_BENCHMARK_DATA"]), [first.data(), second.data()]
    np.testing.assert_equal(found, [made(first), made(second)])
    assert not folder.exists()


def test_a_childs_lines_arrive_while_it_runs_and_its_failure_shows(benchmark, tmp_path):
    script, answer = tmp_path / "contender.py", tmp_path / "answer"
    script.write_text(
        "import os, sys, time\n"
        "print('first', flush=True)\n"
        "print(any(os.path.exists(sys.argv[1]) or time.sleep(0.01) for _ in range(60_000)))\n"
        "sys.exit(5)\n"
    )
    lines = benchmark("report").child_lines(script, answer)
    assert next(lines) == "first\n"
    answer.touch()
    assert next(lines) == "True\n"
    with pytest.raises(subprocess.CalledProcessError, match="status 5"):
        next(lines)


def test_a_child_gets_the_best_blas_kernels(benchmark, tmp_path):
    script = tmp_path / "contender.py"
    script.write_text("import os; print(*os.environ)")
    with mock.patch.dict(os.environ, OPENBLAS_CORETYPE="Haswell", OPENBLAS_L2_SIZE="1", KEPT="1"):
        names = benchmark("report").child(script).split()
    assert {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "KEPT"}.intersection(names) == {"KEPT"}


def run_apart(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    done = subprocess.run(command, env=os.environ | SMALL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16"])
def test_speed_on_gpu(cupy, precision):
    flags = [f"--{precision}"] * (precision != "float32")
    times = check_speed(run_apart("speed.py", "--gpu", *flags, "table", *NO_COMPILING), precision)
    assert times["Hardware"][0].startswith(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())


def test_members_on_gpu(cupy):
    assert min(numbers(tables_in(run_apart("members.py", "--gpu"))[0]["All / one"])) > 0


@pytest.mark.parametrize("flags", [[], ["--bf16"]])
def test_schedules_on_gpu(cupy, flags):
    (table,) = tables_in(run_apart("schedules.py", *flags, "table"))
    assert min(numbers(table["resident"] + table["tiled"] + table["wide"])) > 0
    assert numbers(table["Chosen / fastest"])[0] >= 1


def test_trained_tables_on_gpu(cupy):
    (table,) = tables_in(run_apart("trained_tables.py", "--gpu", *NO_COMPILING))
    assert min(numbers(table["anymlp"])) > 0


def test_devices_on_gpu(cupy):
    (table,) = tables_in(run_apart("devices.py"))
    _, cells = table.values()
    assert min(numbers(time for cell in cells for time in cell.split("; "))) > 0


@pytest.fixture
def gpu_script(tmp_path):
    """Runs ci/gpu.sh with these made-up modules. With `echoes`, its Python only prints its arguments."""
    if os.name != "posix" or not (shutil.which("bash") and shutil.which("timeout")):
        pytest.skip("needs bash and timeout")
    echo = tmp_path / "echo"
    echo.write_text('#!/bin/sh\necho "small=$ANYMLP_BENCHMARK_SMALL $*"\ntest "$4" != 1 -o "$5" != --tf32\n')
    echo.chmod(0o755)

    def run(*arguments, echoes=False, **modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(text)
        variables = {"PYTHON": str(echo) if echoes else sys.executable, "PYTHONPATH": str(tmp_path)}
        command = ["bash", ROOT / "ci/gpu.sh", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        files = {path.name: path.read_text() for path in tmp_path.glob("report/*")}
        return done.returncode, done.stdout + done.stderr, files

    return run


def test_the_script_for_a_card_names_all_that_it_lacks(gpu_script):
    broken = "raise ImportError('not here')"
    status, output, files = gpu_script(
        "report", cupy="def is_available(): return False", array_api_compat=broken, pytest=broken
    )
    assert (status, files) == (2, {})
    assert [line.strip() for line in output.splitlines()[1:]] == [
        "array-api-compat (not here)",
        "a GPU that CuPy can use",
        "pytest (not here)",
        "anymlp (not here)",
    ]


def test_only_the_stage_of_the_tests_needs_pytest(gpu_script):
    cupy = "def is_available(): return True\ndef show_config(): print('a made-up device')"
    status, output, files = gpu_script("report", "machine", cupy=cupy, pytest="raise ImportError")
    assert status == 0, output
    assert "a made-up device" in files["machine.txt"]


@pytest.mark.parametrize("arguments", [[], ["speed"], ["report", "speed", "sped"], ["--smal", "report"]])
def test_the_script_for_a_card_refuses_wrong_arguments(gpu_script, arguments):
    status, output, files = gpu_script(*arguments, echoes=True)
    assert (status, files) == (2, {})
    assert "Usage:" in output


def test_only_the_named_stages_run(gpu_script):
    status, _, files = gpu_script("--small", "report", "bf16", "schedules", echoes=True)
    assert status == 0
    assert files == {
        "speed-bf16.md": "small=1 benchmarks/speed.py --gpu --rounds 1 --bf16\n",
        "schedules.md": "small=1 benchmarks/schedules.py\n",
    }


def test_all_stages_run_by_default_though_one_fails(gpu_script):
    status, output, files = gpu_script("report", echoes=True)  # the made-up Python fails on --tf32
    assert (status, len(files)) == (1, 11)
    assert re.findall(r"(\w+) failed", output) == ["tf32"]
    assert files["tests.txt"].startswith("small=0 -m pytest -p no:benchmark")


def test_a_stage_fits_ten_minutes_and_keeps_its_tracebacks(gpu_script, tmp_path):
    script = (ROOT / "ci/gpu.sh").read_text()
    limits = [int(seconds) for seconds in re.findall(r"run (\d+) ", script)]
    assert max(limits) + int(re.search(r"--kill-after (\d+)", script)[1]) < 600
    (tmp_path / "test_slow.py").write_text(
        "import os, signal, time\n"
        "def test_first(): assert 6 * 7 == 41\n"
        "def test_second(): os.kill(os.getppid(), signal.SIGALRM); time.sleep(600)\n"  # `timeout` expires
    )
    function = re.search(r"^run\(\).*?^}", script, re.DOTALL | re.MULTILINE)[0]
    variables = {"python": sys.executable, "out": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = ["bash", "-c", f"{function}; run 500 tests.txt -m pytest test_slow.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, check=True)
    assert "assert (6 * 7) == 41" in (tmp_path / "tests.txt").read_text()
