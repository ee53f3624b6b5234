#!/usr/bin/env bash
# Runs the README's two commands on the newest supported Python, and the demo on free-threaded Python too.
# Arguments go to check.py.
source "$(dirname "$0")/tools.sh"

conda_create .venv-newest-python python=3.15
conda_create .venv-free-threaded-python python-freethreading=3.14

ANYMLP_VENV=.venv-free-threaded .venv-free-threaded-python/bin/python ci/demo.py
export ANYMLP_VENV=.venv-newest
.venv-newest-python/bin/python ci/demo.py
.venv-newest-python/bin/python ci/check.py "$@"
