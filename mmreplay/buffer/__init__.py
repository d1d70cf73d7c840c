"""An open store: `ReplayBuffer` for users, and its `Engine` for the rest of the package."""

from mmreplay.buffer.replay import ReplayBuffer, _reopen, engine_of

__all__ = ["ReplayBuffer", "_reopen", "engine_of"]
