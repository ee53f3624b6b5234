from tests.approximation.conftest import clock  # noqa: F401
