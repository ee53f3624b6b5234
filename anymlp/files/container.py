"""The three containers of a saved model: a safetensors file, a dict and a pickle's envelope.

Each states its format version and the release that wrote it. What is taken out of one has been migrated to
the present format.
"""

import contextlib
import copy
import functools
import glob
import hashlib
import json
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..version import __version__
from .migrations import VERSION, migrated, migrated_envelope, require_known_version

FORMAT = "anymlp"
PathLike = str | os.PathLike[str]
_MAX_NAME_BYTES = 100  # of a file's name within that of its temporary file
_RETRY_PAUSES = [0.002 * 2**k for k in range(10)]  # seconds, two in all


class Contents(NamedTuple):
    """A saved model: its description, which is JSON data, and its arrays by name."""

    content: dict[str, Any]
    tensors: dict[str, NDArray[Any]]

    def tensor(self, name: str, shape: tuple[int, ...], dtype: str, *, finite: bool = True) -> NDArray[Any]:
        """Check a tensor, and return a copy: the original may be a user's array or a mapped file."""
        found = self.tensors[name]
        if found.shape != shape or found.dtype != dtype:
            raise ValueError(
                f"it claims that {name} is {dtype} {shape}, but holds {found.dtype} {found.shape}"
            )
        if finite and not np.isfinite(found).all():
            raise ValueError(f"{name} is not finite")
        return np.array(found, order="C")


def with_version(contents: Contents) -> dict[str, Any]:
    """Return the contents as `from_dict` takes them, without a copy."""
    return {"version": VERSION, "release": __version__, **contents._asdict()}


def to_dict(contents: Contents) -> dict[str, Any]:
    """Return a copy of the contents with their version, which a user may change."""
    tensors = {name: np.array(array) for name, array in contents.tensors.items()}
    return with_version(Contents(copy.deepcopy(contents.content), tensors))


def from_dict(saved: Mapping[str, Any]) -> Contents:
    with refusing_malformed():
        return Contents(*migrated(require_known_version(saved), saved["content"], saved["tensors"]))


class Pickled(NamedTuple):
    """What a pickle holds: the contents of a file, and what `load` would be given with that file."""

    contents: Contents
    backend: tuple[str, str]  # its address, for `backends.find_again`
    activations: Sequence[Any] = ()  # the user's own
    layers: Sequence[Any] = ()


def to_pickle(pickled: Pickled) -> dict[str, Any]:
    """Return the envelope for `__getstate__`. It names no class of ours, so any of them may be renamed."""
    contents, backend, activations, layers = pickled
    return with_version(contents) | {"backend": backend, "activations": [*activations], "layers": [*layers]}


def from_pickle(envelope: Any) -> Pickled:
    saved = migrated_envelope(envelope)
    return Pickled(from_dict(saved), saved["backend"], saved["activations"], saved["layers"])


def digest(text: str, arrays: Iterable[tuple[str, NDArray[Any]]]) -> str:
    """Return the SHA-256 of a text and of named arrays, which is the same on every machine."""
    total = hashlib.sha256(text.encode())
    for name, array in arrays:
        total.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        total.update(
            np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
        )
    return total.hexdigest()


def _checksum(metadata: dict[str, str], tensors: dict[str, NDArray[Any]]) -> str:
    keys = ["content"] if int(metadata["version"]) < 3 else ["release", "version", "content"]
    covered = "\n".join(metadata[key] for key in keys if key in metadata)
    return digest(covered, ((name, tensors[name]) for name in sorted(tensors)))


def write(path: PathLike, contents: Contents) -> None:
    import safetensors.numpy

    text = json.dumps(contents.content, allow_nan=False)
    tensors = {name: np.asarray(array, order="C") for name, array in contents.tensors.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "release": __version__, "content": text}
    metadata["sha256"] = _checksum(metadata, tensors)
    replace_file(path, safetensors.numpy.save(tensors, metadata))


def _temporary(path: Path, token: str) -> Path:
    """Name a temporary file beside `path`. A long name is hashed, since file systems limit a name's bytes."""
    encoded = os.fsencode(path.name)
    name = path.name if len(encoded) <= _MAX_NAME_BYTES else hashlib.sha256(encoded).hexdigest()
    return path.with_name(f".{name}.{token}.tmp")


def replace_file(path: PathLike, data: bytes) -> None:
    """Write a file atomically: the path holds either its earlier file or all of the new one."""
    path = Path(path).resolve()  # so that a symbolic link is followed, and not replaced
    require_writable(path)
    temporary = _temporary(path, secrets.token_hex(8))
    replaces = path.exists()
    try:
        # Nobody else may open it before it has the old file's permissions.
        with open(
            temporary, "xb", opener=functools.partial(os.open, mode=0o600 if replaces else 0o666)
        ) as file:
            if replaces:
                _copy_permissions(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _rename(temporary, path)
    finally:
        _discard(temporary)


def _rename(source: Path, target: Path) -> None:
    """Rename, with retries: Windows refuses while a virus scanner or another reader has either file open."""
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def _discard(temporary: Path) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows cannot delete an open file
        temporary.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the group, mode, access list and owner of `old`, as far as this user is allowed to."""
    before = old.stat()
    has_group = new.stat().st_gid == before.st_gid or _chown(new, -1, before.st_gid)
    # A new file inherits its folder's default access list, and `copystat` only adds attributes.
    if hasattr(os, "removexattr"):
        with contextlib.suppress(OSError):  # there is no list
            os.removexattr(new, "system.posix_acl_access")
    shutil.copystat(old, new)
    if not has_group:  # another group gets no more than everybody has
        new.chmod(stat.S_IMODE(before.st_mode) & (~stat.S_IRWXG | before.st_mode << 3))
    if new.stat().st_uid != before.st_uid:
        _chown(new, before.st_uid, -1)


def _chown(path: Path, user: int, group: int) -> bool:
    """Try to change a file's owner or group. Only root may give it away, or to a group that it is not in."""
    try:
        shutil.chown(path, user, group)
    except OSError:
        return False
    return True


def require_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {path}: it or its folder is read-only")


def remove_leftovers(path: Path) -> None:
    """Delete the temporary files of killed saves. No other process may be writing to this path."""
    path = path.resolve()
    before, _, after = _temporary(path, "\n").name.rpartition("\n")
    for leftover in path.parent.glob(glob.escape(before) + "[0-9a-f]" * 16 + after):
        _discard(leftover)


def read(path: PathLike) -> Contents:
    """Read a file, and verify its checksum."""
    import safetensors

    with wrap_load_errors(path):
        if Path(path).exists() and not Path(path).is_file():
            raise ValueError("it is a folder or a device")
        open(path, "rb").close()  # safetensors says "No such file" whatever the reason
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise ValueError("it is a safetensors file that anymlp did not write")
                version = require_known_version(metadata)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is cut short, damaged or no safetensors file ({error})") from error
        if _checksum(metadata, tensors) != metadata["sha256"]:
            raise ValueError("its checksum does not match, so it has been altered or damaged")
        return Contents(*migrated(version, json.loads(metadata["content"]), tensors))


@contextlib.contextmanager
def wrap_load_errors(path: PathLike) -> Iterator[None]:
    """Turn the errors of reading a file's contents into a ValueError that names the file."""
    try:
        with refusing_malformed():
            yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


@contextlib.contextmanager
def refusing_malformed() -> Iterator[None]:
    """Turn what a missing key or a value of the wrong type raises into a ValueError."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"its description is malformed ({error!r})") from error
