"""A network's `predict` in other languages."""
