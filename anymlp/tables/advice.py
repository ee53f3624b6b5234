"""The warnings of a fit, about data that may be meant as it is, but that makes the model worse."""

from collections.abc import Iterator

import numpy as np

from .columns import CATEGORIES, column_label
from .encoding import Encoding
from .features import FloatArray
from .privacy import POOLED_ROWS
from .rows import FREE, TableRows

_GROSS = 10  # the worst 1% of the errors are gross if their squares sum to this many times the others' spread

ENTITIES = (
    "the columns {} repeat together, as if the rows were of {:,} entities, and new entities are predicted "
    "worse than known ones. oof_score_ and any intervals hold for new ones. To fit for new entities, pass "
    "their labels as groups=. To predict the same ones again, pass groups=range(len(X))"
)


def on_spellings(rows: TableRows, encoding: Encoding) -> Iterator[str]:
    """Name each used column that has levels which differ only in case."""
    for index, (column, encoder) in enumerate(zip(rows.columns, encoding.columns, strict=True)):
        levels = [level.casefold() for level in column.levels if level]
        if encoder.kind == CATEGORIES and len(set(levels)) < len(levels):
            fault = f"{column_label(rows.names, index)} has levels that differ only in case"
            yield f"{fault}, and they are kept apart. If they mean the same, convert the column to lower case"


def on_lists_taken_for_copies(rows: TableRows, encoding: Encoding) -> Iterator[str]:
    """Name each category that is unused though its levels recur often, because their rows are all copies."""
    for index, (column, encoder) in enumerate(zip(rows.columns, encoding.columns, strict=True)):
        if column.kind == CATEGORIES != encoder.kind and (rows.groups == FREE).all():
            counts = np.bincount(column.values, rows.weights)
            if np.count_nonzero(counts) > 1 and np.median(counts[counts > 0]) >= POOLED_ROWS:
                yield (
                    f"{column_label(rows.names, index)} is unused, because the rows of each of its levels "
                    "are copies. If they are separate events, such as sales, pass groups=range(len(X))"
                )


def on_gross_targets(rows: TableRows, predictions: FloatArray) -> Iterator[str]:
    """Name the row with the worst out-of-fold error, if a few such errors dwarf all the other targets."""
    squares = np.nan_to_num((rows.y - predictions) ** 2) * (rows.weights > 0)
    worst, others = np.split(np.argsort(-squares), [1 + len(squares) // 100])
    y = rows.y[others[rows.weights[others] > 0]]
    # A handful of targets can be alike by chance.
    if len(y) >= 2 * POOLED_ROWS and squares[worst].sum() > _GROSS * len(y) * y.var() > 0:
        yield (
            f"y has {rows.y[worst[0]]:g} in row {worst[0]}, so far out that it harms all predictions. "
            'If it is a total or a placeholder, drop such rows. If it is real, loss="huber" limits its pull'
        )
