"""Adaptive function fitting: finds a network that is within a tolerance of a function on a box."""

from .approximating import approximate
from .box import Log
from .rounds import Approximation, Round

__all__ = ["Approximation", "Log", "Round", "approximate"]
