"""The names under which pickles and checkpoints hold an object's fields. They outlast Python's names."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np


class Schema:
    """The saved form of one class.

    kind: the class's name in a file.
    fields: the saved names, apart by spaces. After an attribute is renamed, write `saved=attribute`.
    added: the fields that came later, each with the value that an older file means.
    """

    def __init__(self, kind: str, fields: str, **added: Any) -> None:
        self.kind, self.added = kind, added
        pairs = (field.partition("=") for field in (*fields.split(), *added))
        self.attributes = {saved: attribute or saved for saved, _, attribute in pairs}

    def saved(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Attributes under their saved names. Those that a user has added keep their own."""
        names = {attribute: saved for saved, attribute in self.attributes.items()}
        return {names.get(name, name): value for name, value in values.items()}

    def restored(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return {self.attributes.get(name, name): value for name, value in {**self.added, **saved}.items()}

    def described(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """As JSON, without added fields at their old values, so that it equals what an older file holds."""
        found = {name: as_json(value) for name, value in self.saved(values).items()}
        return {name: v for name, v in found.items() if name not in self.added or v != self.added[name]}


class Saved:
    """A class that is pickled by its schema. Pickles also name its module, which must stay importable."""

    _schema: ClassVar[Schema] = Schema("", "")

    def __getstate__(self) -> dict[str, Any]:
        return self._schema.saved(vars(self))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(self._schema.restored(saved))


def kind_of(value: Saved) -> str:
    """The saved name of an object's class. A user's own class goes by its Python name."""
    return value._schema.kind if "_schema" in vars(type(value)) else type(value).__name__


def as_json(value: Any) -> Any:
    """A setting, such as a solver, as plain data. Of a function it only says that it is one."""
    if dataclasses.is_dataclass(value) or isinstance(value, Saved):
        names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        settings = {name: getattr(value, name) for name in names or vars(value) if not name.startswith("_")}
        if isinstance(value, Saved):
            return {"kind": kind_of(value)} | value._schema.described(settings)
        return {"kind": type(value).__name__} | as_json(settings)
    if isinstance(value, Mapping):
        return {str(name): as_json(each) for name, each in value.items()}
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [as_json(each) for each in value]
    return "function" if callable(value) else value
