"""Runs the tests that lean on each dependency with its oldest allowed release. Arguments go to pytest.

Those releases have wheels for the oldest supported Python, so run it with that one.
"""

import re
import sys
import tempfile
import tomllib

from environment import INSTALL, ROOT, python, run

TESTS = [
    "tests/compiler/cpu/test_bfloat16.py",
    "tests/compiler/cpu/test_elementary.py",
    "tests/compiler/cpu/test_fallback.py",
    "tests/compiler/test_operations.py::test_elementwise_operations",
    "tests/compiler/test_operations.py::test_views_and_reductions",
    "tests/files/test_permissions.py",
    "tests/files/test_versions.py",
    "tests/tables/test_columns.py",
    "tests/sklearn/test_without_traps.py",
    "tests/test_dependencies.py",
    "tests/test_network.py",
    "tests/test_threads.py",
]


def pins() -> list[str]:
    """The core's and the `sklearn` extra's requirements, each pinned to its lower bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    found = []
    for requirement in (*project["dependencies"], *project["optional-dependencies"]["sklearn"]):
        pin, count = re.subn(r"^([\w.-]+)>=([\d.]+)[^;]*", r"\1==\2", requirement)
        if not count:
            raise ValueError(f"{requirement} needs a lower bound, as name>=version")
        found.append(pin)
    return found


if __name__ == "__main__":
    # The old releases go in front of the environment's own, which spares a second copy of PyTorch.
    with tempfile.TemporaryDirectory() as folder:
        run("test,test-torch", [*INSTALL, "--no-warn-conflicts", "--target", folder, *pins()])
        # JAX's own bounds are higher than anymlp's.
        python(
            "-m", "pytest", "--require", "torch", "-k", "not jax", *TESTS, *sys.argv[1:], PYTHONPATH=folder
        )
