"""The benchmarks are fair, and keep their evidence when they run out of time."""

import importlib
import os
import re
import shutil
import subprocess
import sys

import pytest

import anymlp
from tests.support import ROOT


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_anymlp_sets_up_once_as_the_peers_do(benchmark, monkeypatch):
    histories, fit = [], anymlp.MLP.fit
    monkeypatch.setattr(anymlp.MLP, "fit", lambda *args, **options: histories.append(fit(*args, **options)))
    workload = benchmark("workloads").Workload((2, 3, 1), "tanh", 4, steps=5, epochs=3)
    contenders = benchmark("contenders")
    ends = contenders.AnyMLP("array", workload, contenders.Setting()).run_ends(4, workload.epochs)
    assert (len(ends), [len(history.loss) for history in histories]) == (4, [12])


def test_a_contenders_lines_arrive_while_it_runs(benchmark, tmp_path):
    script, answer = tmp_path / "contender.py", tmp_path / "answer"
    script.write_text(
        "import os, sys, time\n"
        "print('first', flush=True)\n"
        "print(any(os.path.exists(sys.argv[1]) or time.sleep(0.01) for _ in range(1000)))\n"
    )
    lines = benchmark("report").child_lines(script, answer)
    assert next(lines) == "first\n"
    answer.touch()
    assert list(lines) == ["True\n"]


@pytest.mark.skipif(not (shutil.which("bash") and shutil.which("timeout")), reason="needs bash and timeout")
def test_the_script_for_a_card_keeps_its_tracebacks_and_its_eight_minutes(tmp_path):
    script = (ROOT / "ci/gpu.sh").read_text()
    limits = [int(seconds) for seconds in re.findall(r"stage (\d+) ", script)]
    assert sum(limits) + len(limits) * int(re.search(r"--kill-after (\d+)", script)[1]) < 8 * 60
    (tmp_path / "test_slow.py").write_text(
        "import time\ndef test_first(): assert 6 * 7 == 41\ndef test_second(): time.sleep(60)\n"
    )
    stage = re.search(r"^stage\(\).*?^}", script, re.DOTALL | re.MULTILINE)[0]
    variables = {"python": sys.executable, "out": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = ["bash", "-c", f"{stage}; stage 5 tests.txt -m pytest test_slow.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, check=True)
    assert "assert (6 * 7) == 41" in (tmp_path / "tests.txt").read_text()
