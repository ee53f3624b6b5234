import json
import os
import pickle
import signal
import subprocess
import sys
import time

import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.files import container
from tests.support import parameters, python_command, run_python

CUBE = anymlp.Activation("cube", lambda xp, z: z**3, lambda xp, z, a: 3 * z**2)


@pytest.fixture
def saved(tmp_path, linear):
    net = anymlp.MLP([3, 4, 2, 1], activation=[anymlp.sigmoid(0.5), "gelu"], members=2, seed=0)
    net.fit(pd.DataFrame(linear[0], columns=[*"abc"]), linear[1], epochs=1)
    net.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("trained", [False, True])
def test_the_same_bits_come_back_on_any_backend(backend, linear, tmp_path, trained):
    X, y, _ = linear
    net = backend.net([3, 4, 1], activation=anymlp.leaky_relu(0.3), dtype="float32")
    if trained:
        net.fit(X, y, epochs=1)
    net.save(tmp_path / "first")
    anymlp.load(tmp_path / "first").save(tmp_path / "second")
    loaded = anymlp.load(tmp_path / "second", backend.backend, backend.device)
    assert (loaded.backend, loaded.device, repr(loaded)) == (net.backend, net.device, repr(net))
    for each in (net, loaded):
        each.fit(X, y, epochs=1, batch_size=30, dropout=0.1)
    assert_array_equal(parameters(loaded), parameters(net))


def test_column_names_are_kept_and_the_solvers_state_can_be_left_out(saved, linear):
    net, small = anymlp.load(saved), saved.with_name("small")
    net.save(small, solver_state=False)
    assert not any("moments" in name for name in safetensors.numpy.load_file(small))
    assert_array_equal(anymlp.load(small).predict(linear[0]), net.predict(linear[0]))
    with pytest.raises(ValueError, match="fitted with 'a'"):
        anymlp.load(small).predict(pd.DataFrame(linear[0], columns=[*"cba"]))


@pytest.mark.parametrize("name", ["cube", "relu"])
def test_a_users_activation_must_be_passed_again(tmp_path, name):
    own, path = anymlp.Activation(name, CUBE.value, CUBE.derivative), tmp_path / "model"
    net = anymlp.MLP([1, 3, 1], activation=own, output=own)
    net.save(path)
    with pytest.raises(ValueError, match=f"needs your own activation '{name}': pass it again"):
        anymlp.load(path)
    with pytest.raises(ValueError, match="is another function"):
        anymlp.load(path, activations=[anymlp.Activation(name, lambda xp, z: z, CUBE.derivative)])
    assert anymlp.load(path, activations=[own]).predict([2]) == net.predict([2])


def test_pickles_hold_plain_host_data_and_fall_back_to_numpy(backend, linear, tmp_path):
    net = backend.net([3, 4, 1])
    net.fit(*linear[:2], epochs=1)
    (tmp_path / "net").write_bytes(pickle.dumps(net))
    code = f"""
        import pickle, sys
        class Missing:
            def find_spec(name, *args):
                if name in ("cupy", "torch", "jax", "array_api_strict"):
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, Missing)
        net = pickle.load(open({str(tmp_path / "net")!r}, "rb"))
        print(net.backend, net.predict([[1, 2, 3]], engine="array").item())
    """
    name, value = run_python(code).split()
    assert (name, float(value)) == ("numpy", pytest.approx(net.predict([[1, 2, 3]]).item()))
    joblib.dump(net, tmp_path / "net")
    assert_array_equal(parameters(joblib.load(tmp_path / "net", mmap_mode="r")), parameters(net))


def test_built_in_losses_pickle():
    assert pickle.loads(pickle.dumps(anymlp.huber(2))).gradient(np, np.array(9.0), 0) == 2


def test_a_loaded_network_does_not_depend_on_its_file(saved):
    net = anymlp.load(saved)
    before = parameters(net)
    saved.write_bytes(bytes(saved.stat().st_size))
    assert_array_equal(parameters(net), before)


def test_every_cut_and_every_altered_byte_is_refused(saved):
    whole, expected = saved.read_bytes(), parameters(anymlp.load(saved))
    for place in range(0, len(whole), 5):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            saved.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"cannot load .*model\.safetensors: it"):
                anymlp.load(saved)
    saved.write_bytes(whole)
    assert_array_equal(parameters(anymlp.load(saved)), expected)


def rewrite(path, change):
    """Alter a file's description, and give it a checksum that matches."""
    contents = container.read(path)
    change(contents.content["network"])
    container.write(path, contents)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(print)), "no safetensors file"),
        (lambda path: path.write_bytes((2**62).to_bytes(8, "little") + b"{}"), "no safetensors file"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(1)}, path), "that anymlp did not write"),
        (
            lambda path: safetensors.numpy.save_file(
                {"w": np.ones(1)}, path, {"format": "anymlp", "version": "99"}
            ),
            "newer format 99",
        ),
        (lambda path: rewrite(path, lambda n: n.update(sizes=[10**9, 10**9, 2, 1])), "claims the sizes"),
        (lambda path: rewrite(path, lambda n: n.update(sizes=[3, 5, 2, 1])), "claims that weights.0"),
        (lambda path: rewrite(path, lambda n: n["state"]["solver"].update(moments=10**15)), "malformed"),
        (lambda path: path.unlink() or path.mkdir(), "folder"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(saved, spoil, message):
    spoil(saved)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}"):
        anymlp.load(saved)


def test_the_error_about_a_newer_format_names_both_releases(tmp_path, monkeypatch):
    net = anymlp.MLP([3, 1])
    with monkeypatch.context() as later:
        later.setattr(container, "VERSION", 99)
        later.setattr(container, "__version__", "31.4.1")
        net.save(tmp_path / "net")
        saved = {anymlp.load: tmp_path / "net", anymlp.MLP.from_dict: net.to_dict()}
        saved[pickle.loads] = pickle.dumps(net)
    for load, source in saved.items():
        with pytest.raises(
            ValueError, match=rf"written by anymlp 31\.4\.1, and anymlp {anymlp.__version__} "
        ):
            load(source)


def places(tree, path=()):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    return [place for key, child in children for place in [(*path, key), *places(child, (*path, key))]]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5)
    | st.sampled_from([0, 1, 2, 10**400, "softmax", "float64", "relu"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "settings", "x"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), value=JSON, removed=st.booleans())
def test_any_description_loads_whole_or_is_refused(saved, data, value, removed):
    contents = container.read(saved)
    *path, last = data.draw(st.sampled_from(places(contents.content)))
    parent = contents.content
    for key in path:
        parent = parent[key]
    parent[last] = value
    if removed:
        del parent[last]
    fuzzed = saved.with_name("fuzzed")
    container.write(fuzzed, contents)
    try:
        net = anymlp.load(fuzzed)
    except ValueError as error:
        message = str(error)
    else:
        message = str(fuzzed)
        assert np.isfinite(net.fit(np.eye(3), np.ones(3), epochs=1, engine="array").loss).all()
    assert str(fuzzed) in message


def test_the_checksum_is_as_documented(saved):
    import hashlib

    with safetensors.safe_open(saved, "numpy") as file:
        metadata = file.metadata()
    total = hashlib.sha256(f"{anymlp.__version__}\n{metadata['version']}\n{metadata['content']}".encode())
    for name, array in sorted(safetensors.numpy.load_file(saved).items()):
        total.update(f"\n{name} {array.dtype} {json.dumps(array.shape)}\n".encode() + array.tobytes())
    assert metadata["sha256"] == total.hexdigest()


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_full_disk_leaves_the_earlier_file(saved):
    before = saved.read_bytes()
    code = f"""
        import resource, anymlp, safetensors.numpy
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            anymlp.MLP([100, 100]).save({str(saved)!r})
        except OSError as error:
            print(error.strerror)
    """
    assert run_python(code) == "File too large"
    assert (saved.read_bytes(), os.listdir(saved.parent)) == (before, [saved.name])


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_leaves_a_whole_file(tmp_path):
    path = tmp_path / "model"
    code = f"""
        import anymlp
        net = anymlp.MLP([1500, 1500], seed=0)
        while True:
            net.save({str(path)!r})
    """
    with subprocess.Popen(python_command(code)) as process:
        while process.poll() is None and len(os.listdir(tmp_path)) < 2:  # until a second save is under way
            time.sleep(0.001)
        process.send_signal(signal.SIGKILL)
    assert_allclose(parameters(anymlp.load(path)), parameters(anymlp.MLP([1500, 1500], seed=0)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_saving_keeps_a_link_and_a_private_mode(saved):
    link = saved.with_name("latest")
    link.symlink_to(saved)
    saved.chmod(0o600)
    anymlp.MLP([7, 1]).save(link)
    assert (link.is_symlink(), saved.stat().st_mode & 0o777, anymlp.load(saved).sizes) == (
        True,
        0o600,
        (7, 1),
    )


def test_a_dict_shares_nothing_with_either_network(linear):
    X, y, _ = linear
    net = anymlp.MLP([3, 4, 1], activation=anymlp.leaky_relu(0.25), seed=0)
    net.fit(X + 1, y + 1, epochs=1, engine="array")
    given, expected = net.to_dict(), pickle.loads(pickle.dumps(net.to_dict()))
    twin = anymlp.MLP.from_dict(given)
    for array in given["tensors"].values():
        array *= 2
    given["content"]["network"]["activations"][0]["settings"].clear()
    for each in (net, twin):
        np.testing.assert_equal(each.to_dict(), expected)


@pytest.mark.parametrize("name", ["模" * 78 + ".safetensors", "a" * 255], ids=["wide letters", "255 bytes"])
def test_any_name_that_open_takes_is_saved(tmp_path, name):
    try:
        (tmp_path / name).touch()
    except OSError:
        pytest.skip("this file system refuses the name")
    anymlp.MLP([7, 1]).save(tmp_path / name)
    assert (anymlp.load(tmp_path / name).sizes, os.listdir(tmp_path)) == ((7, 1), [name])


def test_long_names_that_start_alike_have_their_own_temporary_files(tmp_path):
    ours, theirs = (tmp_path / ("a" * 120 + end) for end in "12")
    temporaries = [container._temporary(path, "0123456789abcdef") for path in (ours, theirs)]
    for path in temporaries:
        path.touch()
    container.remove_leftovers(ours)
    assert [path.exists() for path in temporaries] == [False, True]
