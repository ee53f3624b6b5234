import pytest
from numpy.testing import assert_array_equal

import anymlp
from tests.support import ROOT


def test_load_opens_a_table_model():
    pytest.importorskip("sklearn")
    from anymlp.sklearn import TabularClassifier

    path = ROOT / "tests/files/version-2/table-classifier.safetensors"
    model = anymlp.load(path)
    assert type(model) is TabularClassifier
    assert_array_equal(model.classes_, TabularClassifier.load(path).classes_)
