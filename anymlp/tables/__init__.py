"""Estimators for tables of numbers, categories and dates, with no settings to tune.

A fit passes through the modules in this order:

1. `columns` and `text` read each column as numbers, times or categories.
2. `rows`, `entities` and `folds` find related rows, and keep them in one fold.
3. `encoding` and `features` turn the columns into the networks' inputs, which `storage` holds.
4. `ensemble` trains the networks of the `recipe` on the `task`, and `model` blends them.
5. `classifier` calibrates probabilities, or `regressor` and `intervals` calibrate intervals.
6. `importances` measures what each column is worth.

`prediction` runs the fitted networks. `privacy` limits what a model keeps of its table.
`saving`, `settings` and `migration` are its file format.
"""
