"""Calling shards that may be away. Every method of a shard is safe to call twice."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError

from mmreplay.errors import Error

_PAUSE = 0.05
_PATIENCE = 5.0  # with a shard that the call can do without
_DEATHS = 20  # Ray may report a death while a restart is due, but not this often in a row

Requests = Mapping[int, tuple[Any, ...]]  # the arguments for each shard


class ShardUnavailable(Error, ConnectionError):
    """A shard did not answer in time. `shard` is its number."""

    shard = -1


def unavailable(shard: int, cause: str) -> ShardUnavailable:
    error = ShardUnavailable(f"shard {shard} is unavailable: {cause}")
    error.shard = shard
    return error


class Call:
    """A call of a shard's method. It is sent at once, and `result` sends it again if the shard dies."""

    def __init__(self, actor: Any, shard: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._shard, self._method, self._arguments = shard, getattr(actor, method), arguments
        if method == "draw" and arguments[-1] > 1:  # its last argument is how many results it has
            self._method = self._method.options(num_returns=arguments[-1])
        self._answer = self._method.remote(*arguments)

    def is_ready(self) -> bool:
        return bool(ray.wait([self._answer], timeout=0, fetch_local=False)[0])

    def result(self, deadline: float, *, retries: bool = True) -> Any:
        deaths = 0
        while True:
            try:
                return ray.get(self._answer, timeout=max(_PAUSE, deadline - time.monotonic()))
            except GetTimeoutError:
                raise unavailable(self._shard, "it did not answer in time") from None
            except RayError as error:
                if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                    error.cause.add_note(f"This happened on shard {self._shard}.")
                    raise error.cause from None
                deaths = deaths + 1 if isinstance(error, ActorDiedError) else 0
                if deaths == _DEATHS:
                    cause = "its node is gone, or the buffer's creator has closed it or exited"
                    raise unavailable(self._shard, cause) from error
                if not retries or time.monotonic() > deadline:
                    raise unavailable(self._shard, "its process died, and is not back yet") from error
            time.sleep(_PAUSE)
            self._answer = self._method.remote(*self._arguments)


class Shards:
    """One handle's view of the actors."""

    def __init__(self, actors: list[Any], timeout: float) -> None:
        self.actors, self.timeout, self.numbers = actors, timeout, range(len(actors))
        self._worker = ray.get_runtime_context().get_worker_id()
        self._away: dict[int, Call] = {}  # each with a call whose answer says that it is back
        self._tops: dict[int, Any] = {}  # each one's largest priority, as it last reported it

    def is_connected(self) -> bool:
        """Using Ray after its shutdown would start a new cluster."""
        return ray.is_initialized() and ray.get_runtime_context().get_worker_id() == self._worker

    def start(self, shard: int, method: str, *arguments: Any) -> Call:
        return Call(self.actors[shard], shard, method, arguments)

    def each(self, *arguments: Any) -> Requests:
        return dict.fromkeys(self.numbers, arguments)

    def deadline(self, *, is_optional: bool = False) -> float:
        return time.monotonic() + (min(self.timeout, _PATIENCE) if is_optional else self.timeout)

    def ask(self, method: str, requests: Requests, *, skips: bool = False) -> dict[int, Any]:
        """The answers of all, or with `skips` of at least one."""
        deadline = self.deadline()
        if not skips:
            calls = {shard: self.start(shard, method, *arguments) for shard, arguments in requests.items()}
            return {shard: call.result(deadline) for shard, call in calls.items()}
        while not (answers := self._ask_those_present(method, requests)):
            if time.monotonic() > deadline:
                raise unavailable(min(requests), "no shard answered in time")
            time.sleep(_PAUSE)
        return answers

    def _ask_those_present(self, method: str, requests: Requests) -> dict[int, Any]:
        calls = {s: self.start(s, method, *arguments) for s, arguments in requests.items() if self.is_here(s)}
        deadline, answers = self.deadline(is_optional=True), {}
        for shard, call in calls.items():
            try:
                answers[shard] = call.result(deadline, retries=False)
            except ShardUnavailable:
                self.note_away(shard)
        return answers

    def note_away(self, shard: int) -> None:
        self._away[shard] = self.start(shard, "top")

    def is_here(self, shard: int) -> bool:
        """Whether it has answered since it was last missed. This does not wait."""
        if (call := self._away.get(shard)) and call.is_ready():
            try:
                call.result(0, retries=False)
                self._away.pop(shard, None)
            except ShardUnavailable:
                self.note_away(shard)
        return shard not in self._away

    def note_tops(self, tops: Mapping[int, Any]) -> None:
        """Takes what shards reported of their largest priority, and spreads it if that is news."""
        if any(self._tops.get(shard) != top for shard, top in tops.items()):
            self._tops |= tops
            if len(self.actors) > 1 and any(top.priority > 1 for top in tops.values()):
                self.level(*tops)

    def is_new_top(self, shard: int, priority: float) -> bool:
        return priority > (self._tops[shard].priority if shard in self._tops else 1.0)

    def level(self, *present: int) -> None:
        """Gives every shard the largest priority of any. `present` are known to have just answered."""
        for shard in present:
            self._away.pop(shard, None)
        tops = self._ask_those_present("top", self.each())
        largest = max((top.priority for top in tops.values()), default=1.0)
        for shard in list(self._away):  # a slow one gets it late, and one that restarts will ask for it
            self.start(shard, "raise_top", largest)
        self._tops |= self._ask_those_present("raise_top", self.each(largest))

    def kill(self) -> None:
        for actor in self.actors:
            ray.kill(actor)

    def close(self, *arguments: Any, skips: bool) -> None:
        """Lets every shard finish, even if one fails."""
        deadline = self.deadline()
        with contextlib.ExitStack() as waits:
            for shard in (shard for shard in self.numbers if not skips or self.is_here(shard)):
                if skips:
                    waits.enter_context(contextlib.suppress(ShardUnavailable))
                waits.callback(self.start(shard, "close", *arguments).result, deadline)
