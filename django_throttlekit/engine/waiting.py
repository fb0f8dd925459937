"""Waiting for a reservation, and how long to sleep between the tries."""

import math
import random
import time
from collections.abc import Coroutine, Generator
from typing import Any

from django_throttlekit.engine.outcome import Violation
from django_throttlekit.engine.reservation import Reservation

_FIRST_LOOK, _LAST_LOOK, _JITTER = 0.01, 0.25, 0.02  # seconds


class Reserving(Coroutine[Any, Any, Reservation]):
    """A reservation on its way: a coroutine that can also be entered with `async with`."""

    def __init__(self, coming: Coroutine[Any, Any, Reservation]) -> None:
        self._coming = coming

    def __await__(self) -> Generator[Any, None, Reservation]:
        return self._coming.__await__()

    def send(self, value: object) -> object:
        return self._coming.send(value)

    def throw(self, *error: Any) -> object:
        return self._coming.throw(*error)

    def close(self) -> None:
        self._coming.close()

    async def __aenter__(self) -> Reservation:
        self._reservation = await self._coming
        return self._reservation

    async def __aexit__(self, *error: object) -> None:
        await self._reservation.__aexit__(*error)


class Backoff:
    """Paces the tries of one caller that waits for a limit, up to a timeout."""

    def __init__(self, timeout: float) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(f"timeout = {timeout!r}: Give seconds, 0 or more.")
        self.remains = timeout > 0  # once false, the next try is the last, and counts as a denial
        self._deadline, self._look = time.monotonic() + timeout, _FIRST_LOOK

    def pause_after(self, refusal: Violation) -> float:
        """The seconds to sleep: the true wait or, if nobody knows that, a growing interval."""
        left, wait = self._deadline - time.monotonic(), _known_wait(refusal)
        if wait > left or wait == math.inf:
            self.remains = False
            return 0
        if wait:  # the jitter keeps those who wait from all asking at once
            return min(wait + random.uniform(0.001, min(_JITTER, 0.002 + wait / 10)), left)
        self._look = min(self._look * 1.5, _LAST_LOOK)
        return min(random.uniform(self._look / 2, self._look), left)


def _known_wait(refusal: Violation) -> float:
    """The seconds until a refusal surely ends. 0 if a slot, refund or store may end it sooner."""
    wait = refusal.decision.retry_after
    if wait is None:
        return math.inf
    if refusal.kind == "blocked":
        return wait
    certain = [s for s in refusal.over if not (s.charge.limit.slots or s.reading.only_pending)]
    return max((status.wait / 1000 for status in certain), default=0)
