"""A short memory of denials, so that a flood costs the store one call a second."""

import time
from collections.abc import Sequence

from django_throttlekit.core import clock
from django_throttlekit.core.types import Answer, Charge

MAX_DENIALS = 10_000
_TRUSTED_MS = 1000  # how long a change made by another process can go unseen


class DenialCache:
    def __init__(self) -> None:
        self.entries: dict[tuple[Charge, ...], tuple[float, float, Answer]] = {}
        self.until = 0.0  # no entry lasts beyond this
        self._subjects: set[str] = set()

    def recall(self, charges: Sequence[Charge]) -> Answer | None:
        if not clock.manual and (entry := self.entries.get(tuple(charges))):
            until, answered, (then, readings) = entry
            if (now := time.monotonic()) < until:
                return then + int((now - answered) * 1000), readings
            self.entries.pop(tuple(charges), None)
        return None

    def note(self, charges: Sequence[Charge], answer: Answer, asked: float) -> None:
        """Keep an answer that refused. It lapses by the call's start, and ages from its end."""
        now, readings = answer
        pairs = list(zip(charges, readings, strict=True))
        # A refund can come at any moment, and so can the next step of a manual clock.
        fleeting = clock.manual or any(
            c.limit.refundable or c.limit.slots or r.only_pending or r.unknown for c, r in pairs
        )
        if not fleeting and any(r.over and not c.soft for c, r in pairs):
            if max(len(self.entries), len(self._subjects)) >= MAX_DENIALS or asked > self.until:
                self.entries, self._subjects = {}, set()
            self.until = time.monotonic() + _TRUSTED_MS / 1000
            lasts = min(_TRUSTED_MS, *(r.retry_at - now - 1 for r in readings if r.over))
            self._subjects.update(charge.subject for charge in charges)
            self.entries[tuple(charges)] = asked + lasts / 1000, time.monotonic(), answer

    def forget(self, charges: Sequence[Charge]) -> None:
        """Drop the denials, if a change of these counters may have ended one."""
        if self._subjects and any(charge.subject in self._subjects for charge in charges):
            self.entries, self._subjects = {}, set()
