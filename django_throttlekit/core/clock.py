"""Time, in whole milliseconds since the epoch."""

import time


class ManualClock:
    """A clock that moves only when told."""

    def __init__(self, start: float) -> None:
        self.set(start)

    def set(self, epoch_seconds: float) -> None:
        self.ms = round(epoch_seconds * 1000)

    def advance(self, seconds: float) -> None:
        self.ms += round(seconds * 1000)

    def time(self) -> float:
        return self.ms / 1000


manual: ManualClock | None = None

# A server expires keys by real time, which runs on while a manual clock stands still.
MANUAL_TTL = 3_600_000


def now() -> int:
    return manual.ms if manual else time.time_ns() // 1_000_000
