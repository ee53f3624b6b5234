"""The kinds of field from which `saving` declares the file. A field both writes a value and reads it back."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..network import MLP
from ..toolkit import arguments, backends, container


class Position(NamedTuple):
    """A position in a file. Reading removes keys from `section`, so that unknown ones remain."""

    section: dict[str, Any]  # the current JSON object
    tensors: dict[str, Any]
    prefix: str  # of the names of this section's tensors
    backend: backends.Backend | None = None  # for the networks that are read


class Field(NamedTuple):
    """How a value is saved. `read` raises an error for whatever `write` could not have written."""

    write: Callable[[Any, Position], None]
    read: Callable[[Position], Any]


def entry(key: str, parse: Callable[[Any], Any], to_json: Callable[[Any], Any] = lambda same: same) -> Field:
    """A value under one key."""
    return Field(
        lambda value, at: at.section.update({key: to_json(value)}), lambda at: parse(at.section.pop(key))
    )


def optional(key: str, field: Field) -> Field:
    """The field under this key, or None."""
    return Field(
        lambda value, at: at.section.update({key: None}) if value is None else field.write(value, at),
        lambda at: at.section.pop(key) if at.section[key] is None else field.read(at),
    )


def flag(key: str) -> Field:
    return entry(key, lambda saved: arguments.flag(key, saved))


def words(key: str) -> Field:
    return entry(key, str.__str__)  # which refuses any other type


def count(key: str) -> Field:
    return entry(key, lambda saved: arguments.integer(key, saved, at_least=0))


def number(key: str, **limits: float) -> Field:
    """A finite number, within the limits of `arguments.real`."""
    return entry(key, lambda saved: arguments.real(key, saved, **limits))


def numbers(key: str, **limits: float) -> Field:
    """A vector of such numbers, as a list."""
    check = functools.partial(arguments.real, key, **limits)
    return entry(key, lambda saved: np.array([*map(check, listed(saved))]), np.ndarray.tolist)


def tensor(name: str, dtype: str, **limits: float) -> Field:
    """An array of such numbers. Its shape depends on other fields, so its record must check that."""

    def read(at: Position) -> Any:
        full_name = at.prefix + name
        array = container.Contents({}, at.tensors).tensor(full_name, at.tensors[full_name].shape, dtype)
        for end in (array.min(), array.max()) if array.size else ():
            arguments.real(full_name, end, **limits)
        return array

    return Field(lambda array, at: at.tensors.update({at.prefix + name: array}), read)


def network(prefix: str = "") -> Field:
    """A network without its optimizer state. Its description is the whole section."""

    def write(value: MLP, at: Position) -> None:
        saved = value.to_dict(solver_state=False)
        at.section.update(saved["content"]["network"])
        at.tensors.update({at.prefix + prefix + name: array for name, array in saved["tensors"].items()})

    def read(at: Position) -> MLP:
        assert at.backend
        start = at.prefix + prefix
        own = {key.removeprefix(start): array for key, array in at.tensors.items() if key.startswith(start)}
        saved = container.with_version(container.Contents({"network": {**at.section}}, own))
        at.section.clear()
        return MLP.from_dict(saved, at.backend.xp, at.backend.device)

    return Field(write, read)


def record(make: Callable[..., Any], **fields: Field) -> Field:
    """An object's attributes, in the current section. `make` takes them by name, and may check them."""

    def write(value: Any, at: Position) -> None:
        for attribute, field in fields.items():
            field.write(getattr(value, attribute), at)

    return Field(write, lambda at: make(**{attribute: field.read(at) for attribute, field in fields.items()}))


def section(key: str, field: Field) -> Field:
    """A field in a JSON object of its own."""
    return Field(
        lambda value, at: field.write(value, at._replace(section=at.section.setdefault(key, {}))),
        lambda at: read_whole(field, at._replace(section=at.section.pop(key))),
    )


def sections(key: str, field: Field, shortest: int = 0) -> Field:
    """A list of such objects. The names of the Nth one's tensors start with `KEY.N.`."""

    def positions(items: list[Any], at: Position) -> list[Position]:
        return [at._replace(section=each, prefix=f"{at.prefix}{key}.{n}.") for n, each in enumerate(items)]

    def write(values: list[Any], at: Position) -> None:
        at.section[key] = [{} for _ in values]
        for value, position in zip(values, positions(at.section[key], at), strict=True):
            field.write(value, position)

    def read(at: Position) -> list[Any]:
        return [read_whole(field, each) for each in positions(listed(at.section.pop(key), shortest), at)]

    return Field(write, read)


def read_whole(field: Field, at: Position) -> Any:
    """Read a field that must account for every key of its section."""
    rest = {**at.section}
    value = field.read(at._replace(section=rest))
    if rest:
        raise ValueError(f"it has the unknown keys {sorted(rest)}")
    return value


def listed(saved: Any, shortest: int = 0) -> list[Any]:
    if not isinstance(saved, list) or len(saved) < shortest:
        raise TypeError(f"{str(saved)[:80]} is no list of {shortest} or more")
    return saved
