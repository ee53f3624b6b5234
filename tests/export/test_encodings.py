"""Networks with tables, exported to C and to ONNX."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from anymlp import HashGrid
from tests.export.support import call, dtype_of, load
from tests.formulas.test_encodings import IDS, rows_for, small_grid, small_net


def by_c(net, X, folder):
    net.to_c(path := folder / "model.c")
    return call(load(path).model, X, 2, dtype_of(path))


def by_onnx(net, X, folder):
    runtime = pytest.importorskip("onnxruntime")
    net.to_onnx(path := folder / "model.onnx")
    return runtime.InferenceSession(path).run(None, {"X": X.astype(net.dtype)})[0]


OVERFLOWING = HashGrid(1, 2, 2**13, 2**19, 2**19, [(-2, 3)] * 2)  # its indices wrap round in int32


@pytest.mark.parametrize("run", [by_c, by_onnx])
@pytest.mark.parametrize(
    ("encoding", "members", "dtype"),
    [
        (IDS, None, "float32"),
        (IDS, 3, "float64"),
        (small_grid(3), 2, "float32"),
        (OVERFLOWING, None, "float64"),
    ],
)
def test_an_export_predicts_as_the_network_does(tmp_path, capfd, run, encoding, members, dtype):
    net, X = small_net(encoding, members=members, dtype=dtype), rows_for(encoding)
    X[0, 0], X[1, 0] = np.nan, 1e30
    expected = net.predict(X, check_finite=False, engine="array")
    assert np.isnan(expected[0]).all()
    assert_allclose(run(net, X, tmp_path), expected, atol=1e-5 if dtype == "float32" else 1e-9)
    assert "initializer" not in capfd.readouterr().err  # ONNX Runtime warns of unused constants
