#!/usr/bin/env bash
# Runs the suite with CuPy required, then the GPU benchmark. It installs nothing and needs no network.
# Usage: ci/gpu.sh FOLDER [pytest arguments]. The report grows in FOLDER as the run goes.
# The time limits add up to under eight minutes.
set -uo pipefail
mkdir -p "${1:?name a folder for the report}" && out=$(cd "$1" && pwd) || exit
shift
cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
python=${PYTHON:-python3}
status=0

stage() { # seconds, file, arguments for Python
  timeout --kill-after 5 "$1" "$python" "${@:3}" 2>&1 | tee -a "$out/$2" || status=1
}

nvidia-smi | tee "$out/machine.txt"
stage 15 machine.txt -c 'import cupy; cupy.show_config()'
workers=()
"$python" -c 'import xdist' 2>/dev/null && workers=(-n auto --maxprocesses 8)
OMP_NUM_THREADS=2 stage 185 tests.txt -m pytest -q --tb=short --require cupy "${workers[@]}" "$@"
stage 165 speed.md benchmarks/speed.py --gpu --rounds 1
stage 30 members.md benchmarks/members.py --gpu
stage 55 speed-tf32.md benchmarks/speed.py --gpu --tf32 --rounds 1 wide large
exit $status
