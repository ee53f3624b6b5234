from tests.approximation.conftest import clock, single_threaded  # noqa: F401
