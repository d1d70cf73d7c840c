"""MushroomRL's zip files, written without its base class so that it need not be installed."""

import copy
import os
import pickle
from typing import Any, Self
from zipfile import ZipFile

from mmreplay.compat._saving import replacing
from mmreplay.errors import SchemaError
from mmreplay.schema.arguments import local_path


class _Config(dict[str, Any]):
    """The release unpacks exactly three values, while the dev branch also asks for `logger_attributes`."""

    def __missing__(self, key: str) -> dict[str, Any]:
        return {}


class Saveable:
    """MushroomRL's loader makes a bare instance, sets `_saved` from its file, and calls `_post_load`."""

    _saved: dict[str, Any]

    def save(self, path: str | os.PathLike[str], full_save: bool = False) -> None:
        with replacing(path) as file, ZipFile(file, "w") as zip_file:
            self.save_zip(zip_file, full_save)

    def save_zip(self, zip_file: ZipFile, full_save: bool, folder: str = "") -> None:
        config = _Config(type=type(self), save_attributes={"_saved": "pickle"}, primitive_dictionary={})
        for name, value in ("_saved.pickle", self._to_save(full_save)), ("config", config):
            with zip_file.open(f"{folder}/{name}" if folder else name, "w", force_zip64=True) as file:
                pickle.dump(value, file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. Like MushroomRL's, it unpickles, so the file must be trusted."""
        if not (path := local_path(path)).exists():
            raise SchemaError(f"there is no file to load at {path}")
        with ZipFile(path) as zip_file:
            kind = pickle.loads(zip_file.read("config"))["type"]
            if not issubclass(kind, cls):
                raise SchemaError(f"{path} holds a {kind.__module__}.{kind.__name__}, not a {cls.__name__}")
            loaded = kind.__new__(kind)
            with zip_file.open("_saved.pickle") as file:
                loaded._saved = pickle.load(file)
        loaded._post_load()
        return loaded

    def copy(self) -> Self:
        """A deep copy. That of a memory has a temporary folder of its own."""
        return copy.deepcopy(self)

    def _to_save(self, full_save: bool) -> dict[str, Any]:
        return dict(vars(self))

    def _post_load(self) -> None:
        vars(self).update(vars(self).pop("_saved"))
