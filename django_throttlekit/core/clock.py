"""Time, in whole milliseconds since the epoch."""

import time
from datetime import UTC, datetime, timedelta

from django.conf import settings


class ManualClock:
    """A clock that moves only when told."""

    def __init__(self, start: float | datetime) -> None:
        self.set(start)

    def set(self, epoch_seconds: float | datetime) -> None:
        if isinstance(epoch_seconds, datetime):
            epoch_seconds = epoch_seconds.timestamp()
        self.ms = round(epoch_seconds * 1000)

    def advance(self, seconds: float | timedelta) -> None:
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        self.ms += round(seconds * 1000)

    def time(self) -> float:
        return self.ms / 1000


manual: ManualClock | None = None

# A server expires keys by real time, which runs on while a manual clock stands still.
MANUAL_TTL = 3_600_000


def now() -> int:
    return manual.ms if manual else time.time_ns() // 1_000_000


def moment(ms: int) -> datetime:
    """A time as the project's models hold it: aware, or with USE_TZ off, local."""
    return datetime.fromtimestamp(ms / 1000, UTC if settings.USE_TZ else None)


def ms_of(when: datetime) -> int:
    return round(when.timestamp() * 1000)
