#!/usr/bin/env bash
# Runs the CuPy tests and the GPU benchmarks. It installs nothing and needs no network.
set -uo pipefail
all=(machine tests speed tf32 bf16 torch members schedules devices grid)
usage="Usage: ci/gpu.sh [--small] FOLDER [STAGE...]
Each stage writes a file in FOLDER as it goes, and ends within ten minutes. By default all run: ${all[*]}.
--small runs them at a tiny size, as a rehearsal. PYTHON names the interpreter."

refuse() {
  printf '%s\n%s\n' "$1" "$usage" >&2
  exit 2
}

is_in() { # a word, and a list
  printf '%s\n' "${@:2}" | grep -Fxe "$1" >/dev/null
}

# Prints what is missing, if anything is. The arguments are further modules that must import.
preflight() {
  timeout 60 "$python" - "$@" <<'END'
import importlib, re, sys, tomllib

with open("pyproject.toml", "rb") as file:
    required = tomllib.load(file)["project"]["dependencies"]
core = [re.match(r"[\w-]+", text)[0] for text in required if "win32" not in text]
missing = []
for name in dict.fromkeys([*core, "cupy", *sys.argv[1:], "anymlp"]):
    try:
        module = importlib.import_module(name.replace("-", "_"))
        if name == "cupy" and not module.is_available():
            missing.append("a GPU that CuPy can use")
    except Exception as error:
        missing.append(f"{name} ({error})")
if missing:
    sys.exit("\n  ".join([f"ci/gpu.sh cannot run. {sys.executable} lacks:", *missing]))
END
}

# A stage that runs out of time gets Ctrl-C, on which pytest and the benchmarks print what they have.
run() { # seconds, file, arguments for Python
  timeout --signal INT --kill-after 15 "$1" "$python" "${@:3}" 2>&1 | tee "$out/$2"
}

stage_machine() {
  run 60 machine.txt -c '
import importlib.metadata, shutil, subprocess, cupy
if shutil.which("nvidia-smi"):
    subprocess.run("nvidia-smi")
cupy.show_config()
print(*sorted({f"{each.name}=={each.version}" for each in importlib.metadata.distributions()}))'
}

stage_tests() {
  local options=(-k "(cupy or on_gpu)$subset" --require cupy -v --tb=short)
  options+=(--skip-missing --continue-on-collection-errors)
  "$python" -c 'import xdist' 2>/dev/null && options+=(-n auto --maxprocesses 16)
  # With xdist, pytest-benchmark gives a warning, and the tests take warnings as errors.
  OMP_NUM_THREADS=1 run 540 tests.txt -m pytest -p no:benchmark "${options[@]}"
}

stage_speed() { run 560 speed.md benchmarks/speed.py --gpu --rounds 1; }
stage_tf32() { run 560 speed-tf32.md benchmarks/speed.py --gpu --rounds 1 --tf32; }
stage_bf16() { run 560 speed-bf16.md benchmarks/speed.py --gpu --rounds 1 --bf16; }
stage_torch() { # without a CUDA build of PyTorch, the benchmark fails
  run 240 torch.txt -m pytest -p no:benchmark tests/pytorch -k on_gpu --require cupy -v --tb=short &&
    run 300 torch.md benchmarks/torch_module.py --gpu
}
stage_members() { run 180 members.md benchmarks/members.py --gpu; }
stage_schedules() { run 480 schedules.md benchmarks/schedules.py; }
stage_devices() { run 300 devices.md benchmarks/devices.py; }
stage_grid() { run 480 grid.md benchmarks/trained_tables.py --gpu; }

export ANYMLP_BENCHMARK_SMALL=0
folder='' subset='' stages=()
for word; do
  if [[ $word == --small ]]; then
    ANYMLP_BENCHMARK_SMALL=1 subset=' and test_cuda_on_gpu'
  elif is_in "$word" "${all[@]}"; then
    stages+=("$word")
  elif [[ -z $folder && ${#stages[@]} == 0 && $word != -* ]]; then
    folder=$word
  else
    refuse "There is no stage or option '$word'."
  fi
done
[[ -n $folder ]] || refuse "Name a folder for the report."
((${#stages[@]})) || stages=("${all[@]}")

mkdir -p "$folder" && out=$(cd "$folder" && pwd) && cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
python=${PYTHON:-python3}
if is_in tests "${stages[@]}"; then preflight pytest; else preflight; fi || exit 2

status=0 summary=()
for stage in "${stages[@]}"; do
  SECONDS=0
  "stage_$stage"
  case $? in
    0) result=passed ;;
    124 | 137) result='was stopped' status=1 ;;
    *) result=failed status=1 ;;
  esac
  summary+=("$stage $result after $SECONDS s")
done
printf '%s\n' '' "${summary[@]}"
exit $status
