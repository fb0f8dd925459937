"""The dashboard. Each figure of denials is a link to the rows that add up to it."""

from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.contrib import admin
from django.db.models import QuerySet, Sum
from django.http import HttpRequest, HttpResponse
from django.utils.formats import date_format
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.base import SinglePage, page_url, policy_label, subject_links
from django_throttlekit.audit import summaries, totals_report
from django_throttlekit.audit.export import local
from django_throttlekit.audit.summaries import REFUSED, Count, bound
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import DAY, HOUR, MINUTE
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.models import Dashboard, Denial
from django_throttlekit.policies import inventory
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.stores.base import PROBE, Busy, StoreError


class Period(NamedTuple):
    name: Any
    length: int
    bar: int


_PERIODS = {
    "hour": Period(_("Last hour"), HOUR, MINUTE),
    "day": Period(_("Last 24 hours"), DAY, 30 * MINUTE),
    "week": Period(_("Last 7 days"), 7 * DAY, 3 * HOUR),
    "month": Period(_("Last 30 days"), 30 * DAY, DAY // 2),
}
_KINDS = ("refused", "shed", "dry_run", "flagged")  # as the list of denials filters by them
_REACH = {
    "hosts": _("all hosts"),
    "host": _("the workers of this host"),
    "process": _("this process only"),
}
_TOP = 10
_TRIAL_ROWS = 2000  # the most that are read to count the clients of a dry run


class Figure(NamedTuple):
    requests: int
    url: str  # blank for someone who may not see denials


class Span(NamedTuple):
    """The denials from one minute until another."""

    start: int
    end: int
    list_url: str

    def rows(self) -> QuerySet[Denial]:
        return Denial.objects.filter(minute__gte=bound(self.start), minute__lt=bound(self.end))

    def figure(self, requests: int, outcome: str, **narrower: str) -> Figure:
        if not (requests and self.list_url):
            return Figure(requests, "")
        times = {"since": bound(self.start).isoformat(), "until": bound(self.end).isoformat()}
        return Figure(
            requests, f"{self.list_url}?{urlencode({**times, 'outcome': outcome, **narrower})}"
        )


@admin.register(Dashboard)
class DashboardAdmin(SinglePage):
    template = "throttlekit/admin/dashboard.html"

    def respond(self, request: HttpRequest) -> HttpResponse:
        chosen = asked if (asked := request.GET.get("period", "")) in _PERIODS else "day"
        period, runtime = _PERIODS[chosen], current_runtime()
        now = clock.now() // MINUTE * MINUTE
        span = Span(now - period.length, now + MINUTE, page_url(request, "denial"))
        sums = summaries.between(span.start, span.end, by_minute=period.bar < summaries.SPAN)
        counts = [c._replace(outcome="refused") if c.outcome in REFUSED else c for c in sums.counts]
        top = _top_subjects(span, sums.subjects)
        nearest = quotas.nearest(_TOP)
        links = subject_links(request, [*top, *(row.subject for row in nearest)])
        return self.render(
            request,
            period=chosen,
            periods=[(key, each.name) for key, each in _PERIODS.items()],
            chart=_chart(span, counts, period.bar),
            policies=_policies(span, counts, period),
            subjects=[(links[subject], figure) for subject, figure in top.items()],
            nearest=[(links[row.subject], row) for row in nearest],
            trials=_trials(span, counts, runtime),
            store=_store(runtime),
            enabled=runtime.config.enabled,
            client=runtime.addressing.client(request.META),
            client_search=page_url(request, "client"),
        )


def _chart(span: Span, counts: list[Count], length: int) -> dict[str, Any]:
    """The chart's bars and totals. Bars begin at round times, so the outer two are cut short."""
    first, sums = span.start // length, dict[int, Counter[str]]()
    for count in counts:
        sums.setdefault(count.start // length, Counter())[count.outcome] += count.requests
    peak, bars = max((bar.total() for bar in sums.values()), default=0), []
    for index, bar in sorted(sums.items()):
        start, end = max(index * length, span.start), min((index + 1) * length, span.end)
        parts, top = [], 100.0
        for kind in _KINDS:
            height = max(100 * bar[kind] / peak, 1) if bar[kind] else 0
            top -= height
            figure = span._replace(start=start, end=end).figure(bar[kind], kind)
            # As text, because a template would write these numbers the local way.
            parts.append({"kind": kind, "figure": figure, "y": f"{top:.2f}", "h": f"{height:.2f}"})
        at = date_format(local(moment(start)), "SHORT_DATETIME_FORMAT")
        bars.append({"at": at, "x": f"{index - first}.1", "parts": parts})
    whole = sum(sums.values(), Counter())
    return {
        "bars": bars,
        "width": str((span.end - 1) // length - first + 1),
        "peak": peak,
        "start": moment(span.start),
        **{kind: span.figure(whole[kind], kind) for kind in _KINDS},
    }


def _by_policy(counts: list[Count], outcome: str) -> Counter[str]:
    sums = Counter[str]()
    for count in counts:
        if count.outcome == outcome:
            sums[count.policy] += count.requests
    return sums


def _policies(span: Span, counts: list[Count], period: Period) -> list[dict[str, Any]]:
    """A row for each policy: those that denied the most come first, and then the busiest."""
    sums = {kind: _by_policy(counts, kind) for kind in ("refused", "shed", "flagged")}
    turned_away, seen = sums["refused"] + sums["shed"], totals_report.lately(period.length)
    names = sorted(
        {*turned_away, *sums["flagged"], *seen},
        key=lambda name: (-turned_away[name], -seen[name].requests if name in seen else 0, name),
    )
    return [
        {
            "policy": policy_label(name),
            "total": seen.get(name),
            **{kind: span.figure(sums[kind][name], kind, policy=name) for kind in sums},
        }
        for name in names[: 2 * _TOP]
    ]


def _top_subjects(span: Span, likely: Counter[str]) -> dict[str, Figure]:
    """The most refused subjects. The summaries choose them, and the rows give exact counts."""
    chosen = [subject for subject, _requests in likely.most_common(_TOP)]
    rows = span.rows().filter(subject__in=chosen, outcome__in=REFUSED).values_list("subject")
    sums = rows.annotate(total=Sum("count")).order_by("-total", "subject")
    return {who: span.figure(int(total), "refused", subject=who) for who, total in sums}


def _trials(span: Span, counts: list[Count], runtime: Runtime) -> list[dict[str, Any]]:
    sums = Counter({p.name: 0 for p in inventory.in_force(runtime.loader.snapshot) if p.dry_run})
    sums.update(_by_policy(counts, "dry_run"))
    trials = []
    for name, requests in sums.most_common(_TOP):
        rows = span.rows().filter(policy=name, outcome="dry_run").values_list("subject", flat=True)
        subjects = list(rows[: _TRIAL_ROWS + 1]) if requests else []
        trials.append(
            {
                "policy": name,
                "figure": span.figure(requests, "dry_run", policy=name),
                "clients": len(set(subjects)),
                "at_least": len(subjects) > _TRIAL_ROWS,
            }
        )
    return trials


def _store(runtime: Runtime) -> dict[str, Any]:
    breaker = runtime.stores.primary
    with suppress(StoreError, Busy):  # the breaker keeps the error
        breaker.run(Op.HIT, [Charge("dashboard", PROBE)])
    changes = [(moment(int(at * 1000)), error) for at, error in list(breaker.changes)]
    return {
        "name": breaker.store.name,
        "reach": _REACH[breaker.store.reach],
        "error": breaker.error,
        "on_error": runtime.config.on_store_error,
        "changes": changes[::-1],
    }
