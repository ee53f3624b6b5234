#!/usr/bin/env bash
# Runs the tests of threads with Python for Arm Linux, under QEMU. Arguments go to pytest.
source "$(dirname "$0")/tools.sh"
folder=.venv-arm version=3.13
tests=(tests/compiler/cpu/test_{threads,shares}.py tests/test_threads.py)

apt_install qemu-user-static
conda_create $folder --platform linux-aarch64 python=$version sysroot_linux-aarch64=2.28 libstdcxx
cross_install $folder/lib/python$version/site-packages aarch64-manylinux_2_28 $version

# Python takes this script for its own executable, so the processes that tests start are emulated too.
cat >$folder/bin/emulated <<END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L "$PWD/$folder/aarch64-conda-linux-gnu/sysroot" \\
  -E LD_LIBRARY_PATH="$PWD/$folder/lib" -0 "\$0" "$PWD/$folder/bin/python$version" "\$@"
END
chmod +x $folder/bin/emulated
$folder/bin/emulated -m pytest "${tests[@]}" "$@"
