"""A deadline for clients that have none of their own."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from django_throttlekit.core.background import Pool
from django_throttlekit.stores.base import StoreError

T = TypeVar("T")
MAX_LATE = 4  # threads that a hung server may keep before no further job is started
_MAX_THREADS = 32  # more than a store's calls in flight and the late ones together
_STEP = 0.0025  # seconds


class Deadline:
    """The time that a job has left. A job of several round trips renews it before each."""

    def __init__(self, timeout: float) -> None:
        self._timeout = self._left = timeout
        self._extra, self._missed = 0.0, False

    def renew(self, extra: float = 0) -> None:
        """Start the time anew, or stop a job whose caller has given up on it."""
        if self._missed:
            raise StoreError("the caller has given up")
        self._left, self._extra = self._timeout, extra

    @property
    def is_mostly_spent(self) -> bool:
        return self._left < self._timeout / 2

    def hasten(self) -> None:
        """Take back the extra time, since another job has found the server down."""
        self._extra = 0

    def is_met_by(self, future: Future[Any]) -> bool:
        """Wait in short steps, and count only the steps.

        In a busy process, the job's thread waits for the GIL or the CPU after each of its calls.
        So does this one after each step, which keeps that time from being blamed on the store.
        """
        while self._left + self._extra > 0 and not future.done():
            self._left -= _STEP
            with suppress(TimeoutError):
                future.exception(_STEP)
        self._missed = not future.done()
        return not self._missed


class DeadlineExecutor:
    """Runs jobs in a pool, and gives up on one that is late."""

    def __init__(self, timeout: float, on_exit: Callable[[], None] = lambda: None) -> None:
        self._timeout, self._pool = timeout, Pool("store", _MAX_THREADS, on_exit)
        self._late: set[Future[Any]] = set()

    def run(self, job: Callable[[], T], deadline: Deadline | None = None) -> T:
        if len(self._late) >= MAX_LATE:
            raise StoreError("earlier calls still have no answer")
        try:
            future = self._pool.submit(job)
        except RuntimeError as error:  # no thread can start
            raise StoreError(repr(error)) from error
        if not (deadline or Deadline(self._timeout)).is_met_by(future):
            self._late.add(future)
            future.add_done_callback(self._forget)
            raise StoreError(f"no answer in {self._timeout} s")
        self._pool.join_before_fork()
        return future.result()

    def close(self) -> None:
        self._pool.close()

    def _forget(self, late: Future[Any]) -> None:
        self._late.discard(late)
        self.close()  # a connection that was late is not used again
