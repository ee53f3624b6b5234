import ast
import re

import anymlp
from anymlp import toolkit
from tests.support import ROOT, run_python

# Each part may import only those after it.
LAYERS = [
    "__init__",
    "torch",
    "loading",
    "sklearn",
    "tables",
    "estimators",
    "equations",
    "approximation",
    "surrogates",
    "toolkit",
    "network",
    "training",
    "export",
    "files",
    "inference",
    "parameters",
    "state",
    "engines",
    "data",
    "custom",
    "solvers",
    "formulas",
    "compiler",
    "distributed",
    "backends",
]
LAYERS += ["budget", "threads", "cores", "cgroups", "trees", "schemas", "arguments", "version"]


def test_importing_loads_nothing_heavy():
    loaded = run_python("import sys, anymlp; print(*sys.modules)").split()
    assert "anymlp.network" in loaded
    assert not {"llvmlite", "tqdm", "cupy", "torch", "jax", "sklearn", "scipy", "pandas"} & set(loaded)


def imported_parts(path):
    package = path.relative_to(ROOT / "anymlp").parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level == len(package) + 1:
            yield from [node.module.split(".")[0]] if node.module else [name.name for name in node.names]


def test_imports_run_down_the_layers():
    for path in (ROOT / "anymlp").rglob("*.py"):
        part = path.relative_to(ROOT / "anymlp").parts[0].removesuffix(".py")
        assert set(imported_parts(path)) <= set(LAYERS[LAYERS.index(part) + 1 :]), path


def test_the_applications_use_only_public_names_and_the_toolkit():
    applications = LAYERS[LAYERS.index("sklearn") : LAYERS.index("toolkit")]
    used, private = set(), {name for name in dir(anymlp.MLP([1, 1])) if re.match("_[a-z]", name)}
    for path in (path for part in applications for path in (ROOT / "anymlp" / part).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                assert not any(each.name.startswith("anymlp") for each in node.names), path
            elif isinstance(node, ast.Attribute):
                assert not (node.attr in private and "net" in ast.unparse(node.value).lower()), path
            elif isinstance(node, ast.ImportFrom) and (node.level > 1 or "anymlp" in (node.module or "")):
                names = {each.name for each in node.names}
                if node.module == "toolkit":
                    used |= names
                elif (node.module or min(names)).split(".")[0] not in applications:
                    assert names <= set(anymlp.__all__), path
    assert used == set(toolkit.__all__)
