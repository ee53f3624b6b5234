"""`periodic=`, `start=`, and the results of earlier releases."""

import pickle

import numpy as np
import pytest

import anymlp
from anymlp import Equation, solve
from anymlp.equations import search
from tests.equations.conftest import DECAY, assert_solved, value
from tests.support import ROOT

FORCED = [Equation(lambda xp, u, t: u.d(t) + u.value - xp.cos(t), [(1, 1 + 2 * np.pi)])]


def forced(t):
    return (np.cos(t) + np.sin(t)) / 2


def test_a_wave_travels_round_a_ring():
    box = [(0, 1), (0, 0.5)]
    equations = [
        Equation(lambda xp, u, t, x: u.d(t) + u.d(x) / 2, box),
        Equation(lambda xp, u, t, x: u.value - xp.sin(4 * xp.pi * x), [0, box[1]]),
    ]
    result = solve(equations, periodic=[1], tolerance=1e-5)
    assert_solved(result, 1e-4, lambda t, x: np.sin(4 * np.pi * (x - t / 2)), *box)


def test_a_periodic_solution_repeats_after_saving_and_export(tmp_path):
    result, t = solve(FORCED, periodic=[0]), np.linspace(-20, 20, 50)[:, None]
    assert_solved(result, 1e-8, forced, (-20, 20))
    result.network.save(tmp_path / "u")
    np.testing.assert_array_equal(anymlp.load(tmp_path / "u").predict(t), result.network.predict(t))
    runtime = pytest.importorskip("onnxruntime")
    result.network.to_onnx(tmp_path / "u.onnx")
    session = runtime.InferenceSession(tmp_path / "u.onnx")
    np.testing.assert_allclose(session.run(None, {"X": t})[0], forced(t), atol=1e-8)


def test_a_deep_network_is_periodic_too_and_goes_on_from_its_start(monkeypatch):
    def no_fixed_layers(rounds, start):
        return start
        yield

    monkeypatch.setattr(search, "_fixed_layers", no_fixed_layers)
    rough = solve(FORCED, periodic=[0], tolerance=1e-2)
    monkeypatch.undo()
    result = solve(FORCED, periodic=[0], tolerance=1e-5, start=rough)
    assert len(result.network.sizes) == 7
    assert_solved(result, 1e-4, forced, (-20, 20))


def test_a_start_is_kept_if_there_is_no_time():
    earlier = solve(DECAY)
    result = solve(DECAY, start=earlier, time_limit=1e-9)
    np.testing.assert_allclose(result.network.predict([[1.0]]), np.exp(-1), rtol=1e-8)


def test_a_start_picks_one_of_two_solutions():
    """Bratu's equation has a low and a high one, here with the peaks 0.1405 and 4.0915."""
    bratu = [Equation(lambda xp, u, x: u.d(x, x) + xp.exp(u.value), [(0, 1)]), value(0, [0]), value(0, [1])]
    guess = solve([Equation(lambda xp, u, x: u.value - 4 * xp.sin(xp.pi * x), [(0, 1)])])
    peaks = [solve(bratu, start=start).network.predict([[0.5]]).item() for start in (None, guess)]
    assert peaks == pytest.approx([0.1405, 4.0915], abs=1e-4)


def test_a_start_may_have_another_box_but_not_other_outputs():
    earlier = solve(DECAY)
    longer = [Equation(lambda xp, u, t: u.d(t) + u.value, [(0, 3)]), DECAY[1]]
    assert_solved(solve(longer, start=earlier), 1e-7, lambda t: np.exp(-t), (0, 3))
    with pytest.raises(ValueError, match="start has 1 inputs and 1 outputs"):
        solve([value(0, [(0, 1)], output) for output in (0, 1)], outputs=2, start=earlier)
    with pytest.raises(TypeError, match="earlier result"):
        solve(DECAY, start=earlier.network)


@pytest.mark.parametrize("version", [3, 6])
def test_an_earlier_releases_result_has_no_estimate_and_can_be_a_start(version):
    old = pickle.loads((ROOT / f"tests/files/version-{version}/objects.pickle").read_bytes())["solution"]
    assert (old.stop_reason, old.converged, old.error, old.coefficient_errors) == (
        "tolerance",
        False,
        (np.inf,),
        {},
    )
    growth = [Equation(lambda xp, u, t: u.d(t) - u.value, [(0, 1)]), DECAY[1]]
    assert_solved(solve(growth, start=old), 1e-7, np.exp, (0, 1))
