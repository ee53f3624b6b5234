"""How the rows of each global batch fall to the ranks."""

from collections.abc import Sequence


def rows_taken(counts: Sequence[int], rank: int, done: int) -> int:
    """How many of its rows a rank has given when the whole team has given `done`.

    Each rank takes its share, rounded down, of what the ranks before it have left. So the shares add up to
    `done`, never shrink, and end at each rank's count.
    """
    total = sum(counts)
    for count in counts[:rank]:
        done, total = done - done * count // total, total - count
    return done * counts[rank] // total
