"""Runs commands in the checkout's own virtual environment, which it sets up first."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_FOLDER = ROOT / ".venv"
_PYTHON = _FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(extras: str, *commands: list[str]) -> None:
    """Install anymlp with these extras, and give each command to Python. Exit at the first failure."""
    if not _PYTHON.exists():
        venv.create(_FOLDER, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".[{extras}]"]
    for command in (install, *commands):
        print("python", *command, flush=True)
        if status := subprocess.call([_PYTHON, *command], cwd=ROOT):
            sys.exit(status)
