"""XuanCe's buffer for recurrent agents, which draws windows from whole episodes."""

import operator
from collections import deque
from typing import Any

import numpy as np

from mmreplay.compat._home import Location
from mmreplay.compat.xuance._base import OnDisk, each
from mmreplay.compat.xuance._episodes import EpisodeBuffer, Queue, read_windows
from mmreplay.errors import NotEnoughData


class RecurrentOffPolicyBuffer(OnDisk):
    """The newest `buffer_size // n_envs` episodes of all environments. `ptr` and `size` count episodes."""

    _storage = property(operator.attrgetter("_queue"))

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        auxiliary_shape: Any,
        n_envs: int,
        buffer_size: int,
        batch_size: int,
        episode_length: int,
        lookup_length: int,
        *,
        path: Location = None,
    ) -> None:
        super().__init__(observation_space, action_space, auxiliary_shape, n_envs, buffer_size)
        self.batch_size, self.episode_length, self.lookup_length = batch_size, episode_length, lookup_length
        obs, action = (each(list, shapes) for shapes in self._shapes())
        settings = {"the number of episodes": self.n_size, "observation_space": obs, "action_space": action}
        self._queue = Queue(path, self.n_size, settings)

    @property
    def memory(self) -> deque[Any]:
        """The episodes, oldest first. Their lists are read from disk when asked for."""
        return self._queue.episodes

    @property
    def size(self) -> int:
        return len(self.memory)

    def can_sample(self) -> bool:
        return self.size >= self.batch_size

    def store(self, episode: EpisodeBuffer) -> None:
        self._queue.append(episode)

    def sample(self) -> dict[str, Any]:
        """Windows of W steps, and so W + 1 observations. W is at most the shortest episode that is drawn."""
        if not (episodes := self.memory):
            raise NotEnoughData("the buffer is empty")
        picks = [episodes[index] for index in np.random.randint(0, len(episodes), self.batch_size).tolist()]
        lengths = np.array([len(episode) for episode in picks])
        width = min(self.lookup_length, self.episode_length, int(lengths.min()))
        obs, actions, rewards, terminals = read_windows(
            picks, np.random.randint(0, lengths - width + 1), width
        )
        return {
            "obs": obs,
            "actions": actions,
            "rewards": rewards,
            "terminals": terminals,
            "batch_size": self.batch_size,
        }

    def clear(self, *args: Any) -> None:
        self._queue.clear()
