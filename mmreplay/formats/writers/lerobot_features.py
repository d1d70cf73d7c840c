"""What each field of a store is called in a LeRobot dataset, and in which form it is kept there."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import Column, checked, columns
from mmreplay.formats.reading import option
from mmreplay.formats.stored import Stored
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.spaces import unbounded

# LeRobot finds frames by these, so they are counted anew, whatever the store's extras say.
COUNTERS = {"timestamp": np.float32} | dict.fromkeys(
    ("frame_index", "episode_index", "index", "task_index"), np.int64
)
DEPTH_BITS = 12
_PREFIXES = {"obs": "observation", "action": "action", "reward": "next.reward"}
_SMALLEST_SIDE = 16  # of what is taken for a picture
_MOST_AXES = 5


@dataclass(frozen=True, eq=False)
class Feature(Column):
    kind: str = "values"  # or "video" or "image"
    former: Any = None  # its entry in the info.json that the store was imported from
    names: Any = None
    depth: Any = None  # what turns the codes of a depth video into metres

    @property
    def is_picture(self) -> bool:
        return self.kind != "values"

    @property
    def is_channels_first(self) -> bool:
        return self.is_picture and self.shape[2] > 4

    @property
    def picture(self) -> tuple[int, ...]:
        """The height, width and channels."""
        return (*self.shape[1:], self.shape[0]) if self.is_channels_first else self.shape

    @property
    def about(self) -> dict[str, Any]:
        """What the former entry said of the camera, and its scale of depth."""
        groups = [(self.former or {}).get(key) for key in ("video_info", "info")]
        if self.depth:
            scale = {f"video.{key}": value for key, value in self.depth.items()}
            groups = [{"depth_unit": "mm"}, *groups, {"is_depth_map": True, **scale}]
        return {key: value for group in groups if isinstance(group, dict) for key, value in group.items()}

    def entry(self) -> dict[str, Any]:
        """For info.json."""
        if not self.is_picture:
            dtype = "string" if self.is_text else self.dtype.name
            return {"dtype": dtype, "shape": list(self.shape or (1,)), "names": self.names}
        entry = {"dtype": self.kind, "shape": list(self.picture), "names": ["height", "width", "channels"]}
        return entry | ({"info": self.about} if self.about else {})


def added(name: str, dtype: Any) -> Feature:
    """One that is no field. A batch is given its values under its name."""
    return Feature(name, (name,), unbounded((), dtype))


def features(stored: Stored) -> list[Feature]:
    """Those of the store's fields. A store that came from LeRobot gets its names back."""
    former, names, depths = (_objects(stored.store_info, key) for key in ("features", "names", "depth"))
    former = {name: entry for name, entry in former.items() if isinstance(entry, dict)}
    fields = columns({group: space for group, space in stored.spaces.items() if group != "next_obs"})
    taken = {_dotted(field.path) for field in fields}
    found = []
    for field in fields:
        name = _name(field, former, taken)
        if name in (*COUNTERS, "task"):
            is_task = (name == "task" and field.is_text) or (
                name == "task_index" and "tasks" in stored.store_info
            )
            if not (is_task or name in former):
                hint = option("rename", f"{field.name}=NAME")
                stored.notes.append(f"left out {field.name}, since LeRobot needs that name; {hint} keeps it")
            continue
        if len(field.shape) > _MOST_AXES:
            raise DatasetError(
                f"{field.name} has more than {_MOST_AXES} axes; {option('drop')} leaves it out"
            )
        labels = names.get(field.name) or former.get(name, {}).get("names")
        depth = depths.get(field.name) if field.dtype == np.uint16 and field.shape[2:] == (1,) else None
        kind = "video" if depth else _kind(field, former.get(name))
        found.append(Feature(name, field.path, field.space, kind, former.get(name), labels, depth))
    checked(found)
    return found


def _objects(info: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := info.get(key), dict) else {}


def _dotted(path: FieldPath) -> str:
    return trees.name(path[1:]).replace("/", ".")


def _name(field: Column, former: dict[str, Any], taken: set[str]) -> str:
    group, name = str(field.path[0]), _dotted(field.path)
    if group == "extras" or name in former:
        return name
    prefix, is_picture = _PREFIXES[group], _kind(field, None) != "values"
    if not name:  # an import lets a group's only column stand for the group
        starts = (prefix, "state", "image") if group == "obs" else (prefix, group)
        left = [
            key
            for key, entry in former.items()
            if key.startswith(starts)
            and key not in taken
            and (entry.get("dtype") in ("video", "image")) == is_picture
            and (is_picture or np.prod(entry.get("shape") or 1) == np.prod(field.shape))
        ]
        usual = prefix if group != "obs" else f"{prefix}.image" if is_picture else f"{prefix}.state"
        return left[0] if len(left) == 1 else usual
    if name == prefix or name.startswith(f"{prefix}."):
        return name
    is_camera = group == "obs" and is_picture
    return f"{prefix}.images.{name.removeprefix('images.')}" if is_camera else f"{prefix}.{name}"


def _kind(field: Column, former: dict[str, Any] | None) -> str:
    """Colour becomes video. Depth and masks are measurements, which must not lose a bit."""
    if len(field.shape) != 3 or field.dtype not in (np.uint8, np.uint16):
        return "values"
    was, (*sides, channels) = (former or {}).get("dtype"), field.shape
    is_bytes = field.dtype == np.uint8
    if was == "video" and channels in ((3,) if is_bytes else (1, 3)):
        return "video"
    if was == "image" and channels in ((1, 3, 4) if is_bytes else (1,)):
        return "image"
    if was is None and min(sides) >= _SMALLEST_SIDE and channels == 1:
        return "image"
    if field.shape[0] == 3 and channels > 4:
        channels, *sides = field.shape
    return (
        "video" if was is None and is_bytes and channels == 3 and min(sides) >= _SMALLEST_SIDE else "values"
    )
