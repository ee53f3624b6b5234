"""The `setup` fixture runs a test on every backend, and on each engine that the backend has."""

import collections
import contextlib
import importlib.util
import os
import sys
from unittest import mock

import numpy as np
import pytest

import anymlp
from anymlp import backends
from tests.support import Setup

os.environ.setdefault("JAX_ENABLE_X64", "1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # it compiles each operation for each shape
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # on a GPU it would take most of the memory from CuPy
# For xdist's workers: idle threads that spin would take a core from another worker.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

with contextlib.suppress(ModuleNotFoundError):
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")

BACKENDS = ["numpy", "strict", "cupy", "torch", "jax"]
SETUPS = [("numpy", "compiled"), ("cupy", "compiled"), *((name, "array") for name in BACKENDS)]


def pytest_addoption(parser):
    parser.addoption(
        "--require", action="append", default=[], choices=BACKENDS, help="fail if this backend is missing"
    )
    parser.addoption(
        "--skip-missing", action="store_true", help="skip tests whose packages are not installed"
    )
    parser.addoption("--all-jax", action="store_true", help="run each case of each test on JAX too")
    parser.addoption("--seed", type=int, default=0, help="seeds the draws for which a test gives no seed")


def pytest_configure(config):
    config.pluginmanager.register(Seeded(config.getoption("seed")))
    if config.getoption("skip_missing"):
        config.pluginmanager.register(SkipMissing())


class Seeded:
    """Makes `seed=None`, `random_state=None` and PyTorch draw the same numbers in each run of a test."""

    def __init__(self, seed):
        self.seed = seed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        np.random.seed(self.seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(self.seed)
        default_rng, seeds = np.random.default_rng, np.random.SeedSequence(self.seed)

        def seeded_rng(seed=None):
            return default_rng(seeds.spawn(1)[0] if seed is None else seed)

        with mock.patch.object(np.random, "default_rng", seeded_rng):
            return (yield)

    pytest_runtest_setup = pytest_runtest_call  # not a fixture: those of a whole module would come before it


class SkipMissing:
    """Skips the files and the tests that import a package which is not installed."""

    @staticmethod
    def skip_unless_ours(error):
        while error and not isinstance(error, ModuleNotFoundError):
            error = error.__cause__
        if error and not (error.name or "anymlp").startswith(("anymlp", "tests")):
            pytest.skip(f"needs {error.name}", allow_module_level=True)

    def pytest_pycollect_makemodule(self, module_path, parent):
        skip_unless_ours = self.skip_unless_ours

        class Module(pytest.Module):
            def collect(self):
                try:
                    return super().collect()
                except self.CollectError as error:
                    skip_unless_ours(error)
                    raise

        return Module.from_parent(parent, path=module_path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except ImportError as error:
            self.skip_unless_ours(error)
            raise

    pytest_runtest_setup = pytest_runtest_call


def pytest_collection_modifyitems(config, items):
    """JAX takes longer than all other backends together, so it runs every fifth case of each test."""
    seen = collections.Counter()

    def is_left_out(item):
        values = item.callspec.params if hasattr(item, "callspec") else {}
        if values.get("setup") != ("jax", "array") and values.get("backend") != "jax":
            return False
        seen[item.function] += 1
        return seen[item.function] % 5 != 1

    if not config.getoption("all_jax"):
        items[:] = [item for item in items if not is_left_out(item)]


def make_setup(config, name, engine):
    if name == "strict":
        import array_api_strict

        return Setup(array_api_strict, array_api_strict.Device("device1"), engine)
    try:
        if not importlib.util.find_spec(name):
            raise anymlp.BackendUnavailable(f"{name} is not installed")
        backends.find(name)
    except anymlp.BackendUnavailable as error:
        missing = pytest.fail if name in config.getoption("require") else pytest.skip
        missing("needs CuPy and an NVIDIA GPU" if name == "cupy" else str(error))
    return Setup(name, None, engine)


@pytest.fixture(params=SETUPS, ids="-".join)
def setup(request):
    return make_setup(request.config, *request.param)


@pytest.fixture(params=[s for s in SETUPS if s[0] in ("numpy", "cupy")], ids="-".join)
def fast_setup(request):
    """For tests of thousands of steps, which the other backends take minutes over."""
    return make_setup(request.config, *request.param)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """For what has no engine to choose."""
    return make_setup(request.config, request.param, "array")


@pytest.fixture
def cupy(request):
    make_setup(request.config, "cupy", "compiled")
    return importlib.import_module("cupy")


@pytest.fixture
def linear():
    """60 rows of 3 normal inputs, a linear target, and that target cut into three classes."""
    X = np.random.default_rng(0).standard_normal((60, 3))
    y = X @ [1, -2, 0.5]
    return X, y, np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))
