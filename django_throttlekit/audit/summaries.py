"""Adding up denials, at a cost that does not grow with their number.

Where there are many, each half hour that is over is added up once and kept.

With USE_TZ off, rows hold local times, which cannot tell the two passes of the hour that repeats
when clocks go back. All the denials of that hour count as of its first pass.
"""

from collections import Counter
from contextlib import suppress
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

from django.db.models import Max, Sum

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment, ms_of
from django_throttlekit.core.rates import MINUTE
from django_throttlekit.runtime.database import UNUSABLE, session, writing

SPAN = 30 * MINUTE
FEW = 10_000  # so many rows are quick to add up anew each time
# Shedding says nothing about a client, so it is counted apart. The other outcomes let it through.
REFUSED = ("denied", "blocked", "invalid", "unavailable")
_GRACE = MINUTE  # for workers to write the last denials of a span
_TOP = 20  # the subjects that are kept of each span
INTERVAL, _AT_ONCE = 300.0, 4  # a worker's seconds between looks, and the spans of one look


class Count(NamedTuple):
    start: int  # of a minute, or of a span
    policy: str
    outcome: str
    requests: int


class Sums(NamedTuple):
    counts: list[Count]
    subjects: Counter[str]  # the most refused. A count may be too low, since spans keep only a few


def between(start: int, end: int, *, by_minute: bool) -> Sums:
    """The denials from one whole minute until another."""
    with session("Denial") as denials:
        if not _many(_during(denials, start, end)):
            return _added_up(denials, start, end)
    made = catch_up()
    with session("DenialSummary") as summaries, session("Denial") as denials:
        saved = summaries.filter(start__gte=max(start, _oldest(denials) + MINUTE))
        fields = "start", "minutes" if by_minute else "counts", "subjects"
        spans = {span[0]: span for span in saved.values_list(*fields)}
        spans.update((new.start, attrgetter(*fields)(new)) for new in made)
        whole = [span for at, span in spans.items() if start <= at <= end - SPAN]
        first, last = (min(whole)[0], max(whole)[0] + SPAN) if whole else (start, start)
        before, after = _added_up(denials, start, first), _added_up(denials, last, end)
    sums = Sums(before.counts + after.counts, before.subjects + after.subjects)
    for _start, counts, subjects in whole:
        sums.counts.extend(map(Count._make, counts))
        sums.subjects.update(subjects)
    return sums


def bound(minute: int) -> datetime:
    """Where a range of denials starts or ends. Unlike `moment`, this never runs backwards."""
    while moment(minute).fold:
        minute += MINUTE
    return moment(minute)


def catch_up(most: int | None = None) -> list[Any]:
    """Summarise the spans that are over. Gives the new summaries, even if they cannot be saved."""
    made: list[Any] = []
    with session("DenialSummary") as summaries, session("Denial") as denials:
        last_id = denials.aggregate(id=Max("pk"))["id"]
        begin = at = _valid_until(summaries, denials)
        over = (clock.now() - _GRACE) // SPAN * SPAN
        while _repeats(over):  # the first pass gains denials until the second is over
            over -= SPAN
        while len(made) != most and at < over and (at := _oldest(_during(denials, at, over))):
            at -= at % SPAN
            made.append(summaries.model(last_id=last_id, **_summary(denials, at)))
            at += SPAN
    if made:
        with suppress(*UNUSABLE), writing("DenialSummary") as summaries:
            if _valid_until(summaries, denials) == begin:  # else another process got in between
                summaries.filter(start__gte=begin).delete()
                summaries.bulk_create(made, batch_size=200, ignore_conflicts=True)
    return made


def forget(since: datetime) -> None:
    """Call this after deleting denials, unless they were the oldest."""
    with writing("DenialSummary") as summaries:
        summaries.filter(start__gt=_first_pass(since) - SPAN).delete()


def keep_up() -> bool:
    """Make summaries for the dashboard, and drop those of pruned rows. True if more are due."""
    with session("DenialSummary") as summaries, session("Denial") as denials:
        many, oldest = _many(denials.all()), _oldest(denials) or clock.now()
        pruned = summaries.filter(start__lte=oldest - SPAN).exists()
    if pruned:
        with writing("DenialSummary") as summaries:
            summaries.filter(start__lte=oldest - SPAN).delete()
    return many and len(catch_up(_AT_ONCE)) == _AT_ONCE


def _valid_until(summaries: Any, denials: Any) -> int:
    """The end of the summaries that no denial has been added to since, as after an outage."""
    if not (newest := summaries.order_by("start").last()):
        return 0
    end = int(newest.start) + SPAN
    late = denials.filter(pk__gt=newest.last_id, minute__lt=bound(end))
    # The minute before may have gained denials too, in a row that it had already.
    minutes = [_first_pass(at) - MINUTE for at in late.values_list("minute", flat=True).distinct()]
    return min(minutes, default=end) // SPAN * SPAN


def _summary(denials: Any, start: int) -> dict[str, object]:
    minutes, subjects = _added_up(denials, start, start + SPAN)
    whole = Counter[tuple[str, str]]()
    for count in minutes:
        whole[count.policy, count.outcome] += count.requests
    counts = [Count(start, *pair, requests) for pair, requests in whole.items()]
    return {"start": start, "counts": counts, "minutes": minutes, "subjects": subjects}


def _added_up(denials: Any, start: int, end: int) -> Sums:
    rows = _during(denials, start, end)
    sums = rows.values_list("minute", "policy", "outcome").annotate(Sum("count"))
    counts = [
        Count(_first_pass(at), policy, outcome, int(count)) for at, policy, outcome, count in sums
    ]
    refused = rows.filter(outcome__in=REFUSED).values_list("subject").annotate(total=Sum("count"))
    top = refused.order_by("-total")[:_TOP] if counts else ()
    return Sums(counts, Counter({subject: int(total) for subject, total in top}))


def _during(denials: Any, start: int, end: int) -> Any:
    return denials.filter(minute__gte=bound(start), minute__lt=bound(end))


def _many(rows: Any) -> bool:
    return bool(rows.order_by("minute").values("minute")[FEW : FEW + 1])


def _oldest(rows: Any) -> int:
    """The first minute of some denials, or 0 if there are none."""
    first = rows.order_by("minute").values_list("minute", flat=True).first()
    return _first_pass(first) if first else 0


def _first_pass(when: datetime) -> int:
    return ms_of(when.replace(fold=0))


def _repeats(ms: int) -> bool:
    """Whether rows hold this time as they hold another."""
    return _first_pass(moment(ms)) != ms_of(moment(ms).replace(fold=1))
