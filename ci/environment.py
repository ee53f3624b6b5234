"""Runs commands in the checkout's own virtual environment, which it sets up first."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Without a wheel, safetensors would need Rust. For free-threaded Python, pip then takes a pre-release's.
INSTALL = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--only-binary", "safetensors"]
_FOLDER = ROOT / os.environ.get("ANYMLP_VENV", ".venv")
_PYTHON = _FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(extras: str, *commands: list[str]) -> None:
    """Install anymlp with these extras, and give each command to Python. Exit at the first failure."""
    if not _PYTHON.exists():
        venv.create(_FOLDER, with_pip=True)
    for command in ([*INSTALL, "--editable", f".[{extras}]"], *commands):
        python(*command)


def python(*arguments: str, **variables: str) -> None:
    """Run the environment's Python with these further environment variables. Exit if it fails."""
    print("python", *arguments, flush=True)
    if status := subprocess.call([_PYTHON, *arguments], cwd=ROOT, env=os.environ | variables):
        sys.exit(status)
