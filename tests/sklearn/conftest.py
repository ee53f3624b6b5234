import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "sklearn":  # most of these tests train for a fixed, short time
            item.add_marker(pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"))
