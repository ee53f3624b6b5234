"""Estimators for tables of numbers, categories and dates, with no settings to tune.

A fit passes through the modules in this order:

1. `columns`, `text` and `zones` read each column as numbers, times or categories.
2. `rows` merges equal rows, `copies` finds those that belong in one fold, and `folds` deals them out.
3. `encoding` turns the columns into the networks' inputs, by `features`, `times` and `target_encoding`.
4. `ensemble` trains the networks of the `recipe` on the `task`, and `blend` averages them.
5. `classifier` calibrates probabilities, or `regressor` and `intervals` calibrate intervals.
6. `importances` measures how much the model relies on each column, and `entities` how new ones would fare.
7. `advice` words the warnings.

`model` holds the result, which `summary` and `explanations` describe, and `privacy` limits what it keeps of
the table. `names` and `levels` match a later table to it. `saving` declares its file from the kinds of field
in `fields`, and `settings` adds the estimator's arguments.
"""
