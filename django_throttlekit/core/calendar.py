"""Where calendar days, weeks, months and years start and end in a time zone."""

from calendar import monthrange
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django_throttlekit.core.rates import DAY, MONTH, YEAR, is_period

_MAX_REMEMBERED = 10_000
_AVERAGE_LENGTHS = {MONTH: 30.436875 * DAY, YEAR: 365.2425 * DAY}
# A Monday and the first of January, so its anniversaries are the plain calendar's periods.
_NEW_YEAR = datetime(2001, 1, 1)


class Ends(NamedTuple):
    """The present period by this host's clock, and the far ends of its two neighbours.

    A store has its own clock, which near midnight may be in another period than this host's.
    Given all three, it picks for itself.
    """

    start: int = 0
    end: int = 0
    previous_start: int = 0
    next_end: int = 0

    def period_at(self, now: int) -> tuple[int, int]:
        """The start and end of the period that holds `now`."""
        if now < self.start:
            return self.previous_start, self.start
        if now < self.end:
            return self.start, self.end
        return self.end, self.next_end if now < self.next_end else now + DAY


_latest: dict[tuple[int, str | None, date | None], Ends] = {}


def period_ends(
    period: int, zone: str | None, now: int, renews: date | datetime | None = None
) -> Ends:
    """The periods around `now`. They start on the anniversaries of `renews`, by the wall clock."""
    ends = _latest.get((period, zone, renews))
    if ends and ends.start <= now < ends.end:
        return ends
    tzinfo = ZoneInfo(zone) if zone else None
    first = _wall_time(renews, tzinfo)

    def start(number: int) -> int:
        moment = _anniversary(first, period, number).replace(tzinfo=tzinfo)
        return max(int(moment.timestamp()), 0) * 1000

    elapsed = now - first.replace(tzinfo=UTC).timestamp() * 1000
    number = int(elapsed // _AVERAGE_LENGTHS.get(period, period))  # a close guess
    while start(number) > now:
        number -= 1
    while start(number + 1) <= now:
        number += 1
    if len(_latest) >= _MAX_REMEMBERED:
        _latest.clear()
    ends = Ends(start(number), start(number + 1), start(number - 1), start(number + 2))
    _latest[period, zone, renews] = ends
    return ends


def _wall_time(renews: date | None, tzinfo: ZoneInfo | None) -> datetime:
    if renews is None:
        return _NEW_YEAR
    if not isinstance(renews, datetime):
        return datetime.combine(renews, time.min)
    # One instant gives the same periods in whatever zone it is written, as a database changes that.
    local = renews.astimezone(tzinfo) if renews.tzinfo else renews
    return local.replace(tzinfo=None, microsecond=0, fold=0)


def _anniversary(first: datetime, period: int, number: int) -> datetime:
    if not is_period(period):
        return first + timedelta(milliseconds=period * number)
    years, month = divmod(first.month - 1 + number * (12 if period == YEAR else 1), 12)
    year, month = first.year + years, month + 1
    return first.replace(year=year, month=month, day=min(first.day, monthrange(year, month)[1]))
