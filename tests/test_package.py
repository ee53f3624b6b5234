import ast

from tests.support import ROOT, run_python

# Each part may import only those after it.
LAYERS = [
    "__init__",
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
LAYERS += ["budget", "threads", "cgroups", "trees", "schemas", "arguments"]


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
