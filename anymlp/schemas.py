"""The names under which pickles and checkpoints hold an object's fields. They outlast Python's names."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np


class Schema:
    """The saved form of one class.

    kind: the class's name in a file.
    fields: the saved names, separated by spaces. After an attribute is renamed, write `saved=attribute`.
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
        """Return attributes as JSON, under their saved names."""
        return self.without_defaults({name: as_json(value) for name, value in self.saved(values).items()})

    def without_defaults(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Drop added fields that have their old values, so that the rest equals what an older file holds."""
        return {name: v for name, v in saved.items() if name not in self.added or v != self.added[name]}


class Saved:
    """A class that is pickled by its schema. Pickles also name its module, which must stay importable."""

    _schema: ClassVar[Schema] = Schema("", "")
    _kind: ClassVar[str]  # the class's saved name. A user's own class goes by its Python name

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_kind" not in vars(cls):
            cls._kind = cls._schema.kind if "_schema" in vars(cls) else cls.__name__

    def __getstate__(self) -> dict[str, Any]:
        return self._schema.saved(vars(self))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(self._schema.restored(saved))


def as_json(value: Any) -> Any:
    """Turn a setting, such as a solver, into JSON. Of a function it only says that it is one."""
    if dataclasses.is_dataclass(value) or isinstance(value, Saved):
        # A subclass that is no dataclass may have more attributes than the fields that it inherits.
        has_fields = "__dataclass_fields__" in vars(type(value))
        names = [field.name for field in dataclasses.fields(value)] if has_fields else []  # type: ignore[arg-type]
        settings = {name: getattr(value, name) for name in names or vars(value) if not name.startswith("_")}
        if isinstance(value, Saved):
            return {"kind": value._kind} | value._schema.described(settings)
        return {"kind": type(value).__name__} | as_json(settings)
    if isinstance(value, Mapping):
        return {str(name): as_json(each) for name, each in value.items()}
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [as_json(each) for each in value]
    return "function" if callable(value) else value
