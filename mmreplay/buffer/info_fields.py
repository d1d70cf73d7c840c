"""`fields=["info/<key>"]`: one key of the episodes' infos, as an array with a row for each step."""

import contextlib
import copy
import json
from typing import Any

import numpy as np

from mmreplay.buffer.engine import Engine
from mmreplay.errors import SchemaError
from mmreplay.sampling.plan import Convert
from mmreplay.storage.format.journal import decoding

_LACKING = {"b": False, "i": -1, "f": np.nan}
_MOST_WITHOUT_INFO = 1 << 16  # episodes that are remembered, since a ring brings new ones for ever


class InfoFields:
    """Makes the functions that turn a batch's episodes into values. Its caller holds `engine.reading`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._columns: dict[str, _Column] = {}

    def __call__(self, group: str, key: str) -> Convert:
        if key not in self._columns:
            self._columns[key] = self._engine.read(_Column, self._engine, key)
        return self._columns[key].values if group == "info" else self._columns[key].presence


class _Column:
    """It looks at all infos once, so that a dtype does not depend on which episodes a batch holds."""

    def __init__(self, engine: Engine, key: str) -> None:
        self._engine, self._key = engine, key
        self._parsed: dict[int, tuple[str, Any]] = {}  # by episode, its info's JSON and the key's value
        self._values: dict[int, Any] = {}  # those that hold for this edition of the infos and these commits
        self._edition: object = None
        self._standings: object = None
        self._lacking: np.ndarray | None = None  # stands in for a value, and has the dtype and shape of all
        manifest = engine.reader.view.manifest
        self._path = manifest.journal("notes").path
        self._look_up(engine.committer.infos.described(manifest))
        if self._lacking is None:
            keys = {name for text, _ in self._parsed.values() for name in self._parse(text)} - {key}
            others = f"there are {', '.join(map(repr, sorted(keys))):.400}" if keys else "none has any"
            raise SchemaError(f"no episode's info has a value for the key {key!r}; {others}")

    def _parse(self, text: str) -> dict[str, Any]:
        with decoding(self._path):
            info = json.loads(text)
        return info if isinstance(info, dict) else {}

    def _look_up(self, episodes: list[int]) -> list[Any]:
        """Each one's value or None."""
        view, infos = self._engine.reader.view, self._engine.committer.infos
        edition = infos.edition(view.manifest)
        is_current = edition is self._edition and view.standings is self._standings
        if not is_current or len(self._values) > len(self._parsed) + _MOST_WITHOUT_INFO:
            self._values, self._edition, self._standings = {}, edition, view.standings
        if new := list(set(episodes).difference(self._values)):
            texts = infos.texts(view.manifest, [standing.commit for standing in view.standings], new)
            self._values |= zip(new, map(self._value, new, texts), strict=True)
        return [self._values[episode] for episode in episodes]

    def _value(self, episode: int, text: str | None) -> Any:
        if text is None:
            return None
        if self._parsed.get(episode, (None,))[0] != text:
            self._parsed[episode] = text, self._admit(self._parse(text).get(self._key))
        return self._parsed[episode][1]

    def _admit(self, value: Any) -> Any:
        """Widens the dtype to hold a value. Returns that, as an array if it is a list of numbers."""
        if value is None:
            return None
        array, old = np.array("" if isinstance(value, str) else None, object), self._lacking
        if not isinstance(value, str):
            with contextlib.suppress(ValueError):  # a ragged list
                array = numbers if (numbers := np.array(value)).dtype.kind in _LACKING else array
        is_numeric = array.dtype != object
        if is_numeric and (old is None or (old.dtype != object and old.shape == array.shape)):
            dtype = array.dtype if old is None else np.promote_types(old.dtype, array.dtype)
            if old is None or dtype != old.dtype:
                self._lacking = np.full(array.shape, _LACKING[dtype.kind], dtype)
        elif old is None:
            self._lacking = array
        elif not (isinstance(value, str) and old.dtype == object):
            self._lacking = np.array(None)
        return array if array.ndim else value

    def values(self, episodes: np.ndarray) -> np.ndarray:
        found, lacking = self._look_up(episodes.ravel().tolist()), self._lacking
        assert lacking is not None
        filler = lacking[()]
        found = [filler if value is None else value for value in found]
        if filler is None:  # copies, since the caller may change a list or a dict
            plain = (v.tolist() if isinstance(v, np.ndarray) else copy.deepcopy(v) for v in found)
            table = np.fromiter(plain, object, len(found))
        else:
            table = np.array(found, lacking.dtype)
        return table.reshape(episodes.shape + lacking.shape)

    def presence(self, episodes: np.ndarray) -> np.ndarray:
        found = self._look_up(episodes.ravel().tolist())
        return np.array([value is not None for value in found], bool).reshape(episodes.shape)
