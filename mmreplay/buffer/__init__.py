"""An open store: `ReplayBuffer` and its views for users, and its `Engine` for the rest of the package."""

from mmreplay.buffer.replay import ReplayBuffer, _reopen
from mmreplay.buffer.views import BufferView, engine_of

__all__ = ["BufferView", "ReplayBuffer", "_reopen", "engine_of"]
