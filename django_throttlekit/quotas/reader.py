"""Reads the ledger for requests: on one connection, outside their transactions, with a deadline."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress

from django_throttlekit.compat.servers import outwait_threads
from django_throttlekit.errors import log_seldom
from django_throttlekit.quotas.entries import RowKey
from django_throttlekit.quotas.rows import Found

DEADLINE = 2.0  # seconds
MIN_PAUSE, MAX_PAUSE = 0.5, 30.0  # after a failure, for ten times as long as that took


class Reader:
    """Those who ask while a query runs share the next one."""

    def __init__(self, query: Callable[[Collection[RowKey]], Found]) -> None:
        self._query = query
        self._lock = threading.Lock()
        self._places: set[RowKey] = set()
        self._answer: Future[Found | None] = Future()
        self._busy_since: float | None = None
        self._paused_until = 0.0

    def read(self, places: Collection[RowKey]) -> Found | None:
        """None if the database does not answer, or did not a moment ago."""
        with self._lock:
            now, since = time.monotonic(), self._busy_since
            if now < self._paused_until or (since is not None and now - since > DEADLINE):
                return None
            if since is None:
                try:
                    threading.Thread(None, self._serve, "throttlekit-ledger", daemon=True).start()
                except RuntimeError:  # the process is ending, or may have no more threads
                    return None
                self._busy_since = now
            self._places.update(places)
            answer = self._answer
        with suppress(TimeoutError):
            found = answer.result(DEADLINE)
            outwait_threads("throttlekit-ledger")
            return found
        _warn(f"no answer in {DEADLINE} s")
        return None

    def _serve(self) -> None:
        while True:
            with self._lock:
                places, answer = self._places, self._answer
                if not places:
                    self._busy_since = None
                    return
                self._places, self._answer = set(), Future()
                self._busy_since = time.monotonic()
            answer.set_result(self._try(places))

    def _try(self, places: Collection[RowKey]) -> Found | None:
        started = time.monotonic()
        if started < self._paused_until:
            return None
        try:
            return self._query(places)
        except Exception as error:  # nobody is above this thread, and requests are waiting
            now = time.monotonic()
            self._paused_until = now + min(max(10 * (now - started), MIN_PAUSE), MAX_PAUSE)
            _warn(repr(error))
            return None


def _warn(cause: str) -> None:
    message = "The ledger cannot be read (%s). Until it can, quotas count from what the store has."
    log_seldom("ledger read", message, cause, every=600)
