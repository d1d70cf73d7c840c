"""RLDS datasets, as TensorFlow Datasets writes them: one record for each episode."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import documents, folders, tfrecord
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.containers.tfrecord import Example
from mmreplay.formats.named.roles import Roles, Texts, choose, constant_texts, episode_notes, under
from mmreplay.formats.readers import tfds
from mmreplay.formats.reading import MOST_INFO_VALUES, Columns, as_json, box, discrete, option, slices
from mmreplay.formats.source import Source, Steps, with_endings, with_next_obs
from mmreplay.schema import arguments, trees
from mmreplay.system.markup import counted

_FLAGS = ("is_first", "is_last", "is_terminal")
_VALUES = ("obs", "action", "reward", "next_obs", "extras")
_TASKS = ("language_instruction", "observation/natural_language_instruction")  # as in Open X-Embodiment
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_USUAL = {"obs": "observation", "action": "action", "reward": "reward"}
Shards = dict[str, tuple[str, int]]  # by each file's name: its split, and how many episodes it should hold


def matches(path: Path) -> bool:
    return bool(_roots(path))


@contextlib.contextmanager
def read(
    path: Path,
    *,
    choice: Choice,
    split: str | None = None,
    last_action: str | None = None,
    columns: Columns = None,
    ending: str | None = None,
) -> Iterator[Source]:
    if last_action is not None:
        arguments.one_of("last_action", last_action, ("keep", "drop"))
    root, notes = folders.only(_roots(path), "features.json"), list[str]()
    about = documents.read(root, "dataset_info.json")
    file = path.name if path.is_file() and ".tfrecord" in path.name else None
    split, shards = _shards(root, about, split, file, notes)
    dataset = _Dataset(root, shards, columns, notes, choice)
    keys = ("name", "version", "description", "citation")
    info = {key: about.values[key] for key in keys if key in about.values} | {"split": split}
    # TFDS's converter of D4RL appends zeros to an episode, or the whole file's last observation.
    steps = dataset.steps(last_action, invents_finals=about.get("name", str).startswith("d4rl_"))
    source = dataset.roles.source(steps, total=dataset.total, info=info, notes=notes, is_chosen=True)
    yield with_endings(source, ending)


def _roots(path: Path) -> list[Path]:
    def is_dataset(folder: Path) -> bool:
        return (folder / "features.json").is_file()

    if path.is_file() and (".tfrecord" in path.name or path.name in ("features.json", "dataset_info.json")):
        return folders.find(path.parent, is_dataset, 0)
    return folders.find(path, is_dataset, 3)  # <name>/<config>/<version>


def _shards(
    root: Path, about: Document, split: str | None, file: str | None, notes: list[str]
) -> tuple[str, Shards]:
    if (container := about.get("fileFormat", str, "tfrecord")) != "tfrecord":
        raise DatasetError(f"fileFormat in dataset_info.json is {container!r}, and only tfrecord can be read")
    dataset = about.get("name", str)
    splits = {entry.get("name", str): _split_shards(dataset, entry) for entry in about.members("splits")}
    if not splits:
        raise DatasetError("splits in dataset_info.json is empty")
    for name, shards in splits.items():
        if file in shards and split in (None, name, "all"):
            if len(shards) > 1:
                notes.append(f"read only the given one of the {len(shards):,} files of the split {name}")
            return name, {file: shards[file]}
    if file is not None:
        raise DatasetError(f"dataset_info.json does not list this file{f' under {split}' if split else ''}")
    present = [name for name, shards in splits.items() if any((root / shard).exists() for shard in shards)]
    if split == "all":  # which TFDS allows as no split's name
        notes += [f"skipped the split {name}: its files are absent" for name in splits if name not in present]
        splits[split] = {
            file: each for name in present or list(splits) for file, each in splits[name].items()
        }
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
        raise DatasetError(f"it has no split {split!r}; {option('split')} is one of {', '.join(splits)}, all")
    if not splits[split]:
        raise DatasetError(f"the split {split} in dataset_info.json lacks shardLengths")
    for shard in splits[split]:
        if not folders.inside(root, shard).exists():
            raise DatasetError(f"{shard} is missing, though name and splits in dataset_info.json call for it")
        folders.check_fetched(root / shard, shard)
    return split, splits[split]


def _split_shards(dataset: str, split: Document) -> Shards:
    lengths, shards = split.each("shardLengths", int, []), {}
    for number, length in enumerate(lengths):
        index, count = f"{number:05d}", f"{len(lengths):05d}"
        name = folders.fill(
            split.get("filepathTemplate", str, None) or _TEMPLATE,
            f"filepathTemplate in {split.name}",
            DATASET=dataset,
            SPLIT=split.get("name", str),
            FILEFORMAT="tfrecord",
            SHARD_INDEX=index,
            NUM_SHARDS=count,
            SHARD_X_OF_Y=f"{index}-of-{count}",
        )
        shards[name] = split.get("name", str), length
    return shards


class _Dataset:
    def __init__(
        self, root: Path, shards: Shards, columns: Columns, notes: list[str], choice: Choice
    ) -> None:
        self._records = choice.episodes and choice.among(range(sum(count for _, count in shards.values())))
        self._root, self._shards, self._notes, self._remarks = root, shards, notes, Counter[str]()
        self._features: dict[str, tfds.Feature] = {}
        self._metadata: list[tfds.Feature] = []
        for feature in tfds.features(documents.read(root, "features.json")):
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
            name: texts[name].space() if name in texts else self._space(name, shape, chosen)
            for name, shape in self._shapes.items()
            if name not in self._constants
        }
        self._tasks = [name for name in _TASKS if name in texts and not texts[name].varies]
        self._constants = [name for name in self._constants if not choice.drops(("extras", name))]
        self.roles = Roles(spaces, chosen, choice=choice)
        self._outcomes = [*chosen["action"], *chosen["reward"]]

    def _space(self, name: str, shape: tfds.Shape, chosen: dict[str, list[str]]) -> Any:
        feature = self._features[name]
        if feature.classes and not shape and name in chosen["action"]:
            return discrete(feature.classes, feature.dtype)
        return box(name, shape, feature.dtype)

    def _examples(self) -> Iterator[tuple[Example, int, str]]:
        """The chosen records, with their rows and their split."""
        end = 0
        for name, (split, declared) in self._shards.items():
            start, end, found = end, end + declared, 0
            if self._records and self._records.isdisjoint(range(start, end)):
                continue
            for example in tfrecord.examples(folders.existing(self._root, name)):
                if not self._records or start + found in self._records:
                    yield example, self._flags["is_first"].count(example), split
                found += 1
            if found != declared:
                raise DatasetError(
                    f"{name} has {counted(found, 'episode')}, but dataset_info.json says {declared:,}"
                )

    def _survey(self) -> tuple[dict[str, tfds.Shape], dict[str, Texts]]:
        """A first pass, where features.json leaves a shape or the length of a text open."""
        features = self._features
        shapes: dict[str, set[Any]] = {n: {f.shape} if f.is_fixed else set() for n, f in features.items()}
        texts = {name: Texts() for name in features if features[name].encoding == "text"}
        for name in [name for name in texts if shapes[name] != {()}]:
            self._notes.append(f"skipped steps/{name}: a list of texts cannot be stored")
            del texts[name], shapes[name]
        unknown = [name for name in shapes if not shapes[name]]
        for episode, (example, rows, _) in enumerate(self._examples() if texts or unknown else ()):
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

    def steps(self, last_action: str | None, invents_finals: bool) -> Iterator[Steps]:
        for example, rows, split in self._examples():
            if not rows:
                self._remarks["there is no step, so nothing was imported"] += 1
                continue
            flags = {name: np.zeros(rows, bool) for name in _FLAGS}
            flags |= {name: flag.reader(example, rows, ())(rows) != 0 for name, flag in self._flags.items()}
            ends = self._ends(flags)
            is_final = self._finals(example, ends, flags["is_last"], last_action)
            precedes_final = np.r_[is_final[1:], False] & ~ends
            marks = self._endings(flags, ends, precedes_final)
            marks["has_next_obs"] = ~ends & ~(precedes_final & invents_finals)
            if invents_finals and precedes_final.any():
                self._remarks["the final observation is one that TFDS made up, so it is unknown"] += 1
            if (is_final & np.r_[True, ends[:-1]]).any():
                self._remarks["there is no step, so nothing was imported"] += 1
            starts = np.r_[True, ends[:-1]] & ~is_final
            for part, piece in self._pieces(example, rows):
                kept = part.start + np.flatnonzero(~is_final[part])
                fields = {name: getattr(piece, name) for name in _VALUES}
                infos = {
                    row: {"split": split} | self._info(example, rows, bool(kept[row] or flags["is_first"][0]))
                    for row in np.flatnonzero(starts[kept]).tolist()
                }
                yield Steps(**trees.take(fields, kept - part.start), **trees.take(marks, kept), infos=infos)
        self._notes += episode_notes(self._remarks)

    def _ends(self, flags: dict[str, np.ndarray]) -> np.ndarray:
        """The last row of each episode in a record. Some datasets repeat a flag, which resets nothing."""
        is_first, is_last = flags["is_first"], flags["is_last"]
        resets = (is_first[1:] & (is_last[:-1] | ~is_first[:-1])) | (is_last[:-1] & ~is_last[1:])
        if resets.any():
            self._remarks["flags show a reset within the record, so a new episode was begun there"] += 1
        ends = np.r_[resets, True]
        if ((is_last | flags["is_terminal"]) & ~ends).any():
            self._remarks["flags before the last row were ignored"] += 1
        return np.asarray(ends)

    def _finals(
        self, example: Example, ends: np.ndarray, is_last: np.ndarray, last_action: str | None
    ) -> np.ndarray:
        """The rows that are only a final observation."""
        if last_action:
            return ends & (last_action == "drop")
        rows, is_real = len(ends), ~is_last
        for name in self._outcomes:
            take = self._features[name].reader(example, rows, self._shapes[name])
            for part in slices(rows, self.roles.row_bytes):
                values = take(part.stop - part.start).reshape(part.stop - part.start, -1)
                is_real[part] |= (values.astype(bool) & (values == values)).any(axis=1)  # neither 0 nor NaN
        hint = f"so the last row is a step; {option('last_action', 'drop')} ends before it"
        if (ends & ~is_last).any():
            self._remarks[f"is_last is not set, {hint}"] += 1
        if (ends & is_last & is_real).any():
            self._remarks[f"the is_last row has an action or a reward, {hint}"] += 1
        return np.asarray(ends & ~is_real)

    def _endings(
        self, flags: dict[str, np.ndarray], ends: np.ndarray, precedes_final: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The flags of each row as a step. A final observation's belong to the step before it."""
        terminated = ends & flags["is_terminal"]
        # Without is_terminal, the reason is unknown.
        truncated = ends & flags["is_last"] & ~terminated & ("is_terminal" in self._flags)
        marks = {"is_last": ends, "terminated": terminated, "truncated": truncated}
        return {name: mark | (precedes_final & np.roll(mark, -1)) for name, mark in marks.items()}

    def _pieces(self, example: Example, rows: int) -> Iterator[tuple[slice, Steps]]:
        readers = {
            name: self._features[name].reader(example, rows, shape, keeps=True)
            for name, shape in self._shapes.items()
            if name in self.roles.needed
        }
        parts = list(slices(rows, self.roles.row_bytes))
        values = ({name: take(part.stop - part.start) for name, take in readers.items()} for part in parts)
        return zip(parts, with_next_obs(map(self.roles.steps, values)), strict=True)

    def _info(self, example: Example, rows: int, has_start: bool) -> dict[str, Any]:
        info: dict[str, Any] = {}
        for feature in self._metadata:
            count = feature.count(example) if feature.lengths else 1
            shapes = feature.shapes(example, count) if count else {feature.shape}
            shape = shapes.pop() if len(shapes) == 1 else None
            if shape is None or count * math.prod(shape) > MOST_INFO_VALUES:
                self._remarks[f"{feature.key} was skipped, as too large or uneven for an info"] += 1
                continue
            values = np.empty((count, 0))
            if count and all(shape):
                values = feature.reader(example, count, shape)(count)
            name = feature.key.removeprefix("episode_metadata/")
            info[name] = as_json(values if feature.lengths else values[0])
        for name in self._constants:
            info[name] = self._features[name].reader(example, rows, ())(1)[0]
        for name in self._tasks:
            if task := self._features[name].reader(example, rows, ())(1)[0]:
                info.setdefault("task", task)
        return info if has_start else {**info, "has_start": False}
