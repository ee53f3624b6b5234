"""Runs the examples of each page in order, and the scripts in examples/."""

import gzip
import importlib.util
import re
import runpy
import sys

import numpy as np
import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, mark=""):
    return re.findall(f"```python{mark}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in examples(page):
        if "import torch" not in code or importlib.util.find_spec("torch"):
            exec(compile(code, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def accuracy(script, capsys):
    runpy.run_path(ROOT / "examples" / script, run_name="__main__")
    return float(re.search(r"accuracy (\S+)", capsys.readouterr().out)[1])


def test_digits(capsys):
    assert accuracy("digits.py", capsys) > 0.96


def test_fashion_mnist_reads_a_named_folder(tmp_path, capsys, monkeypatch):
    labels = np.arange(200, dtype=np.uint8) % 10
    images = (np.arange(784) % 10 == labels[:, None]).astype(np.uint8) * 255
    for part in ("train", "t10k"):
        for name, header, array in [("images-idx3", 16, images), ("labels-idx1", 8, labels)]:
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(bytes(header) + array.tobytes()))
    monkeypatch.setattr(sys, "argv", ["fashion_mnist.py", str(tmp_path)])
    assert accuracy("fashion_mnist.py", capsys) == 1
