"""The rate limit headers, and keeping one client's numbers from another."""

import re
from functools import lru_cache
from math import ceil
from typing import Any

from django.http.response import HttpResponseBase, ResponseHeaders

from django_throttlekit import verdict
from django_throttlekit.core.types import NEVER, Algorithm, Limit
from django_throttlekit.visit import Visit

NAMES = (
    "RateLimit-Policy",
    "RateLimit",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
)
_CACHING = ("cache-control", "expires", "last-modified", "cdn-cache-control", "surrogate-control")
_FRESH = re.compile(r"\bpublic\b|\b(s-maxage|max-age)=\"?0*[1-9]")
_UNSHARED = re.compile(r"\b(private|no-store|no-cache)\b(?!=)")

Store = dict[
    str, tuple[str, str]
]  # as ResponseHeaders keeps them: lower-case name -> (name, value)


class _Personal(ResponseHeaders):
    """Headers that include ours only while no shared cache may store the response.

    `cache_control`, `cache_page` and the cache middleware may all run after we have returned.
    """

    ours: Store

    def __setitem__(self, key: str, value: str | bytes | int) -> None:
        super().__setitem__(key, value)
        if str(key).lower() in _CACHING:
            self.review()

    def review(self) -> None:
        if self._store.keys().isdisjoint(_CACHING) or not _shareable(self._store):
            self._store.update(self.ours)
        else:
            self._store = self._theirs()

    def _theirs(self) -> Store:
        return {name: header for name, header in self._store.items() if name not in self.ours}

    def __reduce__(self) -> tuple[Any, ...]:
        """Django's caches store a response by pickling it."""
        return ResponseHeaders, (list(self._theirs().values()),)


def _shareable(store: Store) -> bool:
    control, expires, modified, *for_cdn = (
        store.get(name, ("", ""))[1].lower() for name in _CACHING
    )
    if _FRESH.search(" ".join(for_cdn)):
        return True
    if _UNSHARED.search(control):
        return False
    # With no word on freshness, a cache may go by Expires, or guess from Last-Modified.
    return bool(_FRESH.search(control) or ("max-age" not in control and (expires or modified)))


def retry_after(seconds: float | None) -> int | None:
    return None if seconds is None else max(1, ceil(seconds))


@lru_cache(1024)
def _terms(limit: Limit, window: int) -> str:
    if limit.slots:
        return f';q={limit.quota};qu="concurrent-requests"'
    # The draft counts windows in whole seconds, and lets the parameter be left out.
    return f";q={limit.quota}" + ("" if window % 1000 else f";w={window // 1000}")


def add(response: HttpResponseBase, visit: Visit, families: frozenset[str]) -> None:
    decision, refusal = visit.decision, visit.refusal
    if decision is None or decision.limit is None:
        return
    # Built directly: the values are ASCII that we made, and checking them would take longer.
    store: Store = {}
    if "x-ratelimit" in families:
        store["x-ratelimit-limit"] = "X-RateLimit-Limit", str(decision.limit)
        store["x-ratelimit-remaining"] = "X-RateLimit-Remaining", str(decision.remaining)
        if decision.retry_after is not None:
            store["x-ratelimit-reset"] = "X-RateLimit-Reset", str(ceil(decision.reset_at or 0))
    if "ietf" in families:
        terms, states, names = [], [], set()
        for standing in visit.standings:
            charge, reading, now = standing
            if charge.policy.dry_run:
                continue
            limit = charge.limit
            name, window = limit.label, limit.window
            while name in names:
                name += "+"
            names.add(name)
            if limit.algorithm is Algorithm.CALENDAR:
                window = charge.ends[1] - charge.ends[0]
            seconds: int | None = (reading.reset - now + 999) // 1000
            if refusal and charge is refusal.reported:
                seconds = retry_after(decision.retry_after)
            elif reading.over:
                waiting = verdict.wait(standing)
                seconds = None if waiting >= NEVER else retry_after(waiting / 1000)
            terms.append(f'"{name}"{_terms(limit, window)}')
            states.append(
                f'"{name}";r={reading.remaining}'
                + ("" if seconds is None else f";t={max(seconds, 0)}")
            )
        store["ratelimit-policy"] = "RateLimit-Policy", ", ".join(terms)
        store["ratelimit"] = "RateLimit", ", ".join(states)
    headers: Any = response.headers
    headers.__class__, headers.ours = _Personal, store
    headers.review()
