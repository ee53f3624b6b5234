"""Runs the examples of each page and docstring and the scripts in examples/, and checks the API reference."""

import doctest
import gzip
import importlib.util
import inspect
import re
import runpy
import sys

import numpy as np
import pandas as pd
import pytest

import anymlp
import anymlp.sklearn
from tests.support import ROOT, import_skl2onnx

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
# Found by their text, since importing every module would need every optional dependency.
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "anymlp").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]
HAS_TORCH = bool(importlib.util.find_spec("torch"))
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (anymlp, anymlp.sklearn, *([anymlp.torch] if HAS_TORCH else []))
    for name in package.__all__
}


def examples(page, mark=""):
    return re.findall(f"```python{mark}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in examples(page):
        if "from skl2onnx" in code:
            import_skl2onnx()
        if "import torch" not in code or HAS_TORCH:
            exec(compile(code, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_the_docstrings_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, tests = doctest.DocTestRunner(verbose=False), doctest.DocTestFinder()
    for test in tests.find(pytest.importorskip(module, exc_type=ModuleNotFoundError)):
        runner.run(test)
    assert runner.tries
    assert not runner.failures


def test_the_reference_lists_each_public_name_once():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    assert sorted(re.findall(r"^::: (\S+)", text, re.MULTILINE)) == sorted({*PUBLIC, "anymlp.torch.Module"})


def numpydoc_entries(thing, *sections):
    """The names that these sections of its docstring describe."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}$", inspect.getdoc(thing) or "", flags=re.MULTILINE)
    text = "".join(body for title, body in zip(parts[::2], parts[1::2], strict=True) if title in sections)
    heads = re.findall(r"^([*\w][*\w, ]*?)(?: :.*)?$", text, re.MULTILINE)
    return {name.strip(" *") for head in heads for name in head.split(",")}


def callables(name):
    """A public function, or a public class and the public methods that anymlp gives it."""
    yield name, PUBLIC[name]
    if inspect.isclass(PUBLIC[name]):
        for member, method in inspect.getmembers(PUBLIC[name], inspect.isroutine):
            if not member.startswith("_") and (getattr(method, "__module__", "") or "").startswith("anymlp"):
                yield f"{name}.{member}", method


def parameters(thing):
    # A class that only inherits a built-in constructor, as an exception may, has no signature.
    if inspect.isclass(thing) and not any(map(inspect.isfunction, (thing.__init__, thing.__new__))):
        return set()
    if getattr(thing, "_is_protocol", False):
        return set()
    return inspect.signature(thing).parameters.keys() - {"self"}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_parameter_is_in_its_docstring(name):
    faults = {}
    for path, thing in callables(name):
        taken, described = parameters(thing), numpydoc_entries(thing, "Parameters", "Other Parameters")
        fields = numpydoc_entries(thing, "Attributes")  # a result record lists its fields there
        faults[path, "has no docstring"] = not inspect.getdoc(thing)
        faults[path, "does not describe"] = taken - described - fields
        faults[path, "describes, but does not take"] = described - taken
    assert {fault: names for fault, names in faults.items() if names} == {}


@pytest.mark.parametrize("name", anymlp.sklearn.__all__)
def test_each_fitted_attribute_is_in_its_docstring(name, linear):
    X, _, labels = linear
    settings = {"members": 2, "time_limit": 1e-3} if "Tabular" in name else {"solver": "lbfgs", "tol": 1.0}
    model = getattr(anymlp.sklearn, name)(random_state=0, **settings)
    model.fit(pd.DataFrame(X, columns=[*"abc"]), labels)
    fitted = {each for each in dir(model) if each.endswith("_") and not each.startswith("_")}
    assert fitted == numpydoc_entries(type(model), "Attributes")


def accuracy(script, capsys):
    runpy.run_path(ROOT / "examples" / script, run_name="__main__")
    return float(re.search(r"accuracy (\S+)", capsys.readouterr().out)[1])


def test_digits(capsys):
    assert accuracy("digits.py", capsys) > 0.96


@pytest.mark.parametrize("options", [[], ["--bf16"]])
def test_fashion_mnist_reads_a_named_folder(tmp_path, capsys, monkeypatch, options):
    labels = np.arange(200, dtype=np.uint8) % 10
    images = (np.arange(784) % 10 == labels[:, None]).astype(np.uint8) * 255
    for part in ("train", "t10k"):
        for name, header, array in [("images-idx3", 16, images), ("labels-idx1", 8, labels)]:
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(bytes(header) + array.tobytes()))
    monkeypatch.setattr(sys, "argv", ["fashion_mnist.py", str(tmp_path), *options])
    assert accuracy("fashion_mnist.py", capsys) == 1


def test_the_grid_fits_the_photograph_and_draws_it(tmp_path, capsys):
    example = runpy.run_path(ROOT / "examples" / "photograph.py")
    example["draw"](example["main"](epochs=3), tmp_path / "picture.png")
    relu, *_, grid = map(float, re.findall(r"(\S+) dB", capsys.readouterr().out))
    assert grid > relu + 3


def test_normals_improve_the_distance_field():
    alone, with_normals = runpy.run_path(ROOT / "examples" / "distance_field.py")["main"](2000, 5).values()
    assert with_normals[1] < min(0.9 * alone[1], 10)
