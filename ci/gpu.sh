#!/usr/bin/env bash
# Runs the CuPy tests, then the GPU benchmarks. It installs nothing and needs no network.
# Usage: ci/gpu.sh FOLDER [pytest arguments]. The report grows in FOLDER as the run goes.
# The time limits add up to under eight minutes.
set -uo pipefail
mkdir -p "${1:?name a folder for the report}" && out=$(cd "$1" && pwd) || exit
shift
cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
python=${PYTHON:-python3}
status=0

# A stage that runs out of time gets Ctrl-C, on which pytest and the benchmarks print what they have.
stage() { # seconds, file, arguments for Python
  timeout --signal INT --kill-after 4 "$1" "$python" "${@:3}" 2>&1 | tee -a "$out/$2" || status=1
}

nvidia-smi | tee "$out/machine.txt"
stage 10 machine.txt -c 'import cupy; cupy.show_config()'
workers=()
"$python" -c 'import xdist' 2>/dev/null && workers=(-n auto --maxprocesses 16)
OMP_NUM_THREADS=1 stage 120 tests.txt -m pytest -v --tb=short --require cupy -k "cupy or on_gpu" "${workers[@]}" "$@"
stage 175 speed.md benchmarks/speed.py --gpu --rounds 1
stage 25 members.md benchmarks/members.py --gpu
stage 50 schedules.md benchmarks/schedules.py
stage 70 speed-tf32.md benchmarks/speed.py --gpu --tf32 --rounds 1 narrow tiny-cuda-nn large
exit $status
