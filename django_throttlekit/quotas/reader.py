"""Reads the ledger for requests: on one connection, outside their transactions, with a deadline."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress

from django_throttlekit.core.background import Pool
from django_throttlekit.errors import log_seldom
from django_throttlekit.quotas.entries import RowKey
from django_throttlekit.quotas.rows import Found
from django_throttlekit.runtime.database import using_host_lock

DEADLINE = 2.0  # seconds
LOCK_WAIT = 1.0  # the longest that a read waits for one other worker's connection to close
MIN_PAUSE, MAX_PAUSE = 0.5, 30.0  # after a failure, for ten times as long as that took


class Reader:
    """Runs one query at a time. Requests that ask meanwhile share the next one."""

    def __init__(self, query: Callable[[Collection[RowKey]], Found]) -> None:
        self._query, self._pool = query, Pool("ledger", 1)
        self._lock = threading.Lock()
        self._row_keys: set[RowKey] = set()
        self._answer: Future[Found | None] = Future()
        self._busy_since: float | None = None
        self._paused_until = 0.0

    def read(self, row_keys: Collection[RowKey]) -> Found | None:
        """Read rows. None if the database does not answer, or did not a moment ago."""
        with self._lock:
            now, since = time.monotonic(), self._busy_since
            if now < self._paused_until or (since is not None and now - since > DEADLINE):
                return None
            if since is None:
                try:
                    self._pool.submit(self._serve)
                except RuntimeError:  # no thread can start
                    return None
                self._busy_since = now
            self._row_keys.update(row_keys)
            answer = self._answer
        with suppress(TimeoutError):
            found = answer.result(DEADLINE)
            self._pool.join_before_fork()
            return found
        _warn(f"no answer in {DEADLINE} s")
        return None

    def _serve(self) -> None:
        while True:
            with self._lock:
                row_keys, answer = self._row_keys, self._answer
                if not row_keys:
                    self._busy_since = None
                    return
                self._row_keys, self._answer = set(), Future()
                self._busy_since = time.monotonic()
            answer.set_result(self._try(row_keys))

    def _try(self, row_keys: Collection[RowKey]) -> Found | None:
        started = time.monotonic()
        if started < self._paused_until:
            return None
        try:
            with using_host_lock(lambda: LOCK_WAIT):
                return self._query(row_keys)
        except Exception as error:  # nobody is above this thread, and requests are waiting
            now = time.monotonic()
            self._paused_until = now + min(max(10 * (now - started), MIN_PAUSE), MAX_PAUSE)
            _warn(repr(error))
            return None


def _warn(cause: str) -> None:
    message = "The ledger cannot be read (%s). Until it can, quotas count from what the store has."
    log_seldom("ledger read", message, cause, every=600)
