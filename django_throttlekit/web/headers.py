"""Builds the rate limit headers, and keeps them out of responses that a shared cache stores."""

import re
from collections.abc import Mapping, Sequence
from math import ceil

from django.http.response import HttpResponseBase, ResponseHeaders

from django_throttlekit.compat.http import ExtendedHeaders, has_any_header, keep_from_log
from django_throttlekit.core.decision import Decision
from django_throttlekit.core.types import NEVER
from django_throttlekit.engine import judge
from django_throttlekit.engine.outcome import LimitStatus, Outcome, Violation
from django_throttlekit.engine.reservation import Costs

NAMES = (
    "RateLimit-Policy",
    "RateLimit",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
)
_CACHING = ("cache-control", "expires", "last-modified", "cdn-cache-control", "surrogate-control")
_ANY_CACHING, _RETRY_AFTER = frozenset(_CACHING), frozenset(["retry-after"])
_FRESH = re.compile(r"\bpublic\b|\b(s-maxage|max-age)=\"?0*[1-9]")
_UNSHARED = re.compile(r"\b(private|no-store|no-cache)\b(?!=)")


class PersonalHeaders(ExtendedHeaders):
    """Headers that include ours only while no shared cache may store the response.

    `cache_control`, `cache_page` and the cache middleware may all run after we have returned.
    """

    _withheld: Mapping[str, str] = {}

    def __setitem__(self, key: str, value: str | bytes | int) -> None:
        super().__setitem__(key, value)
        if str(key).lower() in _CACHING:
            self.review()

    def review(self) -> None:
        if _shareable(self):
            self._withheld = {**self._withheld, **{n: self[n] for n in NAMES if n in self}}
            for name in NAMES:
                self.pop(name)
        else:
            for name, value in self._withheld.items():
                self[name] = value
            self._withheld = {}

    def __reduce__(self) -> tuple[type, tuple[dict[str, str]]]:
        """Django's caches store a response by pickling it."""
        return ResponseHeaders, ({name: self[name] for name in self if name not in NAMES},)


def _shareable(headers: ResponseHeaders) -> bool:
    found = {name.lower(): name for name in headers}
    control, expires, modified, *for_cdn = (
        headers[found[name]].lower() if name in found else "" for name in _CACHING
    )
    if any(for_cdn) and _FRESH.search(" ".join(for_cdn)):
        return True
    if _UNSHARED.search(control):
        return False
    # With no word on freshness, a cache may go by Expires, or guess from Last-Modified.
    return bool(_FRESH.search(control) or ("max-age" not in control and (expires or modified)))


def retry_after(seconds: float | None) -> int | None:
    return None if seconds is None else max(1, ceil(seconds))


def add(response: HttpResponseBase, ours: Mapping[str, str]) -> None:
    if ours:
        response.headers = headers = PersonalHeaders(response.headers, ours)
        if has_any_header(response, _ANY_CACHING):
            headers.review()


def add_refusal(response: HttpResponseBase, refusal: Violation, ours: Mapping[str, str]) -> None:
    """Add `ours`, say when to retry, and keep the refusal from caches, whoever built it."""
    more = {"Cache-Control": "no-store", **ours}
    if seconds := retry_after(refusal.decision.retry_after):
        # Another of DRF's throttles may ask for longer.
        theirs = response["Retry-After"] if has_any_header(response, _RETRY_AFTER) else ""
        more["Retry-After"] = f"{max(seconds, int(theirs)) if theirs.isdecimal() else seconds}"
    response.headers = ExtendedHeaders(response.headers, more)
    if refusal.kind == "shed":  # Django logs a 503 as an error, which mails the admins for each
        keep_from_log(response)


def build(
    outcome: Outcome, refusal: Violation | None, settled: Costs, families: frozenset[str]
) -> dict[str, str]:
    """The headers for a request. `settled` holds the true costs that are known by now."""
    decision = refusal.decision if refusal else outcome.decision
    if decision.limit is None:
        return {}
    statuses = outcome.shown
    for one in outcome.applied:
        if not one.policy.parsed["headers"]:
            statuses = [s for s in statuses if s.charge.limit.policy != one.policy.name]
            if decision.policy == one.policy.name:
                decision = judge.allowing(statuses, outcome.applied)
    if decision.limit is None:
        return {}
    if settled:
        statuses = [_after(status, outcome, settled) for status in statuses]
        if decision.allowed:  # report a limit that the request has spent, if there is one
            spent = [
                s for s in statuses if settled.get(s.charge.key) != 0 and s.charge.limit.is_rate
            ]
            decision = judge.allowing(spent, outcome.applied)
            if decision.limit is None:
                decision = judge.allowing(statuses, outcome.applied)
    ours = _ietf(statuses, outcome, refusal, decision) if "ietf" in families else {}
    if "x-ratelimit" in families:
        ours["X-RateLimit-Limit"] = f"{decision.limit}"
        ours["X-RateLimit-Remaining"] = f"{decision.remaining}"
        if decision.retry_after is not None:
            ours["X-RateLimit-Reset"] = f"{ceil(decision.reset_at or 0)}"
    return ours


def _after(status: LimitStatus, outcome: Outcome, settled: Costs) -> LimitStatus:
    """A status at its charge's true cost. Under `count_if`, it is left as it was judged."""
    key, reading = status.charge.key, status.reading
    if key not in settled or reading.over or judge.owner(status, outcome.applied).policy.count_if:
        return status
    reserved = sum(
        s.charge.cost for s in outcome.statuses if s.charge.key == key and s.reading.receipt
    )
    remaining = max(0, reading.remaining + reserved - settled[key])
    return status._replace(reading=reading._replace(remaining=remaining))


def _ietf(
    statuses: Sequence[LimitStatus], outcome: Outcome, refusal: Violation | None, decision: Decision
) -> dict[str, str]:
    """The two fields of draft-ietf-httpapi-ratelimit-headers, with an item for each limit."""
    reported = refusal.over[0].charge if refusal and refusal.over else None
    terms, states, names = [], [], set()
    for status in statuses:
        charge, reading = status.charge, status.reading
        if charge.soft and judge.is_dry_run(status, outcome.applied):
            continue
        limit = charge.limit
        name, quota, window = limit.label, limit.quota, limit.window
        if limit.is_quota:
            quota, window = status.capacity, charge.ends.end - charge.ends.start
        while name in names:
            name += "+"
        names.add(name)
        if limit.slots:
            terms.append(f'"{name}";q={quota};qu="concurrent-requests"')
        elif window % 1000:  # the draft has whole seconds only, and lets `w` be left out
            terms.append(f'"{name}";q={quota}')
        else:
            terms.append(f'"{name}";q={quota};w={window // 1000}')
        if not reading.over:
            seconds = (reading.refill_at - status.now + 999) // 1000
            states.append(f'"{name}";r={reading.remaining};t={seconds}')
        elif status.wait >= NEVER or (charge is reported and decision.retry_after is None):
            states.append(f'"{name}";r={reading.remaining}')
        else:
            wait = decision.retry_after if charge is reported else status.wait / 1000
            states.append(f'"{name}";r={reading.remaining};t={retry_after(wait)}')
    return {"RateLimit-Policy": ", ".join(terms), "RateLimit": ", ".join(states)} if terms else {}
