"""Stands in for `xuance.common.memory_tools` of XuanCe 1.4.4, with the steps on disk."""

from mmreplay.compat.xuance._base import Buffer, create_memory, sample_batch, store_element
from mmreplay.compat.xuance._episodes import EpisodeBuffer
from mmreplay.compat.xuance._on_policy import DummyOnPolicyBuffer, DummyOnPolicyBuffer_Atari
from mmreplay.compat.xuance._prioritized import PerOffPolicyBuffer
from mmreplay.compat.xuance._recurrent import RecurrentOffPolicyBuffer
from mmreplay.compat.xuance._rings import (
    DummyOffPolicyBuffer,
    DummyOffPolicyBuffer_Atari,
    SequentialReplayBuffer,
)

__all__ = [
    "Buffer",
    "DummyOffPolicyBuffer",
    "DummyOffPolicyBuffer_Atari",
    "DummyOnPolicyBuffer",
    "DummyOnPolicyBuffer_Atari",
    "EpisodeBuffer",
    "PerOffPolicyBuffer",
    "RecurrentOffPolicyBuffer",
    "SequentialReplayBuffer",
    "create_memory",
    "sample_batch",
    "store_element",
]
