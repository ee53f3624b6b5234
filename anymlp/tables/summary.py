"""Describes a fitted table model in words."""

import numpy as np

from .columns import CATEGORIES, EMPTY, TIMES, ZONED_TIMES
from .encoding import ColumnEncoder
from .model import TableModel
from .times import CALENDAR


def summary(model: TableModel) -> str:
    """Say how each column was read, how the folds were made, and what the out-of-fold scores are."""
    columns, (importances, scores, folds) = model.encoding.columns, model.assessment
    names = ["Column", *(model.encoding.names or map(str, range(len(columns))))]
    shares = ["" if np.isnan(each) else f"{each:.0%}" for each in np.full(len(columns), importances, float)]
    table = zip(names, ["Importance", *shares], ["Read as", *map(_reading, columns)], strict=True)
    width, listed = max(map(len, names)), ", ".join(f"{name} {score:.4g}" for name, score in scores.items())
    lines = [f"{name:{width}}  {share:>10}  {reading}" for name, share, reading in table]
    lines += ["", f"Folds: {folds or 'not recorded'}", f"Out of fold: {listed or 'no score'}"]
    return "\n".join(lines)


def _reading(column: ColumnEncoder) -> str:
    if column.kind == EMPTY:
        return f"unused: {column.why_unused or 'the reason was not recorded'}"
    if column.kind == CATEGORIES:
        return f"categories, {len(column.levels):,} levels"
    if column.kind not in (TIMES, ZONED_TIMES):
        return column.kind
    zone = f" in the zone {column.zone or 'of each'}" * (column.kind == ZONED_TIMES)
    parts = [name for name, numeric in zip(CALENDAR, column.numerics, strict=True) if len(numeric.edges)]
    return f"times{zone}: {', '.join(parts)}"
