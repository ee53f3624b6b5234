"""Installs what is needed, then runs ruff, mypy and the tests. Arguments go to pytest."""

import sys

from environment import run

run(
    "test,lint",
    ["-m", "ruff", "check"],
    ["-m", "ruff", "format", "--check"],
    ["-m", "mypy"],
    ["-m", "pytest", "-n", "auto", "--maxprocesses", "4", *sys.argv[1:]],
)
