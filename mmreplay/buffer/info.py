"""`buffer.info`: a dict whose changes go to the store's infos."""

import copy
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any

from mmreplay.errors import SchemaError
from mmreplay.storage.format.infos import Infos, to_json
from mmreplay.storage.format.manifest import Manifest


class Info(dict[str, Any]):
    """A dict that refuses what is not JSON. Changes deeper inside its values are found at the next commit."""

    def __init__(self, before_change: Callable[[], None]) -> None:
        self._before_change = before_change
        self._guard = threading.RLock()
        self._known: dict[str, str] = {}  # as JSON, what the infos had when this dict last agreed with them

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __ior__(self, other: Any) -> "Info":  # type: ignore[misc, override]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def update(self, *other: Any, **named: Any) -> None:
        self._change(super().update, json.loads(to_json("info", dict(*other, **named))))

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, *arguments: Any) -> Any:
        return self._change(super().pop, *arguments)

    def popitem(self) -> Any:
        return self._change(super().popitem)

    def clear(self) -> None:
        self._change(super().clear)

    def _change(self, change: Callable[..., Any], *arguments: Any) -> Any:
        self._before_change()
        with self._guard:
            return change(*arguments)

    def read_only(self, refuse: Callable[[], None]) -> "Info":
        """A deep copy, which calls `refuse` before a change."""
        frozen = Info(refuse)
        with self._guard:
            dict.update(frozen, copy.deepcopy(dict(self)))
        return frozen

    def replace(self, values: Any) -> None:
        """Makes it equal to another mapping."""
        if not isinstance(values, Mapping):
            raise SchemaError(f"info must be a dict, not {type(values).__name__}")
        new = json.loads(to_json("info", dict(values)))
        self.update(new)
        for key in self.keys() - new.keys():
            self.pop(key)

    def exchange(self, infos: Infos, manifest: Manifest | None) -> SchemaError | None:
        """Gives its changes to the infos. With a manifest, it then takes over the changes of other handles.

        Returns an error for a value that has stopped being JSON; the rest goes through.
        """
        with self._guard:
            error = None
            texts = {key: text for key, text in self._known.items() if key in self}
            for key, value in self.items():
                try:
                    texts[key] = to_json(f"info[{key!r}]", value)
                except SchemaError as refusal:
                    error = refusal
            changed = [key for key in self._known | texts if self._known.get(key) != texts.get(key)]
            infos.set_info({key: texts.get(key) for key in changed})
            self._known = texts
            if manifest is not None:
                self._follow(infos.info(manifest))
            return error

    def _follow(self, texts: dict[str, str]) -> None:
        # Values that did not change stay the same objects, since callers may hold them.
        for key in self._known.keys() - texts.keys():
            super().pop(key, None)
        super().update({key: json.loads(text) for key, text in texts.items() if self._known.get(key) != text})
        self._known = texts
