"""`Pace`: holds learners and actors to each other's speed, through one shared word and no server.

The steps added are the store's own count, and the samples drawn are a word of the control file. The *balance*
is the samples that the steps have earned, less those drawn. Nobody holds a lock, so a kill blocks nobody.
"""

import time
from collections.abc import Callable

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.errors import SchemaError, WaitError
from mmreplay.kernels.control import add_to_word, replace_word
from mmreplay.schema.arguments import real, whole
from mmreplay.system.markup import counted, worded

_SHORTEST_NAP, _LONGEST_NAP = 0.0001, 0.005
# The default tolerance leaves room for a batch of this many samples, and for one add of this many steps.
_USUAL_SAMPLES, _USUAL_STEPS = 1024, 256


class Pace:
    """Makes a learner wait for `min_steps`, and both sides wait to keep to `samples_per_insert`.

    Each process makes its own, with the same settings.

    Args:
        buffer: With `samples_per_insert`, it needs mode "a".
        tolerance: How many samples either side may be ahead. By default at least 1,024.
        timeout: Seconds after which a wait raises TimeoutError, unless the call gives its own.

    Raises:
        SchemaError: With these settings, both sides could wait for ever.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        *,
        min_steps: int = 1,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
        timeout: float = 60.0,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise SchemaError(f"buffer must be a ReplayBuffer, not {type(buffer).__name__}")
        self._buffer, self._timeout = buffer, real("timeout", timeout, 0)
        self._min_steps = whole("min_steps", min_steps, 1)
        self._check_capacity()
        self._ratio = self._tolerance = 0.0
        self._history = -1  # the engine's, as of the last look at the balance
        if samples_per_insert is not None:
            self._ratio = real("samples_per_insert", samples_per_insert, 1e-6, 1e6)
            usual = max(_USUAL_SAMPLES, _USUAL_STEPS * self._ratio)
            self._tolerance = real("tolerance", usual if tolerance is None else tolerance, 1)
            self._check_fits("one step earns", self._ratio)
            self._word = engine_of(buffer).shared_counter()
        elif tolerance is not None:
            raise SchemaError("tolerance has no meaning without samples_per_insert")

    def wait_to_sample(self, count: int, *, timeout: float | None = None) -> None:
        """Returns once `count` samples may be drawn, and counts them as drawn.

        Raises:
            TimeoutError: That took over `timeout` seconds, by default the constructor's.
        """
        count = whole("count", count, 1)
        self._check_fits("this call draws", count)

        def obstacle() -> str | None:
            steps, balance = self._look()
            if steps < self._min_steps:
                self._check_capacity()  # it may have been resized
                least = counted(self._min_steps, "step")
                return f"the buffer to hold {least}, and it has {steps:,}; is an actor adding?"
            if self._ratio and (excess := count - balance - self._tolerance) > 0:
                return worded(
                    -(-excess // self._ratio), "actors to add {} more step[|s]; is one still adding?"
                )
            return None

        self._wait(obstacle, timeout)
        if self._ratio:
            add_to_word(self._word, count)

    def wait_to_add(self, count: int = 1, *, timeout: float | None = None) -> None:
        """Returns once `count` steps may be added. They count when they are in the store.

        Raises:
            TimeoutError: That took over `timeout` seconds, by default the constructor's.
        """
        earned = whole("count", count, 1) * self._ratio
        self._check_fits(worded(count, "{} [step earns|steps earn]"), earned)

        def obstacle() -> str | None:
            steps, balance = self._look()
            if steps >= self._min_steps and (excess := balance + earned - self._tolerance) > 0:
                return worded(-(-excess // 1), "a learner to draw {} more sample[|s]; is it still sampling?")
            return None

        self._wait(obstacle, timeout)

    def _check_capacity(self) -> None:
        if (capacity := self._buffer.capacity) is not None and self._min_steps > capacity:
            raise SchemaError(f"min_steps is {self._min_steps:,}, above the capacity of {capacity:,}")

    def _check_fits(self, what: str, samples: float) -> None:
        # Then a balance of 0 or more lets any learner go on, and one of 0 or less any actor.
        if self._ratio and samples > self._tolerance:
            raise SchemaError(
                f"{what} {samples:,.10g} samples, so both sides could wait for ever with a tolerance of "
                f"{self._tolerance:,.10g}; raise tolerance to at least that many in every process"
            )

    def _wait(self, obstacle: Callable[[], str | None], timeout: float | None) -> None:
        seconds = self._timeout if timeout is None else real("timeout", timeout, 0)
        deadline, nap = time.monotonic() + seconds, _SHORTEST_NAP
        while awaited := obstacle():
            if time.monotonic() >= deadline:
                raise WaitError(f"{self._buffer.path}: waited {seconds:g} s for {awaited}")
            time.sleep(nap)
            nap = min(2 * nap, _LONGEST_NAP)

    def _look(self) -> tuple[int, float]:
        """The live steps and the balance, which starts anew after a `clear` or if it is found far off."""
        if not self._ratio:
            return len(self._buffer), 0.0
        engine = engine_of(self._buffer)
        engine.check_writable()  # a fork or a pickle may have made the buffer read-only
        while True:
            # The word is read first: if it is unchanged when it is replaced, the heads were read meanwhile.
            seen = sampled = int(self._word[0])
            steps, added, history = engine.state()
            earned = self._ratio * (added - self._min_steps)
            if steps < self._min_steps:
                sampled = round(self._ratio * (added - steps))  # the balance will be 0 at `min_steps`
            elif history != self._history and abs(earned - seen) > 2 * self._tolerance:
                sampled = round(earned)
            # It is set rather than added to, so that two processes which rebase at once do not do it twice.
            if sampled == seen or replace_word(self._word, seen, sampled):
                self._history = history
                return steps, earned - sampled
