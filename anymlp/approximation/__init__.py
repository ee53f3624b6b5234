"""Finds a network that is within a tolerance of a function on a box."""

from .rounds import Approximation, approximate

__all__ = ["Approximation", "approximate"]
