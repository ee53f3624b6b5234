"""Saving over a file leaves who may read it as it was."""

import contextlib
import os
import stat
import struct
import tempfile
from pathlib import Path

import pytest

import anymlp

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
IS_ROOT = os.name == "posix" and os.geteuid() == 0
as_root = pytest.mark.skipif(not IS_ROOT, reason="only root can act as other users")
ACCESS_LIST = "system.posix_acl_access"
ANN, BOB, TEAM = 40001, 40002, 40003  # each user's own group has the user's number


@pytest.fixture
def path():
    """A saved network in a folder that every user can reach, as pytest's own are not."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        anymlp.MLP([2, 1]).save(Path(folder, "net"))
        anymlp.load(Path(folder, "net"))  # other users may be unable to import what this needs
        yield Path(folder, "net")


@contextlib.contextmanager
def acting_as(user, groups=()):
    own_group, own_groups = os.getegid(), os.getgroups()
    os.setgroups(groups)
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_group)
        os.setgroups(own_groups)


def access(path):
    found = path.stat()
    return found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)


@as_root
def test_root_leaves_a_private_file_to_its_owner(path):
    os.chown(path, ANN, TEAM)
    path.chmod(0o600)
    os.utime(path, (0, 0))
    anymlp.MLP([7, 1]).save(path)
    assert access(path) == (ANN, TEAM, 0o600)
    assert path.stat().st_mtime > 0
    with acting_as(ANN):
        assert anymlp.load(path).sizes == (7, 1)


@as_root
@pytest.mark.parametrize(
    ("user", "groups", "expected"),
    [(ANN, [TEAM], (ANN, TEAM, 0o664)), (BOB, [TEAM], (BOB, TEAM, 0o664)), (ANN, [], (ANN, ANN, 0o644))],
    ids=["the owner", "a colleague", "an owner who has left the group"],
)
def test_a_shared_file_stays_with_its_group_and_opens_to_no_other(path, user, groups, expected):
    os.chown(path, ANN, TEAM)
    path.chmod(0o664)
    net = anymlp.MLP([7, 1])
    with acting_as(user, groups):
        net.save(path)
    assert access(path) == expected


def let_ann_read(path, attribute):
    """Set an access list under which Ann reads, and the group does not."""
    entries = [(1, 6, -1), (2, 4, ANN), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    listed = struct.pack("<i", 2) + b"".join(struct.pack("<hhi", *entry) for entry in entries)
    try:
        os.setxattr(path, attribute, listed)
    except (AttributeError, OSError):
        pytest.skip("needs POSIX access lists")
    return listed


def test_an_access_list_is_kept(path):
    listed = let_ann_read(path, ACCESS_LIST)
    anymlp.MLP([7, 1]).save(path)
    assert os.getxattr(path, ACCESS_LIST) == listed


def test_a_folders_default_list_reaches_only_new_files(path):
    path.chmod(0o640)
    let_ann_read(path.parent, "system.posix_acl_default")
    for each in (path, path.with_name("new")):
        anymlp.MLP([7, 1]).save(each)
    assert (ACCESS_LIST in os.listxattr(path), access(path)[2]) == (False, 0o640)
    assert ACCESS_LIST in os.listxattr(path.with_name("new"))


def test_a_new_file_follows_the_umask(path):
    path.with_name("plain").touch()
    assert access(path) == access(path.with_name("plain"))


def test_a_file_that_may_not_be_read_says_so(path):
    path.chmod(0)
    with acting_as(BOB) if IS_ROOT else contextlib.nullcontext(), pytest.raises(PermissionError) as raised:
        anymlp.load(path)
    assert str(path) in str(raised.value)
