"""What one policy did to each client. Requests are noted on disk, and added up at the end."""

import sqlite3
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

from django.conf import settings

from django_throttlekit.core.algorithms import ALGORITHMS
from django_throttlekit.core.calendar import period_ends
from django_throttlekit.core.rates import MAX_QUOTA, Rate
from django_throttlekit.core.types import EMPTY, Algorithm, Charge, Limit

WORST = 10

_CLIENTS = "SELECT subject, count(*), sum(denied) FROM hit GROUP BY subject ORDER BY subject"
_HITS = "SELECT subject, time, cost FROM hit ORDER BY subject, time"
_SLIDING_PEAKS = """
    SELECT max(spent) FROM (
        SELECT subject, sum(cost) OVER (PARTITION BY subject ORDER BY time RANGE ? PRECEDING) spent
        FROM hit
    ) GROUP BY subject ORDER BY subject
"""


class Tally:
    def __init__(self, limits: Iterable[Limit]) -> None:
        self._limits = [limit for limit in limits if limit.is_rate]
        self._db = sqlite3.connect("")  # a temporary file, deleted on closing
        self._db.execute("CREATE TABLE hit (subject, time, cost, denied)")

    def add(self, subject: str, now: int, cost: int, denied: bool) -> None:
        self._db.execute("INSERT INTO hit VALUES (?, ?, ?, ?)", (subject, now, cost, int(denied)))

    def summary(self) -> dict[str, Any]:
        self._db.execute("CREATE INDEX by_client ON hit (subject, time, cost, denied)")
        totals = dict.fromkeys(("requests", "denied", "clients", "clients_denied"), 0)
        worst: list[dict[str, Any]] = []
        spreads: list[Counter[int]] = [Counter() for _ in self._limits]
        clients = zip(self._db.execute(_CLIENTS), *map(self._peaks, self._limits), strict=True)
        for (subject, requests, denied), *peaks in clients:
            totals["requests"] += requests
            totals["clients"] += 1
            for spread, peak in zip(spreads, peaks, strict=True):
                spread[peak] += 1
            if denied:
                totals["denied"] += denied
                totals["clients_denied"] += 1
                client = {
                    "subject": subject,
                    "requests": requests,
                    "denied": denied,
                    "peaks": peaks,
                }
                worst = sorted([*worst, client], key=itemgetter("denied"), reverse=True)[:WORST]
        rates = [
            _spread(limit, sorted(spread.items()))
            for limit, spread in zip(self._limits, spreads, strict=True)
        ]
        return {**totals, "worst": worst, "rates": rates}

    def close(self) -> None:
        self._db.close()

    def _peaks(self, limit: Limit) -> Iterator[int]:
        """Each client's peak in one window: the lowest limit that would never have denied it."""
        if limit.algorithm in (Algorithm.SLIDING_WINDOW, Algorithm.TOKEN_BUCKET):
            return (peak for (peak,) in self._db.execute(_SLIDING_PEAKS, (limit.window - 1,)))
        unlimited = Charge("", replace(limit, capacity=MAX_QUOTA))
        by_client = groupby(self._db.execute(_HITS), itemgetter(0))
        return (self._peak(unlimited, hits) for _, hits in by_client)

    def _peak(self, unlimited: Charge, hits: Iterable[tuple[str, int, int]]) -> int:
        """For an algorithm with windows of its own, the peak is found by running it."""
        limit, peak, state = unlimited.limit, 0, EMPTY
        take, _ = ALGORITHMS[limit.algorithm]
        for _subject, now, cost in hits:
            if state[0] <= now:
                state = EMPTY
                if limit.is_quota:
                    ends = period_ends(limit.window, settings.TIME_ZONE, now)
                    unlimited = unlimited._replace(ends=ends)
            _ready, remaining, _reset, new = take(state, now, unlimited, cost)
            state, peak = new or state, max(peak, MAX_QUOTA - remaining)
        return peak


def _spread(limit: Limit, counts: list[tuple[int, int]]) -> dict[str, Any]:
    """`counts` is how many clients had each peak, lowest peak first. It is never empty."""
    below = list(accumulate(clients for _, clients in counts))

    def sparing(per_mille: int) -> str:
        peak, _clients = counts[bisect_left(below, below[-1] * per_mille / 1000)]
        return str(Rate(max(peak, 1), limit.window))

    bins = [0] * (counts[-1][0].bit_length() + 1)
    for peak, clients in counts:
        bins[peak.bit_length()] += clients
    return {
        "rate": limit.rate,
        "spares_99": sparing(990),
        "spares_99_9": sparing(999),
        "histogram": [
            {"from": 2**i // 2, "to": 2**i - 1, "clients": clients}
            for i, clients in enumerate(bins)
            if i or clients
        ],
    }
