"""Compiles exported C, and calls it."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def cc(*arguments, compiler="cc", standard="c99"):
    if not shutil.which(compiler):
        pytest.skip(f"needs the compiler {compiler}")
    command = [compiler, f"-std={standard}", *STRICT, "-O2", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def load(*paths, language="c"):
    library = paths[0].with_suffix(".so")
    options = {"compiler": "c++", "standard": "c++17"} if language == "c++" else {}
    cc("-shared", "-fPIC", "-x", language, *paths, "-o", library, "-lm", **options)
    return ctypes.CDLL(str(library))


def dtype_of(path):
    return {"float": "float32", "double": "float64"}[re.search(r"\(const (\w+) \*x", path.read_text())[1]]


def call(function, X, outputs, dtype):
    """Row by row. A last column shows whether the function writes past its outputs."""
    X, found = np.ascontiguousarray(X, dtype), np.full((len(X), outputs + 1), 7, dtype)
    for x, y in zip(X, found, strict=True):
        function(x.ctypes, y.ctypes)
    assert (found[:, -1] == 7).all()
    return found[:, :-1]
