"""Following an episode for a copy. Links have no checksums, so each one that is taken is tested."""

from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.errors import CorruptError
from mmreplay.storage.reading.files import ADVICE


def follow(buffer: ReplayBuffer, first: Any, length: int, last: Any) -> np.ndarray:
    """The ids of `length` steps from `first` on, in an episode that is known to go on as far as `last`."""
    ids = engine_of(buffer).follow(int(first), length)
    found = buffer.get(np.append(ids, last), fields=("episode", "t"))
    is_own = (found["episode"] == found["episode"][-1]).all() and (np.diff(found["t"][:-1]) == 1).all()
    if len(ids) < length or not is_own:
        raise CorruptError(f"{buffer.path} has a wrong link after step {first}; {ADVICE}")
    return ids
