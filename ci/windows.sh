#!/usr/bin/env bash
# Runs the tests of threads, memory, files and checkpoints with Python for Windows, under Wine.
# Arguments go to pytest.
source "$(dirname "$0")/tools.sh"
folder=.venv-windows version=3.14
tests=(tests/compiler/cpu/test_{threads,shares,fallback,elementary}.py tests/test_{threads,cgroups}.py
  tests/test_network.py::test_bad_arguments tests/files tests/training/test_checkpoints.py)

apt_install wine wine64 binutils
conda_create $folder --platform win-64 python=$version
cross_install $folder/Lib/site-packages x86_64-pc-windows-msvc $version --extra sklearn pandas

# Wine 8 lacks a library that safetensors needs for random numbers. This one forwards to its older name.
printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >$folder/random.def
ld -m i386pep --shared -e 0 -o $folder/bcryptprimitives.dll $folder/random.def
export WINEPREFIX=$PWD/$folder/wine WINEDEBUG=-all
[[ -d $WINEPREFIX ]] || wine winecfg -v win10
# NumPy needs Microsoft's C library, which comes with Python. Wine's WMI crashes, and its debugger would wait.
export WINEDLLOVERRIDES='ucrtbase=n;wbemprox=d;winedbg.exe=d'
# Under Wine, Python cannot start if its output is a file, nor resolve a path of over 260 characters.
wine $folder/python.exe -m pytest -k 'not (test_any_name and 255)' "${tests[@]}" "$@" </dev/null 2>&1 | cat
