"""RLDS datasets, as TensorFlow Datasets writes them: one record for each episode."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import arguments, trees
from mmreplay.errors import DatasetError
from mmreplay.formats import folders, tfds, tfrecord
from mmreplay.formats.reading import MOST_INFO_VALUES, Columns, as_json, box, option, slices
from mmreplay.formats.roles import Roles, Tally, Texts, choose, constant_texts, under
from mmreplay.formats.source import Source, Steps, with_next_obs
from mmreplay.formats.tfrecord import Example

_FLAGS = ("is_first", "is_last", "is_terminal")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_USUAL = {"obs": "observation", "action": "action", "reward": "reward"}
Shards = dict[str, int]  # each file's name, and how many episodes it should hold


def matches(path: Path) -> bool:
    return bool(_roots(path))


@contextlib.contextmanager
def read(
    path: Path, *, split: str | None = None, last_action: str | None = None, columns: Columns = None
) -> Iterator[Source]:
    if last_action is not None:
        arguments.one_of("last_action", last_action, ("keep", "drop"))
    root, notes = folders.only(_roots(path), "features.json"), list[str]()
    about = folders.read_json(root, "dataset_info.json")
    file = path.name if path.is_file() and ".tfrecord" in path.name else None
    split, shards = _shards(root, about, split, file, notes)
    dataset = _Dataset(root, shards, columns, notes)
    info = {key: about[key] for key in ("name", "version", "description", "citation") if key in about}
    steps = dataset.steps(last_action)
    yield dataset.roles.source(steps, total=dataset.total, info={**info, "split": split}, notes=notes)


def _roots(path: Path) -> list[Path]:
    def is_dataset(folder: Path) -> bool:
        return (folder / "features.json").is_file()

    if path.is_file() and (".tfrecord" in path.name or path.name in ("features.json", "dataset_info.json")):
        return folders.find(path.parent, is_dataset, 0)
    return folders.find(path, is_dataset, 3)  # <name>/<config>/<version>


def _shards(
    root: Path, about: Any, split: str | None, file: str | None, notes: list[str]
) -> tuple[str, Shards]:
    if (container := about.get("fileFormat", "tfrecord")) != "tfrecord":
        raise DatasetError(f"its files are {container}, and only tfrecord can be read")
    splits = {entry["name"]: _split_shards(about["name"], entry) for entry in about.get("splits", [])}
    for name, shards in splits.items():
        if file in shards and split in (None, name):
            if len(shards) > 1:
                notes.append(f"read only the given one of the {len(shards):,} files of the split {name}")
            return name, {file: shards[file]}
    if file is not None:
        raise DatasetError(f"dataset_info.json does not list this file{f' under {split}' if split else ''}")
    present = [name for name, shards in splits.items() if any((root / shard).exists() for shard in shards)]
    if split is None:
        choices = present or list(splits)
        if "train" not in choices and len(choices) != 1:
            raise DatasetError(f"it has no split train; give {option('split')}, one of {', '.join(choices)}")
        split = "train" if "train" in choices else choices[0]
        for name in splits:
            if name != split:
                why = f"{option('split', name)} reads it" if name in present else "its files are absent"
                notes.append(f"skipped the split {name}: {why}")
    if split not in splits:
        raise DatasetError(f"it has no split {split!r}; {option('split')} is one of {', '.join(splits)}")
    for shard in splits[split]:
        folders.existing(root, shard)
    return split, splits[split]


def _split_shards(dataset: str, split: Any) -> Shards:
    lengths, shards = split.get("shardLengths", []), {}
    for number, length in enumerate(lengths):
        index, count = f"{number:05d}", f"{len(lengths):05d}"
        name = folders.fill(
            split.get("filepathTemplate") or _TEMPLATE,
            DATASET=dataset,
            SPLIT=split["name"],
            FILEFORMAT="tfrecord",
            SHARD_INDEX=index,
            NUM_SHARDS=count,
            SHARD_X_OF_Y=f"{index}-of-{count}",
        )
        shards[name] = int(length)
    return shards


class _Dataset:
    def __init__(self, root: Path, shards: Shards, columns: Columns, notes: list[str]) -> None:
        self._root, self._shards, self._notes, self._tally = root, shards, notes, Tally(notes)
        self._features: dict[str, tfds.Feature] = {}
        self._metadata: list[tfds.Feature] = []
        for feature in tfds.features(folders.read_json(root, "features.json")):
            if not feature.is_readable:
                notes.append(f"skipped {feature.key}: its type ({feature.encoding}) cannot be stored")
            elif feature.key.startswith("steps/") and feature.lengths:
                self._features[feature.key.removeprefix("steps/")] = feature
            else:
                self._metadata.append(feature)
        if "is_first" not in self._features:
            raise DatasetError("it is a TensorFlow dataset, but not RLDS: features.json lacks steps/is_first")
        self._flags = {name: self._features.pop(name) for name in _FLAGS if name in self._features}
        self.total = 0
        self._shapes, texts = self._survey()
        usual = {field: under(group, self._shapes) for field, group in _USUAL.items()}
        chosen = choose(columns, usual, self._shapes)
        self._constants = constant_texts(texts, chosen)
        spaces = {
            name: texts[name].space() if name in texts else box(name, shape, self._features[name].dtype)
            for name, shape in self._shapes.items()
            if name not in self._constants
        }
        self.roles = Roles(spaces, chosen)

    def _examples(self) -> Iterator[tuple[Example, int]]:
        for name, declared in self._shards.items():
            found = 0
            for record in tfrecord.records(folders.existing(self._root, name)):
                example, found = Example(record), found + 1
                yield example, self._flags["is_first"].count(example)
            if found != declared:
                raise DatasetError(f"{name} has {found:,} episodes, but dataset_info.json says {declared:,}")

    def _survey(self) -> tuple[dict[str, tfds.Shape], dict[str, Texts]]:
        """A first pass, where features.json leaves a shape or the length of a text open."""
        features = self._features
        shapes: dict[str, set[Any]] = {n: {f.shape} if f.is_fixed else set() for n, f in features.items()}
        texts = {name: Texts() for name in features if features[name].encoding == "text"}
        for name in [name for name in texts if shapes[name] != {()}]:
            self._notes.append(f"skipped steps/{name}: a list of texts cannot be stored")
            del texts[name], shapes[name]
        unknown = [name for name in shapes if not shapes[name]]
        for episode, (example, rows) in enumerate(self._examples() if texts or unknown else ()):
            self.total += rows
            for name, seen in texts.items():
                take = features[name].reader(example, rows, ())
                seen.see(episode, (take(1)[0] for _ in range(rows)))
            for name in unknown:
                if rows and len(shapes[name]) < 2:
                    shapes[name] |= features[name].shapes(example, rows)
        for name in unknown:
            if len(shapes[name]) != 1 or any(shape is None or 0 in shape for shape in shapes[name]):
                self._notes.append(f"skipped steps/{name}: it is empty, or its shape differs between steps")
                del shapes[name]
        return {name: found.pop() for name, found in shapes.items()}, texts

    def steps(self, last_action: str | None) -> Iterator[Steps]:
        for example, rows in self._examples():
            flags = {name: np.zeros(rows, bool) for name in _FLAGS}
            if rows:
                flags |= {n: flag.reader(example, rows, ())(rows) != 0 for n, flag in self._flags.items()}
            drops = last_action == "drop" if last_action else bool(flags["is_last"][-1:].any())
            if rows <= drops:
                self._tally.count("there is no step, so nothing was imported")
                continue
            if not last_action and not drops:
                hint = option("last_action", "drop")
                self._tally.count(f"is_last is not set, so the last row is a step; {hint} ends before it")
            if flags["is_first"][1:].any() or flags["is_last"][:-1].any() or flags["is_terminal"][:-1].any():
                self._tally.count("flags in the middle of the record were ignored")
            for piece, is_final in self._episode(example, rows, drops, warns=not last_action):
                if is_final:
                    piece.is_last = np.arange(len(piece)) == len(piece) - 1
                    piece.terminated = piece.is_last & flags["is_terminal"][-1]
                    if "is_terminal" in self._flags:  # without it, the reason is unknown
                        piece.truncated = piece.is_last & flags["is_last"][-1] & ~piece.terminated
                    piece.infos = {0: self._info(example, rows, bool(flags["is_first"][0]))}
                yield piece
        self._tally.finish()

    def _episode(self, example: Example, rows: int, drops: bool, warns: bool) -> Iterator[tuple[Steps, bool]]:
        readers = {
            name: self._features[name].reader(example, rows, shape)
            for name, shape in self._shapes.items()
            if name not in self._constants
        }
        counts = (part.stop - part.start for part in slices(rows, self.roles.row_bytes))
        pieces = (self.roles.steps({name: take(count) for name, take in readers.items()}) for count in counts)
        left = rows - drops
        for piece in with_next_obs(pieces):
            if len(piece) > left:
                lost = trees.leaves((piece.action, piece.reward))
                if warns and any(np.any(values[-1:].astype(bool)) for values in lost):
                    hint = option("last_action", "keep")
                    self._tally.count(f"the is_last row's action or reward is dropped, but not 0; see {hint}")
                piece = _head(piece, left)
            left -= len(piece)
            if len(piece):
                yield piece, not left

    def _info(self, example: Example, rows: int, has_start: bool) -> dict[str, Any]:
        info: dict[str, Any] = {}
        for feature in self._metadata:
            count = feature.count(example) if feature.lengths else 1
            shapes = feature.shapes(example, count) if count else {feature.shape}
            shape = shapes.pop() if len(shapes) == 1 else None
            if shape is None or count * math.prod(shape) > MOST_INFO_VALUES:
                self._tally.count(f"{feature.key} was skipped, as too large or uneven for an episode's info")
                continue
            values = np.empty((count, 0))
            if count and all(shape):
                values = feature.reader(example, count, shape)(count)
            name = feature.key.removeprefix("episode_metadata/")
            info[name] = as_json(values if feature.lengths else values[0])
        for name in self._constants:
            info[name] = self._features[name].reader(example, rows, ())(1)[0]
        return info if has_start else {**info, "has_start": False}


def _head(piece: Steps, rows: int) -> Steps:
    names = ("obs", "action", "reward", "next_obs", "has_next_obs", "extras")
    return Steps(**trees.take({name: getattr(piece, name) for name in names}, slice(rows)))
