"""Estimators for tables as they come.

columns (reading) -> encoding (features) -> stages (training) -> classifier, regressor
"""
