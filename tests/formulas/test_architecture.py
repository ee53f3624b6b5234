"""The limits on the members and the depth of a network."""

import itertools

import numpy as np
import pytest

import anymlp
from anymlp.formulas import architecture


@pytest.mark.parametrize("members", [100_001, 10**7, 10**30])
def test_absurd_members_are_refused(members):
    with pytest.raises(ValueError, match="members must be at most 100,000"):
        anymlp.MLP([2, 1], members=members)


@pytest.mark.parametrize("sizes", [[2] * 10_002, itertools.repeat(2)])
def test_absurd_depth_is_refused(sizes):
    with pytest.raises(ValueError, match="at most 10,000 layers"):
        anymlp.MLP(sizes)


def test_given_weights_have_the_same_limit_but_a_saved_network_opens(tmp_path, monkeypatch):
    anymlp.MLP([2, 2, 1], members=4).save(tmp_path / "net")
    monkeypatch.setattr(architecture, "MAX_MEMBERS", 3)
    monkeypatch.setattr(architecture, "MAX_LAYERS", 1)
    assert anymlp.load(tmp_path / "net").members == 4
    assert anymlp.MLP.from_weights([np.ones((3, 1, 2))], [np.ones((3, 1))]).members == 3
    with pytest.raises(ValueError, match="members must be at most 3"):
        anymlp.MLP.from_weights([np.ones((4, 1, 2))], [np.ones((4, 1))])
