"""Stands in for `xuance.common.memory_tools` of XuanCe 1.4.4, with the steps on disk."""

from mmreplay.compat._xuance_base import Buffer, create_memory, sample_batch, store_element
from mmreplay.compat._xuance_episodes import EpisodeBuffer
from mmreplay.compat._xuance_on_policy import DummyOnPolicyBuffer, DummyOnPolicyBuffer_Atari
from mmreplay.compat._xuance_prioritized import PerOffPolicyBuffer
from mmreplay.compat._xuance_recurrent import RecurrentOffPolicyBuffer
from mmreplay.compat._xuance_rings import (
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
