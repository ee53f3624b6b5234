"""`to_c`: the file compiles without a warning, and agrees with `predict`."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp.export.c_names import function_name
from anymlp.formulas.activations import ACTIVATIONS
from tests.export.support import call, cc, dtype_of, load


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.c"


def check(net, X, path, atol=None, **options):
    net.to_c(path, **options)
    found = call(load(path).model, X, net.sizes[-1], dtype_of(path))
    tolerance = 1e-5 if net.dtype == "float32" or found.dtype == "float32" else 1e-12
    expected = net.predict(X.astype(found.dtype), engine="array")
    assert_allclose(found, expected, rtol=0 if atol else tolerance, atol=atol or tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("output", ["identity", "sigmoid", "softmax", "exp"])
def test_every_activation_and_output(path, linear, output, dtype):
    X = linear[0] * [1, 10, 0.1] + 3
    net = anymlp.MLP(
        [3, *[9] * len(ACTIVATIONS), 3], activation=[*ACTIVATIONS], output=output, dtype=dtype, seed=0
    )
    net.fit(X, np.eye(3)[linear[2]], epochs=2, engine="array")
    check(net, X, path)
    assert dtype_of(path) == dtype


@pytest.mark.parametrize(("sizes", "members"), [([1, 1], 1), ([1, 1], 3), ([3, 40, 9, 2], 3)])
def test_members_export_their_average(path, linear, sizes, members):
    check(anymlp.MLP(sizes, members=members, seed=0), linear[0][:, : sizes[0]], path)


def test_any_backend_exports(path, linear, backend):
    net = anymlp.MLP([3, 8, 1], seed=0)
    net.fit(*linear[:2], epochs=1, engine="array")
    net.to_c(path)
    expected = path.read_text()
    net.to(backend.backend, backend.device).to_c(path)
    assert path.read_text() == expected


@pytest.mark.parametrize(("input_offset", "target_offset"), [(1.7e9, 0), (0, 1.7e9)])
def test_large_offsets_take_and_give_double(path, linear, input_offset, target_offset):
    X, net = linear[0] + input_offset, anymlp.MLP([3, 8, 1], seed=0)
    net.fit(X, linear[1] + target_offset, epochs=1, engine="array")
    check(net, X, path, atol=1e-5)
    assert (net.dtype, dtype_of(path)) == ("float32", "float64")


@pytest.mark.parametrize(("dtype", "input_dtype"), [("float32", "float64"), ("float64", "float32")])
def test_input_dtype_chooses_the_type(path, linear, dtype, input_dtype):
    net = anymlp.MLP([3, 8, 1], dtype=dtype, seed=0)
    net.fit(*linear[:2], epochs=1, engine="array")
    check(net, linear[0], path, input_dtype=input_dtype)
    assert dtype_of(path) == input_dtype


def test_a_column_that_was_constant_is_ignored(path, linear):
    net = anymlp.MLP([3, 8, 1], seed=0)
    net.fit(linear[0] * [1, 0, 1], linear[1], epochs=1, engine="array")
    check(net, linear[0], path)
    assert "INFINITY" in path.read_text()


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-ffinite-math-only"])
def test_fast_math_stops_the_build_with_advice_that_works(path, flag):
    anymlp.MLP([3, 8, 1]).to_c(path)
    with pytest.raises(AssertionError, match=r"error.*-fno-fast-math"):
        cc("-fsyntax-only", flag, path)
    cc("-fsyntax-only", flag, "-fno-fast-math", path)


def test_a_users_activation_is_exported_and_a_users_text_is_not(path, linear):
    def value(xp, z):
        return xp.atan2(z, xp.trunc(z[..., ::-1])) - xp.mean(z, axis=-1, keepdims=True)

    net = anymlp.MLP(
        [3, 5, 1], activation=anymlp.Activation("zebra */", value, lambda xp, z, a: a, exact=False), seed=0
    )
    net.fit(
        pd.DataFrame(linear[0], columns=["zebra1", "zebra2", "zebra3"]), linear[1], epochs=1, engine="array"
    )
    check(net, linear[0], path)
    assert "zebra" not in path.read_text()


def test_a_users_output_is_exported(path, linear):
    square = anymlp.Activation("square", lambda xp, z: z * z, lambda xp, z, a: 2 * z)
    check(anymlp.MLP([3, 5, 2], output=square, seed=0), linear[0], path)


@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("first", [anymlp.Fourier(8), anymlp.LayerNorm()], ids=repr)
def test_stacks_of_layers(path, linear, first, members):
    block = anymlp.Residual([anymlp.LayerNorm(), anymlp.Dense(9), anymlp.Activate("gelu")])
    layers = [first, anymlp.Dense(9), anymlp.Dropout(), block, anymlp.Dense(1)]
    X, net = linear[0] + 5, anymlp.MLP.from_layers(3, layers, members=members, seed=0)
    net.fit(X, linear[1], epochs=1, engine="array")
    check(net, X, path)


def test_a_failure_leaves_the_earlier_file(path):
    path.write_text("earlier")
    in_python = anymlp.Activation("step", lambda xp, z: z if xp.sum(z) > 0 else -z)
    with pytest.raises(ValueError, match=r"cannot be exported to C.*reads an array's values"):
        anymlp.MLP([3, 5, 2], activation=in_python).to_c(path)
    with pytest.raises(ValueError, match="reserved"):
        anymlp.MLP([3, 2]).to_c(path, name="exp")
    with pytest.raises(TypeError, match="name must be a string"):
        anymlp.MLP([3, 2]).to_c(path, name=None)
    assert [each.read_text() for each in path.parent.iterdir()] == ["earlier"]


@pytest.mark.parametrize("language", ["c", "c++"])
def test_files_link_together_whatever_their_names(tmp_path, linear, language):
    nets = {name: anymlp.MLP([3, 9, 3], seed=seed) for seed, name in enumerate(["x", "x_c0", "t0"])}
    for name, net in nets.items():
        net.to_c(tmp_path / f"{name}.c", name=name)
    library = load(*tmp_path.glob("*.c"), language=language)
    for name, net in nets.items():
        expected = net.predict(linear[0], engine="array")
        assert_allclose(call(library[name], linear[0], 3, "float32"), expected, atol=1e-5)


def test_it_may_write_over_its_input(path):
    net, row = anymlp.MLP([3, 3], seed=0), np.array([[1, 2, 3]], np.float32)
    net.to_c(path)
    expected = net.predict(row, engine="array")
    load(path).model(row.ctypes, row.ctypes)
    assert_allclose(row, expected, atol=1e-6)


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
def test_it_has_one_public_symbol_no_variables_and_needs_only_libm(path):
    anymlp.MLP([3, 9, 3], activation="softplus", output="softmax").to_c(path)
    cc("-c", "-fno-stack-protector", path, "-o", path.with_suffix(".o"))
    lines = subprocess.check_output(["nm", "-P", path.with_suffix(".o")], text=True).splitlines()
    symbols = {(name.lstrip("_"), kind) for name, kind, *_ in map(str.split, lines) if kind not in "rst"}
    assert symbols == {("model", "T"), ("log1pf", "U"), ("expf", "U")}


def stack_bytes(net, path):
    net.to_c(path)
    text = path.read_text()
    declared = 4 * sum(map(int, re.findall(r"float t\d+\[(\d+)\];", text)))
    assert f" {declared} bytes of stack" in text
    return declared


def test_the_stack_does_not_grow_with_depth_or_members(path):
    assert stack_bytes(anymlp.MLP([3, *[32] * 20, 1]), path) <= 2 * 32 * 4
    assert stack_bytes(anymlp.MLP([3, 32, 32, 1], members=20), path) <= (2 * 32 + 2 * 20) * 4


def test_a_large_stack_is_announced(path):
    with pytest.warns(UserWarning, match=r"needs 5\d\d KiB of stack") as caught:
        anymlp.MLP([1, 70_000, 1]).to_c(path)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("name", ["", "2x", "a-b", "a b", "é", "model\n", "f(void){}"])
def test_a_name_must_be_an_identifier(name):
    with pytest.raises(ValueError, match="must be a C identifier"):
        function_name(name)


def is_allowed(name):
    try:
        return function_name(name) == name
    except ValueError:
        return False


def test_names_that_are_taken_and_names_that_only_look_so():
    taken = "int class bool main exp y1 tanhf gamma NAN M_PI _x a__b float_t printf free time linux"
    assert not [*filter(is_allowed, taken.split())]
    assert all(map(is_allowed, ["model", "predict", "Exp", "y2", "torque", "stress", "logit", "cost", "f"]))


@pytest.mark.parametrize("standard", ["c99", "gnu11"])
def test_every_allowed_word_of_math_h_compiles(path, standard):
    head = "#include <math.h>\n#include <stdbool.h>\n"
    path.write_text(head)
    words = set(re.findall(r"\b[A-Za-z]\w*", cc("-E", "-P", "-dD", path, standard=standard)))
    assert {"exp", "INFINITY"} <= words
    path.write_text(head + "".join(f"void {w}(const float *, float *);\n" for w in filter(is_allowed, words)))
    cc("-fsyntax-only", path, standard=standard)
