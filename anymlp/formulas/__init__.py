"""The mathematics, once: pure functions of an Array API namespace `xp`. See docs/mathematics.md.

Each example is a row, and each formula uses only the last two axes.
"""
