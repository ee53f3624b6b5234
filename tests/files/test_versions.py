"""Files that released versions wrote. They are kept for good, and never made again."""

import copy
import dataclasses
import inspect
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.base import clone

import anymlp
from anymlp import network, schemas
from anymlp.files import migrations
from anymlp.sklearn import MLPClassifier, MLPRegressor, TabularClassifier, TabularRegressor
from anymlp.training import identity
from anymlp.training.options import Options
from tests.files import frozen
from tests.files.frozen import X, Y

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
FOLDER, VERSIONS = frozen.folder(1), [1, 2, 3, 4, 5, 6, 7]
TABLE = pd.DataFrame({"x": X[:, 0], "text": [*"aaaabbbbaaaabbbbcdef"], "day": np.arange(20).astype("M8[D]")})


def expected(name):
    return safetensors.numpy.load_file(FOLDER / "outputs.safetensors")[name]


def run(epochs, checkpoint=None):
    net = anymlp.MLP([3, 4, 1], activation="tanh", dtype="float64", seed=0)
    options = {"batch_size": 8, "dropout": 0.1, "validation": 0.25, "patience": 5, "engine": "array"}
    return net, net.fit(X, Y, solver=anymlp.Adam(0.05), epochs=epochs, checkpoint=checkpoint, **options)


def test_a_model_predicts_and_trains_on():
    net = anymlp.load(FOLDER / "model.safetensors")
    assert (net.sizes, net.members, net.activations) == ((3, 4, 2, 1), 2, ("sigmoid", "gelu"))
    assert_allclose(net.predict(X), expected("model"), rtol=1e-6)
    net.fit(X, Y, epochs=2, batch_size=8, engine="array")
    assert_allclose(net.predict(X), expected("model, trained on"), rtol=1e-6)


def test_a_checkpoint_resumes(tmp_path):
    shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path / "run")
    net, history = run(6, tmp_path / "run")
    assert_allclose(history.loss, expected("losses"), rtol=1e-9)
    assert_allclose(net.predict(X), expected("resumed"), rtol=1e-9)


def test_table_models_predict():
    regressor = TabularRegressor.load(FOLDER / "regressor.safetensors")
    assert_allclose(regressor.predict_interval(TABLE), expected("intervals"), rtol=1e-5)
    classifier = TabularClassifier.load(FOLDER / "classifier.safetensors")
    assert_allclose(classifier.predict_proba(TABLE), expected("probabilities"), rtol=1e-4)


def test_a_pickled_network_predicts():
    assert_allclose(
        pickle.loads((FOLDER / "model.pickle").read_bytes()).predict(X), expected("model"), rtol=1e-6
    )


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def recorded(version):
    return safetensors.numpy.load_file(frozen.folder(version) / "more-outputs.safetensors")


@pytest.mark.parametrize(
    ("version", "name"),
    [(v, name) for v in VERSIONS for name in frozen.RUNS if v >= frozen.FIRST_VERSION.get(name, 1)],
)
def test_every_kind_of_checkpoint_predicts_and_resumes_though_starts_are_drawn_anew(
    version, recorded, name, tmp_path, monkeypatch
):
    draw = network.initial_parameters
    monkeypatch.setattr(
        network, "initial_parameters", lambda form, streams: draw(form, lambda k: streams(k + 9))
    )
    path = shutil.copy(frozen.folder(version) / f"checkpoint-{name}.safetensors", tmp_path / "run")
    saved = anymlp.load(path, activations=[frozen.SOFTSIGN], layers=[frozen.Gain])
    assert_allclose(saved.predict(frozen.inputs(name)), recorded[f"{name}: predictions"], rtol=1e-9)
    assert saved.bf16 == (name == "bf16")
    trained = []
    for epochs in (4, 6):  # the second call reads what this release has made of the file
        net, history = frozen.run(name, epochs, path, lambda history: trained.append(len(history.loss)))
    assert trained == [4, 5, 6]
    assert_allclose(history.loss[:3], recorded[f"{name}: losses"])
    # Format 1's release gave a user's loss other units, so it took slightly other steps.
    tolerance = 1e-3 if (version, name) == (1, "own-functions") else 1e-7
    assert_allclose(net.predict(frozen.inputs(name)), recorded[f"{name}: resumed"], rtol=tolerance)


def test_an_old_checkpoint_still_refuses_another_seed_or_function(version, tmp_path, monkeypatch):
    other = anymlp.Loss("fourth", frozen.FOURTH.value, lambda xp, a, y: 2 * (a - y) ** 3, exact=False)
    for name, change, message in [
        ("adam", ({"seed": 1}, frozen.RUNS["adam"][1]), "another seed"),
        (
            "own-functions",
            ({"activation": frozen.SOFTSIGN}, lambda: {"loss": other, "patience": 2}),
            "loss was",
        ),
    ]:
        monkeypatch.setitem(frozen.RUNS, name, change)
        path = shutil.copy(frozen.folder(version) / f"checkpoint-{name}.safetensors", tmp_path / "run")
        with pytest.raises(ValueError, match=message):
            frozen.run(name, 6, path)


def test_pickles_predict_and_train_on(version, recorded):
    found = pickle.loads((frozen.folder(version) / "objects.pickle").read_bytes())
    for name in ("classifier", "regressor", "stream", "network with own activation"):
        assert_allclose(frozen.outputs(found[name]), recorded[name], rtol=1e-6)
    assert_allclose(frozen.outputs(found["stream"].partial_fit(X, Y)), recorded["stream, trained on"])
    assert len(found["regressor"].set_params(warm_start=True).fit(X, Y).loss_curve_) == 10
    assert clone(found["unfitted"]).fit(X, Y > 103).alpha == 0.5
    assert (found["solvers"], found["loss"]) == (frozen.solvers(), anymlp.quantile(0.9))
    if version >= 3:
        assert found["since version 3"] == frozen.later_objects()
        assert_allclose(found["with a Log input"].network.predict([[10.0]]), [[1]], atol=1e-3)
        assert_allclose(found["solution"].network.predict([[1.0]]), [[np.e]], atol=1e-3)
        assert found["solution"].converged == np.isfinite(found["solution"].error[0]) == (version >= 7)
    if version >= 7:
        assert found["since version 7"] == frozen.objects_of_version_7()
        wave = (np.cos(5 * X[:, :1]) + np.sin(5 * X[:, :1])) / 2
        assert_allclose(found["periodic solution"].network.predict(5 * X[:, :1]), wave, atol=1e-7)
    history, result = found["history"], found["approximation"]
    assert (len(history.member_loss), history.stop_reason, history.message) == (3, "epochs", None)
    assert result.converged
    assert not history.streamed
    assert result.rounds[-1].sizes == result.network.sizes
    assert_allclose(result.network.predict(X[:, :1] / 4), recorded["approximation"])
    for each in (history, result, *found["solvers"]):
        assert vars(each).keys() == {field.name for field in dataclasses.fields(each)}


def test_a_surrogate_in_an_old_pickle_trains_on():
    """Earlier releases had no `exact`, and checked no derivative."""
    loss, activation = (kind.__new__(kind) for kind in (anymlp.Loss, anymlp.Activation))
    loss.__setstate__({"name": "old", "value": frozen.FOURTH.value, "gradient": lambda xp, a, y: a - y})
    activation.__setstate__(
        {"name": "old", "value": frozen.softsign, "derivative": lambda *_: 1.0, "gain": 1}
    )
    losses = anymlp.MLP([3, 4, 1], activation=activation, seed=0).fit(X, Y, loss=loss, epochs=9).loss
    assert losses[-1] < losses[0]


def test_every_field_and_option_has_its_place_in_a_schema():
    """A new one must say what older files mean, and a renamed one must keep its saved name."""
    objects = [*frozen.solvers(), frozen.SOFTSIGN, frozen.FOURTH, anymlp.History(), *frozen.later_objects()]
    objects += frozen.objects_of_version_7()
    objects += [solver.rate for solver in frozen.solvers()[:4]]
    for each in [*objects, anymlp.Approximation(*[None] * 8)]:
        assert set(each._schema.attributes.values()) == vars(each).keys()
    for kind in (MLPClassifier, MLPRegressor):
        own = {name for name in vars(kind(max_iter=1).fit(X, Y > 103)) if not name.endswith("_")}
        assert set(kind._schema.attributes.values()) == own
    free = {"objective", "epochs", "time_limit", "callback", "progress", "engine", "checkpoint"}
    assert inspect.signature(Options).parameters.keys() - free == {*identity.SETTINGS.attributes.values()}


def test_a_later_release_may_rename_and_add_fields(tmp_path, monkeypatch):
    @dataclasses.dataclass
    class Renamed(schemas.Saved):
        learning_rate: float
        average: bool

        _schema = schemas.Schema("Old", "rate=learning_rate", average=False)

    restored = Renamed.__new__(Renamed)
    restored.__setstate__({"rate": 0.5})
    assert restored == Renamed(0.5, False)
    assert schemas.as_json(restored) == {"kind": "Old", "rate": 0.5}
    assert schemas.as_json(Renamed(0.5, True)) == {"kind": "Old", "rate": 0.5, "average": True}

    fields = " ".join(identity.SETTINGS.attributes)
    monkeypatch.setattr(identity, "SETTINGS", schemas.Schema("settings", fields, clip=None))
    monkeypatch.setattr(Options, "clip", 1.0, raising=False)
    path = shutil.copy(FOLDER / "checkpoint-adam.safetensors", tmp_path / "run")
    with pytest.raises(ValueError, match="clip was None"):
        frozen.run("adam", 4, path)
    monkeypatch.setattr(Options, "clip", None)
    assert len(frozen.run("adam", 4, path)[1].loss) == 4


def test_an_old_checkpoint_resumes_on_its_data_as_a_sparse_matrix(version, recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(frozen, "X", scipy.sparse.csr_matrix(X))
    path = shutil.copy(frozen.folder(version) / "checkpoint-adam.safetensors", tmp_path / "run")
    net, history = frozen.run("adam", 6, path)
    assert history.loss[:3] == recorded["adam: losses"].tolist()
    assert_allclose(net.predict(X), recorded["adam: resumed"], rtol=1e-7)


def test_the_version_number_alone_decides_on_a_migration():
    with safetensors.safe_open(FOLDER / "model.safetensors", "numpy") as file:
        content = json.loads(file.metadata()["content"])
    old = {
        "version": 1,
        "content": content,
        "tensors": safetensors.numpy.load_file(FOLDER / "model.safetensors"),
    }
    before = copy.deepcopy(old)
    assert_allclose(anymlp.MLP.from_dict(old).predict(X), expected("model"), rtol=1e-6)
    np.testing.assert_equal(old, before)
    with pytest.raises(ValueError, match="malformed"):
        anymlp.MLP.from_dict(old | {"version": migrations.VERSION})
