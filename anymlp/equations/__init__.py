"""Differential equations, solved by fitting a network to their residuals."""

from .equation import Equation, Unknown
from .solving import Solution, solve

__all__ = ["Equation", "Solution", "Unknown", "solve"]
