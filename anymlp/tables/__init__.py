"""Estimators for tables of numbers, categories and dates, with no settings to tune.

A fit passes through the modules in this order:

1. `columns` and `text` read each column as numbers, times or categories.
2. `rows`, `entities` and `folds` find related rows, and keep them in one fold.
3. `encoding` and `features` turn the columns into the networks' inputs, which `task` stores.
4. `ensemble` trains the networks of the `recipe`, and `blend` averages them.
5. `classifier` calibrates probabilities, or `regressor` and `intervals` calibrate intervals.
6. `importances` measures how much the model relies on each column.

`model` holds the result, and `privacy` limits what it keeps of the table. `saving` declares its file from the
kinds of field in `fields`, and `settings` adds the estimator's arguments.
"""
