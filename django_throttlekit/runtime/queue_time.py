"""How long a request has waited for this worker, by the proxy's `X-Request-Start` header.

The proxy's clock may be wrong. A request that finds the worker idle has not waited, so the wait
that it shows is taken for zero from then on, as is any lower one.
"""

import math
import re
import threading
from collections.abc import MutableMapping
from typing import Any

from django.core.signals import request_finished, request_started

from django_throttlekit.core import clock
from django_throttlekit.policies.addresses import Addressing

IDLE = 20  # the milliseconds with nothing in flight after which a worker has no queue
# A new worker's first wait is likelier a wrong clock than a queue if it is over CLOCK_ERROR. It is
# then the zero for the length of TRIAL, within which a calm worker is idle and learns the true one.
CLOCK_ERROR, TRIAL = 10_000, 5000
_WAITED = "throttlekit.waited"  # in a request's META
_STAMP = re.compile(r"\s*(?:t\s*=\s*)?([0-9]{10,19}(?:\.[0-9]{0,9})?)(?![0-9.])", re.I)


def started_at(header: str) -> int | None:
    """Read nginx's seconds, Heroku's milliseconds or Apache's microseconds. Size tells which."""
    last = header.rpartition(",")[2]  # the client may have written the others
    if not (match := _STAMP.match(last)):
        return None
    stamp = float(match[1])
    while stamp > 1e11:  # the year 5138, in seconds
        stamp /= 1000
    return round(stamp * 1000) if 1e9 <= stamp < 1e10 else None


class QueueTime:
    """This watches requests only from the first call of `waited`, so other sites pay nothing."""

    def __init__(self, addressing: Addressing) -> None:
        self._addressing = addressing
        self._zero = 0
        self._trial_ends: float = math.inf
        self._has_queue = False  # whether the last request had waited
        self._in_flight: set[int] = set()  # the threads that are serving a request
        self._busy_at: int | None = None  # when a request last began or ended

    def waited(self, meta: MutableMapping[str, Any]) -> int | None:
        """In milliseconds. None if no trusted proxy has sent a header that can be read."""
        if self._busy_at is None:
            self._begin(meta)
        elif _WAITED not in meta:  # under ASGI, whose signal has no META
            self._arrive(meta)
        waited: int | None = meta[_WAITED]
        return waited

    def close(self) -> None:
        request_started.disconnect(self._on_start)
        request_finished.disconnect(self._on_finish)

    def _begin(self, meta: MutableMapping[str, Any]) -> None:
        """Start to watch. A worker that starts in a crowd must not take its queue for zero."""
        self._busy_at, shown = clock.now(), self._shown_by(meta)
        if shown is not None and shown > CLOCK_ERROR:
            self._zero, self._trial_ends = shown, self._busy_at + TRIAL
        meta[_WAITED] = None if shown is None else 0
        request_started.connect(self._on_start)
        request_finished.connect(self._on_finish)

    def _on_start(self, environ: MutableMapping[str, Any] | None = None, **kwargs: object) -> None:
        if environ is not None:
            self._in_flight.discard(threading.get_ident())  # in case its last request sent no end
            self._arrive(environ)
            self._in_flight.add(threading.get_ident())

    def _on_finish(self, **kwargs: object) -> None:
        self._busy_at = clock.now()
        self._in_flight.discard(threading.get_ident())

    def _arrive(self, meta: MutableMapping[str, Any]) -> None:
        now, shown = clock.now(), self._shown_by(meta)
        is_idle = not self._in_flight and now - (self._busy_at or now) >= IDLE
        self._busy_at = now
        meta[_WAITED] = None if shown is None else self._against_zero(shown, is_idle, now)

    def _against_zero(self, shown: int, is_idle: bool, now: int) -> int:
        """Move the zero by what this request shows, and give the request's true wait."""
        # In a queue, one gap may be a stall of ours, and each would raise the zero by the queue.
        if is_idle and not self._has_queue:
            self._zero, self._trial_ends = shown, math.inf
        elif now >= self._trial_ends:
            self._zero, self._trial_ends = min(self._zero, 0), math.inf
        self._zero = min(self._zero, shown)
        waited = 0 if is_idle else shown - self._zero
        self._has_queue = waited >= IDLE
        return waited

    def _shown_by(self, meta: MutableMapping[str, Any]) -> int | None:
        start = started_at(meta.get("HTTP_X_REQUEST_START", ""))
        if start is None or not self._addressing.client(meta).via_trusted_proxy:
            return None
        return clock.now() - start
