"""The time limit, the bar, Ctrl-C and the plateau test that all long calls share."""

import math
import sys

import pytest

from anymlp.budget import Budget, has_levelled_off


@pytest.fixture
def now(monkeypatch):
    """The clock's reading, in a list of one."""
    reading = [100.0]
    monkeypatch.setattr("anymlp.budget.clock", lambda: reading[0])
    return reading


def test_time_runs_from_the_start(now):
    limited, endless = Budget(10), Budget()
    now[0] += 4
    assert (limited.elapsed, limited.remaining(), limited.remaining(0.25)) == (4, 6, -1.5)
    assert [limited.share_done(work) for work in (0.1, 0.7, 3)] == [0.4, 0.7, 1]
    assert not limited.is_spent
    now[0] += 6
    assert limited.is_spent
    assert (endless.is_spent, endless.remaining(0.5), endless.share_done(0.1)) == (False, math.inf, 0.1)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="time_limit"):
        Budget(0)
    with pytest.raises(TypeError, match="progress"):
        Budget(progress="yes")


@pytest.mark.parametrize(
    ("progress", "is_terminal", "expected"),
    [
        (True, False, [True, True]),
        (False, True, [False, False]),
        (None, True, [False, True]),
        (None, False, [False, False]),
    ],
)
def test_an_unasked_bar_waits_for_a_long_call_in_a_terminal(
    progress, is_terminal, expected, now, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    budget, shown = Budget(10, progress), []
    with budget.running(lambda: None):
        for _ in range(2):
            budget.show(0.0, "working")
            shown.append(budget.shows_bar)
            now[0] += 3
    output = capsys.readouterr().err
    assert shown == expected
    assert ("30%" in output and output.endswith("\n")) if expected[1] else output == ""


@pytest.mark.parametrize("result", ["outer", None])
def test_ctrl_c_carries_the_result_of_the_outermost_call(result):
    outer, inner = Budget().running(lambda: result), Budget().running(lambda: "inner")
    with pytest.raises(KeyboardInterrupt) as caught, outer, inner:
        raise KeyboardInterrupt
    assert caught.value.result == result


@pytest.mark.parametrize(
    ("errors", "best_of", "expected"),
    [
        ([8, 8], 1, False),  # too few steps to tell
        ([8, 6, 5], 1, True),
        ([8, 6, 3], 1, False),
        ([100, 8, 6, 5], 1, True),  # earlier gains do not count
        ([8, 3, 5], 1, True),
        ([8, 3, 5], 2, False),
        *[([stuck] * 3, 1, True) for stuck in (0.0, math.inf, math.nan)],
    ],
)
def test_levelling_off(errors, best_of, expected):
    assert has_levelled_off(errors, 2, 0.5, best_of=best_of) is expected
