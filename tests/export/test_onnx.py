import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp.formulas.activations import ACTIVATIONS
from anymlp.formulas.scaling import Scale, Scaling

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def check(net, X, path, **options):
    net.to_onnx(path, **options)
    onnx.checker.check_model(str(path), full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows in (X, X[:1]):
        assert_allclose(
            session.run(["y"], {"X": rows})[0], net.predict(rows, engine="array"), rtol=1e-5, atol=1e-5
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [*ACTIVATIONS, "softmax", "exp"])
def test_every_activation_and_output(tmp_path, linear, name, dtype):
    X = (linear[0] * [1, 10, 0.1] + 3).astype(dtype)
    net = anymlp.MLP(
        [3, 8, 3], activation=name if name in ACTIVATIONS else "tanh", output=name, dtype=dtype, seed=0
    )
    net.fit(X, np.eye(3)[linear[2]], epochs=2, engine="array")
    check(net, X, tmp_path / "model.onnx")


@pytest.mark.parametrize("sizes", [[1, 1], [3, 4, 1], [3, 4, 2]])
@pytest.mark.parametrize("members", [1, 3])
def test_members_export_their_average(tmp_path, linear, sizes, members):
    check(
        anymlp.MLP(sizes, members=members),
        linear[0][:, : sizes[0]].astype(np.float32),
        tmp_path / "model.onnx",
    )


def test_large_offsets_take_and_give_float64(tmp_path, linear, backend):
    X, net = linear[0] + 1.7e9, backend.net([3, 8, 1], dtype="float32")
    net.fit(X, linear[1] + 1e6, epochs=1)
    check(net, X, tmp_path / "model.onnx")
    check(net, X.astype(np.float32), tmp_path / "model.onnx", input_dtype="float32")


def test_a_users_activation_is_exported_too(tmp_path, linear):
    def value(xp, z):
        gate = xp.where((z > 0) & (z != 1), xp.expm1(-xp.abs(z)), xp.hypot(z, xp.ones_like(z)))
        return xp.copysign(gate, z) + xp.trunc(z[..., ::-1]) - xp.mean(z, axis=-1, keepdims=True)

    net = anymlp.MLP(
        [3, 5, 2], activation=anymlp.Activation("odd", value, lambda xp, z, a: a, exact=False), seed=0
    )
    check(net, linear[0].astype(np.float32), tmp_path / "model.onnx")


def test_what_onnx_lacks_is_named(tmp_path):
    angle = anymlp.Activation("angle", lambda xp, z: xp.atan2(z, z * z))
    with pytest.raises(ValueError, match="ONNX has no atan2"):
        anymlp.MLP([3, 5, 2], activation=angle).to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def dtypes_in(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    found = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    found |= {tensor.data_type for tensor in graph.initializer}
    return {onnx.helper.tensor_dtype_to_np_dtype(kind).name for kind in found}


@pytest.mark.filterwarnings("ignore::anymlp.DivergenceWarning")  # a barely trained member may be left out
@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("output", ["identity", "exp", "sigmoid"])
def test_a_float32_network_has_no_float64(tmp_path, linear, output, members):
    X = (linear[0] * [1, 1e-3, 1e9] + [700, 0.7, 0]).astype(np.float32)  # nearly the largest offsets that fit
    net = anymlp.MLP([3, 8, 1], output=output, members=members, seed=0)
    net.fit(X, 1 / (1 + np.exp(linear[1])), epochs=2, engine="array")
    net.to_onnx(tmp_path / "model.onnx")
    assert "float64" not in dtypes_in(tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["y"], {"X": X})
    assert_allclose(found, net.predict(X, engine="array"), rtol=1e-6, atol=3e-7)


@pytest.mark.parametrize(
    ("inputs", "targets", "needs_float64"),
    [
        ([[101325.3, 0.1], [np.inf, 2]], [[0], [1e-9]], False),  # a column that was constant, tiny targets
        ([[1e4, 0], [1, 1]], [[0], [1]], True),
        ([[0, 0], [1, 1]], [[1e4], [1]], True),
        ([[0, 0], [1e39, 1]], [[0], [1]], True),
    ],
)
def test_float64_is_kept_only_for_the_scales_that_need_it(tmp_path, linear, inputs, targets, needs_float64):
    scaling = Scaling(*(Scale(*np.array(rows, float)[:, None]) for rows in (inputs, targets)))
    net = anymlp.MLP([2, 8, 1], seed=0)
    net._model.state = net._model.state._replace(scaling=scaling)
    X = (linear[0][:, :2] * np.minimum(inputs[1], 1e37) + inputs[0]).astype(np.float32)
    net.to_onnx(tmp_path / "model.onnx", input_dtype="float32")
    assert ("float64" in dtypes_in(tmp_path / "model.onnx")) == needs_float64
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["y"], {"X": X})
    assert_allclose(found, net.predict(X, engine="array"), rtol=0, atol=2e-6 * targets[1][0])
