"""Where calendar days, weeks and months end in a time zone."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from django_throttlekit.core.rates import DAY, WEEK

Ends = tuple[int, int, int]

_latest: dict[tuple[int, str | None], Ends] = {}


def period_ends(period: int, zone: str | None, now: int) -> Ends:
    """The ends of the previous, present and next period.

    A store has its own clock, which near midnight may be in another period than this host's.
    Given all three, it picks for itself.
    """
    ends = _latest.get((period, zone))
    if ends and ends[0] <= now < ends[1]:
        return ends
    tzinfo = ZoneInfo(zone) if zone else None
    day = datetime.fromtimestamp(now // 1000, tzinfo).date()
    if period == DAY:
        starts = [day + timedelta(days) for days in range(3)]
    elif period == WEEK:
        starts = [day + timedelta(7 * weeks - day.weekday()) for weeks in range(3)]
    else:
        starts = [
            (day.replace(day=1) + timedelta(31 * months)).replace(day=1) for months in range(3)
        ]
    previous, present, following = (
        int(datetime(start.year, start.month, start.day, tzinfo=tzinfo).timestamp()) * 1000
        for start in starts
    )
    ends = _latest[period, zone] = (previous, present, following)
    return ends
