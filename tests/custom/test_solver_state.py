"""Solvers that users write."""

import dataclasses
import pickle

import pytest
from numpy.testing import assert_array_equal

import anymlp
from tests.support import parameters


@dataclasses.dataclass
class Factored(anymlp.GradientSolver):
    """Keeps a mean square for each row and each column of a parameter, as Adafactor does."""

    rate: float = 0.01
    betas: tuple = (0.9, 0.8)

    def init(self, xp, spec, parameter):
        return xp.zeros_like(parameter[..., :1]), xp.zeros_like(parameter[..., 0, :])

    def update(self, xp, spec, gradient, state, scalars):
        rows = self.betas[0] * state[0] + xp.mean(gradient**2, axis=-1, keepdims=True)
        columns = self.betas[1] * state[1] + xp.mean(gradient**2, axis=-2)
        return -scalars["rate"] * gradient / (xp.sqrt(rows + columns[..., None, :]) + 1e-8), (rows, columns)


@pytest.mark.parametrize("members", [None, 2, 3])
def test_tuple_settings_and_state_of_any_shape_train_save_and_resume(fast_setup, linear, tmp_path, members):
    def fit(net, epochs, **options):
        held_out = {"validation": 0.3, "patience": 9}
        return fast_setup.fit(net, *linear[:2], solver=Factored(), epochs=epochs, **held_out, **options)

    whole, parted, resumed = (fast_setup.net([3, 4, 1], members=members) for _ in range(3))
    history = fit(whole, 4)
    assert history.loss[-1] < history.loss[0]
    fit(parted, 2, checkpoint=tmp_path / "run")
    assert fit(resumed, 4, checkpoint=tmp_path / "run").loss == history.loss
    parted.save(tmp_path / "net")
    loaded = pickle.loads(pickle.dumps(anymlp.load(tmp_path / "net", fast_setup.backend)))
    fit(loaded, 2)
    assert_array_equal(parameters(loaded), parameters(whole))
