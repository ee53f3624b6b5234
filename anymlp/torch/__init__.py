"""A network as a PyTorch module. This is the only part of anymlp that imports PyTorch."""

from .module import Module

__all__ = ["Module"]
