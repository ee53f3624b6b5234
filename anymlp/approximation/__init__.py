"""Adaptive function fitting: finds a network that is within a tolerance of a function on a box."""

from .rounds import Approximation, Round, approximate

__all__ = ["Approximation", "Round", "approximate"]
