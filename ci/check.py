"""Installs what is needed, then runs ruff, mypy, the docs build and the tests. Arguments go to pytest.

The tests of PyTorch and JAX are skipped without them. `--require torch --require jax` installs both.
"""

import argparse
import sys

from environment import run

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--require", action="append", default=[])
required = parser.parse_known_args()[0].require

run(
    ",".join(
        [
            "test",
            "test-nvrtc",
            "lint",
            "docs",
            *(f"test-{name}" for name in ("jax", "torch") if name in required),
        ]
    ),
    ["-m", "ruff", "check"],
    ["-m", "ruff", "format", "--check"],
    ["-m", "mypy"],
    ["-m", "mkdocs", "build", "--strict"],
    ["-m", "pytest", "-n", "auto", "--maxprocesses", "4", *sys.argv[1:]],
)
