"""Tools for training on stored steps."""

from mmreplay.training.goals import hindsight
from mmreplay.training.mixing import mix
from mmreplay.training.moments import Statistics, statistics
from mmreplay.training.returns import returns_to_go

__all__ = ["Statistics", "hindsight", "mix", "returns_to_go", "statistics"]
