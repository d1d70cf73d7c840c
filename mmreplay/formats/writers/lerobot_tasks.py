"""The task of each step of a LeRobot export, from wherever the store keeps it."""

from typing import Any

import numpy as np

from mmreplay.formats.columns import columns
from mmreplay.formats.reading import option
from mmreplay.formats.stored import Stored
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch, look_up

_KEYS = ("task", "language_instruction")  # RLDS has the second


class Tasks:
    """`texts` has the tasks so far, with their numbers. `fields` are those that `numbers` needs."""

    def __init__(self, stored: Stored, default: str | None) -> None:
        self._stored, self._default = stored, default
        table = stored.store_info.get("tasks")
        table = (
            dict(enumerate(table)) if isinstance(table, list) else table if isinstance(table, dict) else {}
        )
        self._table = {str(number): text for number, text in table.items() if isinstance(text, str)}
        extras = {column.path[1:]: column for column in columns({"extras": stored.spaces.get("extras")})}
        found = [extras[key,] for key in _KEYS if (key,) in extras and extras[key,].is_text]
        if self._table and (index := extras.get(("task_index",))) and index.size == index.dtype.itemsize:
            found.append(index)
        self._field = found[0] if found else None
        self.fields: list[FieldPath] = [column.path for column in found[:1]]
        self.texts: list[str] = []
        if any(str(key).startswith("annotation.") for key, *_ in extras):
            # GR00T's annotations index the same table, so each task has to keep its number.
            count = max((int(key) + 1 for key in self._table if key.isdecimal() and len(key) < 7), default=0)
            self.texts = [self._table.get(str(number), f"unused {number}") for number in range(count)]
        elif self._field and not self._field.is_text:  # those that are still used keep their order
            used = set[Any]()
            for _, batch in stored.batches(self.fields):
                used.update(np.unique(self._field.values(batch)).tolist())
            self.texts = [text for text in dict.fromkeys(map(self._text, sorted(used))) if text is not None]
        self._numbers = {text: number for number, text in reversed(list(enumerate(self.texts)))}
        self._bare, self._disputed = set[int](), set[int]()

    def numbers(self, episode: int, info: dict[str, Any], batch: Batch) -> np.ndarray:
        """For a batch of one episode's steps."""
        own = next((info[key] for key in _KEYS if isinstance(info.get(key), str)), None)
        given = look_up(batch, self._field.path).reshape(-1) if self._field else np.zeros(len(batch["t"]))
        values, firsts, places = np.unique(given, return_index=True, return_inverse=True)
        # An import gives the task both to the steps and to the info, and either may have been changed since.
        # The info's is as it was imported while it still heads the list of the episode's tasks.
        is_stale = isinstance(tasks := info.get("tasks"), list) and tasks[:1] == [own]
        numbers = np.zeros(len(values), np.int64)
        for at in np.argsort(firsts):
            step = self._text(values[at])
            if None not in (own, step) and own != step:
                self._disputed.add(episode)
            text = step if own is None or (is_stale and step is not None) else own
            if text is None and (text := self._default) is None:
                text = ""
                self._bare.add(episode)
            if text not in self._numbers:
                self._numbers[text] = len(self.texts)
                self.texts.append(text)
            numbers[at] = self._numbers[text]
        return numbers[places]

    def _text(self, value: Any) -> str | None:
        if self._field is None:
            return None
        return str(value) if self._field.is_text else self._table.get(f"{value:.0f}")

    def note(self) -> None:
        self._stored.note(
            len(self._bare),
            f"{{}} [episode has|episodes have] an empty task; {option('task')} gives [it|them] one",
        )
        self._stored.note(
            len(self._disputed),
            "in {} episode[|s] the info names another task than the steps do; the info's was taken, "
            "unless it is still the one that was imported",
        )
