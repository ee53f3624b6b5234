"""Installs what is needed, then trains on scikit-learn's handwritten digits."""

from environment import run

run("sklearn", ["examples/digits.py"])
