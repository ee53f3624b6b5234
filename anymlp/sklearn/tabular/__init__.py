"""Estimators for tables as they come.

columns, text (reading) -> rows, entities, folds (which rows belong together) -> encoding, features (inputs)
-> stages (training) -> intervals -> classifier, regressor. `privacy` says what a model may keep, and
`saving` how it is written.
"""
