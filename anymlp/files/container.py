"""A safetensors file with a version and a checksum, written atomically."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FORMAT, VERSION = "anymlp", 5
PathLike = str | os.PathLike[str]
# What reading a wrong value in place of a right one can raise.
MISREADINGS = (LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Contents(NamedTuple):
    content: dict[str, Any]  # JSON
    tensors: dict[str, NDArray[Any]]

    def tensor(self, name: str, shape: tuple[int, ...], dtype: str, *, finite: bool = True) -> NDArray[Any]:
        found = self.tensors[name]
        if found.shape != shape or found.dtype != dtype:
            raise ValueError(
                f"it claims that {name} is {dtype} {shape}, but holds {found.dtype} {found.shape}"
            )
        if finite and not np.isfinite(found).all():
            raise ValueError(f"{name} is not finite")
        return found


def digest(text: str, arrays: Iterable[tuple[str, NDArray[Any]]]) -> str:
    total = hashlib.sha256(text.encode())
    for name, array in arrays:
        total.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        total.update(
            np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
        )
    return total.hexdigest()


def _checksum(version: int, text: str, tensors: dict[str, NDArray[Any]]) -> str:
    covered = text if version < 3 else f"{version}\n{text}"
    return digest(covered, ((name, tensors[name]) for name in sorted(tensors)))


def write(path: PathLike, contents: Contents) -> None:
    import safetensors.numpy

    text = json.dumps(contents.content, allow_nan=False)
    tensors = {name: np.asarray(array, order="C") for name, array in contents.tensors.items()}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "content": text,
        "sha256": _checksum(VERSION, text, tensors),
    }
    replace_file(path, safetensors.numpy.save(tensors, metadata))


def _temporary(path: Path, token: str) -> Path:
    return path.with_name(f".{path.name[:100]}.{token}.tmp")


def replace_file(path: PathLike, data: bytes) -> None:
    """Whatever happens, the path holds either its earlier file or all of the new one."""
    path = Path(path).resolve()  # a link stays a link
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
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the group, mode, access list and owner of `old`, as far as this user is allowed to."""
    before = old.stat()
    has_group = new.stat().st_gid == before.st_gid or _chown(new, -1, before.st_gid)
    shutil.copystat(old, new)
    if not has_group:  # another group gets no more than everybody has
        new.chmod(stat.S_IMODE(before.st_mode) & (~stat.S_IRWXG | before.st_mode << 3))
    if new.stat().st_uid != before.st_uid:
        _chown(new, before.st_uid, -1)


def _chown(path: Path, user: int, group: int) -> bool:
    """Whether it worked. Only root can give a file away, and others can choose only among their groups."""
    try:
        os.chown(path, user, group)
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
    """What killed saves have left. Only for a path that no other process writes to."""
    path = path.resolve()
    before, _, after = _temporary(path, "\n").name.rpartition("\n")
    for leftover in path.parent.glob(glob.escape(before) + "[0-9a-f]" * 16 + after):
        leftover.unlink(missing_ok=True)


def require_known_version(version: Any) -> None:
    if not str(version).isdecimal() or int(version) < 1:
        raise ValueError(f"its format version {version!r} is no version")
    if int(version) > VERSION:
        raise ValueError(
            f"it has the newer format {version}, and this release reads up to {VERSION}: upgrade anymlp"
        )


def read(path: PathLike) -> Contents:
    """The verified contents."""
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
                require_known_version(metadata["version"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is cut short, damaged or no safetensors file ({error})") from error
        if _checksum(int(metadata["version"]), metadata["content"], tensors) != metadata["sha256"]:
            raise ValueError("its checksum does not match, so it has been altered or damaged")
        return Contents(json.loads(metadata["content"]), tensors)


@contextlib.contextmanager
def wrap_load_errors(path: PathLike) -> Iterator[None]:
    """What goes wrong in here, with a file's contents, becomes a ValueError that names the file."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except MISREADINGS as error:
        raise ValueError(f"cannot load {path}: its description is malformed ({error!r})") from error
