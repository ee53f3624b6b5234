"""Histories as tables and plots."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anymlp
from tests.support import Setup

ARRAY = Setup("numpy", None, "array")


@pytest.fixture
def history(linear):
    return ARRAY.fit(ARRAY.net([3, 1], members=2), *linear[:2], epochs=3, validation=0.2)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_history_makes_a_frame(history, library):
    frame = pytest.importorskip(library).DataFrame(history)
    assert list(frame.columns)[:5] == ["epoch", "loss", "validation_loss", "member_0_loss", "member_1_loss"]
    expected = [
        range(3),
        history.loss,
        history.validation_loss,
        history.member_loss,
        history.member_validation_loss,
    ]
    assert_array_equal(frame.to_numpy(), np.column_stack(expected))


def test_a_history_plots_its_curves(history):
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    ax = history.plot()
    curves = [history.loss, *np.transpose(history.member_loss), history.validation_loss]
    assert_array_equal([line.get_ydata() for line in ax.lines[:4]], curves)
    assert ax.get_yscale() == "log"
    ax.clear()
    assert anymlp.History([1.0, -1.0], best_epoch=1).plot(ax) is ax
    assert [text.get_text() for text in ax.get_legend().texts] == ["training", "best epoch"]
    assert ax.get_yscale() == "linear"
    pyplot.close(ax.figure)


def test_a_plot_without_matplotlib_names_the_extra(history, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        history.plot()
