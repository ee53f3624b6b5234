"""What a costly or fragile f needs: tolerances that suit it, few evaluations, and no lost work."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp

T = np.linspace(0, 1, 1001)


def predict(result, x):
    return result.network.predict(x, engine="array")


def recording(f, calls):
    def recorded(x):
        calls.append(x.copy())
        return f(x)

    return recorded


def test_each_output_has_its_tolerance():
    def f(x):
        return 1e3 * np.sin(3 * x), 1e-3 * np.cos(3 * x)

    result = anymlp.approximate(f, [(0, 1)], tolerance=np.array([1e-1, 1e-9]))
    errors = abs(predict(result, T) - np.transpose(f(T))).max(axis=0)
    assert (result.converged, result.tolerance) == (True, (1e-1, 1e-9))
    assert (errors < [1e-1, 1e-9]).all()
    assert errors[0] > 1e-9  # no work went into the first


@pytest.mark.parametrize(
    ("f", "absolute", "output"),
    [
        (lambda x: 1e-14 * np.exp(-10 / (x + 0.1)), 0, "exp"),
        (lambda x: -np.exp(9 * x), 0, "identity"),
        (lambda x: np.exp(9 * x) - 2, 1e-6 * np.expm1(9) / 2, "identity"),
    ],
    ids=["40 decades", "negative", "crosses 0"],
)
def test_a_relative_tolerance_holds_where_f_is_small(f, absolute, output):
    result = anymlp.approximate(f, [(0, 1)], relative_tolerance=1e-4)
    assert (result.converged, result.network.output) == (True, output)
    assert_allclose(result.tolerance, [absolute])
    assert_allclose(predict(result, T)[:, 0], f(T), rtol=1e-4, atol=absolute)


def test_an_easy_function_is_asked_little_if_it_has_a_budget():
    calls = []
    quick = anymlp.approximate(recording(np.sin, calls), [(0, 1)], tolerance=1e-2, max_evaluations=10**6)
    assert quick.converged
    assert quick.evaluations == len(np.unique(np.concatenate(calls))) == len(quick.samples[0]) < 320
    assert_array_equal(quick.samples[1], np.sin(quick.samples[0]))


def peak(x):
    return np.sin(x) + np.exp(-(((x - 1.234) / 0.004) ** 2))


def slowed(f, clock, seconds):
    def slow(*x):
        clock.now += seconds * len(x[0])
        return f(*x)

    return slow


def test_the_answer_does_not_depend_on_the_speed_of_f_or_of_the_machine(clock):
    quick = anymlp.approximate(peak, [(0, 5)], tolerance=1e-2)
    clock.tick = 1e-3
    slow = anymlp.approximate(slowed(peak, clock, 1e-3), [(0, 5)], tolerance=1e-2)
    assert (slow.converged, slow.message) == (True, None)
    assert_array_equal(slow.samples, quick.samples)
    assert_array_equal(predict(slow, 5 * T), predict(quick, 5 * T))
    assert predict(slow, [1.234]).item() == pytest.approx(peak(1.234), abs=1e-2)


def test_a_sweep_that_the_time_limit_cuts_short_is_no_convergence(clock):
    result = anymlp.approximate(slowed(np.sin, clock, 0.1), [(0, 1)], tolerance=1e-2)
    assert (result.converged, result.stop_reason) == (False, "time_limit")
    assert "within the tolerance, but the check is incomplete" in result.message
    assert "give max_evaluations" in result.message


@pytest.mark.parametrize("check_points", [None, 10_000])
def test_a_narrow_feature_is_found_by_the_sweep_or_a_large_check(check_points):
    def f(x):
        return x + np.exp(-(((x - 0.61) / 1e-4) ** 2))

    result = anymlp.approximate(f, [(0, 1)], tolerance=1e-2, check_points=check_points)
    assert result.converged
    assert predict(result, [0.61]).item() == pytest.approx(1.61, abs=1e-2)


@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_the_work_survives_a_failure_and_is_taken_up(failure):
    def wave(x):
        return np.sin(25 * x)

    def fragile(x):
        if sum(map(len, before)) < 300:
            return wave(x)
        if failure:
            raise failure
        return np.r_[np.nan, wave(x[1:])]

    before, after = [], []
    with pytest.raises(failure or ValueError) as caught:
        anymlp.approximate(recording(fragile, before), [(0, 1)], tolerance=1e-11)
    partial, (X, y) = caught.value.approximation, caught.value.samples
    assert caught.value.result is partial
    assert (partial.converged, partial.stop_reason) == (False, "interrupted")
    assert abs(predict(partial, T)[:, 0] - wave(T)).max() < 2 * partial.max_error < 1e-3
    assert_array_equal(X[:, 0], np.concatenate(before[:-1] if failure else before))

    result = anymlp.approximate(recording(wave, after), [(0, 1)], tolerance=1e-11, samples=(X, y))
    assert result.converged
    assert not np.isin(np.concatenate(after), X[np.isfinite(y)]).any()
    assert len(result.samples[0]) == np.isfinite(y).sum() + result.evaluations
    assert result.evaluations < anymlp.approximate(wave, [(0, 1)], tolerance=1e-11).evaluations - 150


def test_lopsided_samples_and_those_outside_the_box_do_no_harm():
    x = np.linspace(-1, 0.3, 2000)
    result = anymlp.approximate(np.cos, [(0, 9)], tolerance=1e-11, samples=(x, np.where(x < 0, 7, np.cos(x))))
    assert result.converged
    assert_allclose(predict(result, 9 * T)[:, 0], np.cos(9 * T), rtol=0, atol=1e-11)
    assert_array_equal(result.samples[0][:2000, 0], x)


@pytest.mark.parametrize("raises", [False, True])
def test_failed_points_can_be_skipped(raises):
    def f(x):
        if raises and (x < 0.4).any():
            raise RuntimeError("no steady state")
        return np.where(x < 0.4, np.nan, np.sin(3 * x)), x

    result, x = anymlp.approximate(f, [(0, 1)], tolerance=1e-4, skip_failures=True), T[400:]
    assert result.converged
    assert_allclose(predict(result, x), np.c_[np.sin(3 * x), x], rtol=0, atol=1e-4)
    assert_array_equal(np.isnan(result.samples[1][:, 0]), result.samples[0][:, 0] < 0.4)


def test_skipping_does_not_hide_an_f_that_always_fails():
    with pytest.raises(ValueError, match="failed at nearly all") as caught:
        anymlp.approximate(lambda x: 1 / 0, [(0, 1)], skip_failures=True)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert caught.value.approximation is caught.value.result is None


def test_an_exception_keeps_a_result_of_its_own():
    def f(x):
        error = RuntimeError("the job has failed")
        error.result = "its log"
        raise error

    with pytest.raises(RuntimeError) as caught:
        anymlp.approximate(f, [(0, 1)])
    assert (caught.value.result, caught.value.approximation) == ("its log", None)


def test_ctrl_c_during_training_carries_the_approximation(monkeypatch):
    step = anymlp.LevenbergMarquardt.step

    def interrupted_in_a_later_round(solver, problem, point):
        if len(point.w) > 16:
            raise KeyboardInterrupt
        return step(solver, problem, point)

    monkeypatch.setattr(anymlp.LevenbergMarquardt, "step", interrupted_in_a_later_round)
    with pytest.raises(KeyboardInterrupt) as caught:
        anymlp.approximate(np.arctan, [(-4, 4)], tolerance=1e-6)
    result = caught.value.result
    assert (result.stop_reason, result.network.sizes) == ("interrupted", (1, 5, 1))
    assert_allclose(predict(result, T)[:, 0], np.arctan(T), atol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": [1, 2]}, "tolerance has 2 entries, but f has 1 outputs"),
        ({"tolerance": 0}, "tolerance must be finite and above 0"),
        ({"relative_tolerance": -1}, "relative_tolerance must be"),
        ({"samples": (np.ones((3, 2)), np.ones(3))}, r"shapes \(points, 1\)"),
        ({"samples": ([0.5], [[1, 2]])}, "f has 1 outputs, but the samples have 2"),
        ({"samples": ([np.nan], [1])}, r"samples\[0\] has NaN in row 0"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        anymlp.approximate(np.sin, [(0, 1)], **options)


def test_progress_is_shown_on_request(capsys):
    anymlp.approximate(np.sin, [(0, 1)], tolerance=1e-2)
    assert not capsys.readouterr().err
    anymlp.approximate(np.sin, [(0, 1)], tolerance=1e-2, progress=True)
    assert " evaluations [" in capsys.readouterr().err


def test_little_is_spent_on_the_noise_of_f():
    result = anymlp.approximate(
        lambda x: np.sin(x).astype("float32"), [(0, 1)], tolerance=1e-10, max_evaluations=10**6
    )
    assert (result.stop_reason, result.max_error < 1e-7) == ("stalled", True)
    assert result.evaluations < 2000
