"""Adaptive function fitting: finds a network that is within a tolerance of a function on a box."""

from .box import Log
from .rounds import Approximation, Round
from .search import approximate

__all__ = ["Approximation", "Log", "Round", "approximate"]
