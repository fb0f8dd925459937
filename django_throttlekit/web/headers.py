"""The rate limit headers, and keeping one client's numbers from another."""

import re
from math import ceil
from typing import Any

from django.http.response import HttpResponseBase, ResponseHeaders

from django_throttlekit import verdict
from django_throttlekit.visit import Visit

NAMES = (
    "RateLimit-Policy",
    "RateLimit",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
)
_CACHING = ("cache-control", "expires", "last-modified", "cdn-cache-control", "surrogate-control")
_CACHING_SET = frozenset(_CACHING)
_FRESH = re.compile(r"\bpublic\b|\b(s-maxage|max-age)=\"?0*[1-9]")
_UNSHARED = re.compile(r"\b(private|no-store|no-cache)\b(?!=)")

# As ResponseHeaders keeps them: lower-case name -> (name, value).
Store = dict[str, tuple[str, str]]


class _Personal(ResponseHeaders):
    """Headers that include ours only while no shared cache may store the response.

    `cache_control`, `cache_page` and the cache middleware may all run after we have returned.
    """

    ours: Store

    def __setitem__(self, key: str, value: str | bytes | int) -> None:
        super().__setitem__(key, value)
        if str(key).lower() in _CACHING_SET:
            self.review()

    def review(self) -> None:
        if _CACHING_SET.isdisjoint(self._store) or not _shareable(self._store):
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


def add(response: HttpResponseBase, visit: Visit, families: frozenset[str]) -> None:
    decision, refusal = visit.decision, visit.refusal
    if decision is None or decision.limit is None:
        return
    # Built directly: the values are ASCII that we made, and checking them would take longer.
    ours: Store = {}
    if "ietf" in families:
        terms = states = ""
        for standing in visit.standings:
            charge, reading, now = standing
            if charge.policy.dry_run:
                continue
            limit = charge.limit
            name, window = limit.label, charge.ends[1] - charge.ends[0] or limit.window
            while terms and f'"{name}"' in terms:
                name += "+"
            terms += f', "{name}";q={limit.quota}'
            if limit.slots:
                terms += ';qu="concurrent-requests"'
            elif not window % 1000:  # the draft has whole seconds only, and lets `w` be left out
                terms += f";w={window // 1000}"
            if reading.over:
                reported = refusal and charge is refusal.reported
                own = verdict.seconds(verdict.wait(standing))
                seconds = retry_after(decision.retry_after if reported else own)
                states += f', "{name}";r={reading.remaining}' + (f";t={seconds}" if seconds else "")
            else:
                states += (
                    f', "{name}";r={reading.remaining};t={(reading.reset - now + 999) // 1000}'
                )
        ours["ratelimit-policy"] = "RateLimit-Policy", terms[2:]
        ours["ratelimit"] = "RateLimit", states[2:]
    if "x-ratelimit" in families:
        ours["x-ratelimit-limit"] = "X-RateLimit-Limit", f"{decision.limit}"
        ours["x-ratelimit-remaining"] = "X-RateLimit-Remaining", f"{decision.remaining}"
        if decision.retry_after is not None:
            ours["x-ratelimit-reset"] = "X-RateLimit-Reset", f"{ceil(decision.reset_at or 0)}"
    headers: Any = response.headers
    headers.__class__, headers.ours = _Personal, ours
    headers.review()
