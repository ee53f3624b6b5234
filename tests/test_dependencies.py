"""What anymlp asks of other packages. `ci/bounds.py` runs this with their oldest allowed releases."""

import importlib
import re
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from packaging.requirements import Requirement

import anymlp
from anymlp.formulas.activations import ACTIVATIONS
from tests.conftest import make_setup
from tests.support import ROOT, Setup, parameters

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_trains_on_torch_as_on_numpy(request, linear, activation):
    X, _, labels = linear
    results = []
    for setup in (Setup("numpy", None, "array"), make_setup(request.config, "torch", "array")):
        net = setup.net([3, 8, 3], activation=activation, output="softmax")
        setup.fit(net, X, labels, epochs=2, dropout=0.1, validation=0.2)
        results.append(np.append(parameters(net), setup.predict(net, X)))
    assert_allclose(*results, atol=1e-10)


def test_tqdm_shows_the_bar(linear, capsys):
    anymlp.MLP([3, 1]).fit(*linear[:2], epochs=3, progress=True, engine="array")
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("platform", "machine", "python", "newest"),
    [
        ("darwin", "x86_64", "3.13", "0.45.1"),
        ("darwin", "x86_64", "3.14", None),
        ("darwin", "arm64", "3.13", "0.50.0"),
        ("linux", "x86_64", "3.14", "0.50.0"),
    ],
)
def test_an_intel_mac_asks_only_for_an_llvmlite_that_has_a_wheel(platform, machine, python, newest):
    system = {"sys_platform": platform, "platform_machine": machine, "python_version": python}
    asked = [
        max(each.specifier.filter(["0.43.0", "0.45.1", "0.46.0", "0.50.0"]))
        for each in map(Requirement, PROJECT["dependencies"])
        if each.name == "llvmlite" and (not each.marker or each.marker.evaluate(system))
    ]
    assert asked == [newest] * bool(newest)


def test_only_the_stable_interface_of_narwhals_is_used():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "anymlp").rglob("*.py"))
    assert set(re.findall(r"(?:from|import) narwhals\.(\w+)", source)) == {"stable"}


def test_ci_pins_each_lower_bound(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "ci")
    required = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["sklearn"]]
    pins = importlib.import_module("bounds").pins()
    for requirement, pin in zip(map(Requirement, required), map(Requirement, pins), strict=True):
        (lowest,) = (each.version for each in requirement.specifier if each.operator == ">=")
        assert (pin.name, pin.specifier, pin.marker) == (requirement.name, f"=={lowest}", requirement.marker)
