"""The one writer, which takes what requests gather in memory to the database."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from django.db import NotSupportedError

from django_throttlekit.compat.servers import ends_without_warning, pauses_between_requests
from django_throttlekit.core.background import Runner
from django_throttlekit.errors import log_seldom
from django_throttlekit.runtime.database import UNUSABLE, has_database, using_host_lock

INTERVAL, URGENT, DRAIN = 0.5, 0.2, 10.0  # seconds
URGENT_IN_POOL = 2.0  # no client waits for a pool's worker, and no later call may come
_PAUSE = 0.1  # seconds between a stopping process's tries at a database that refuses
# The seconds that a write waits for another worker's connection to close. It is long, because on
# a locked table, going ahead would only add a connection that waits.
LOCK_WAIT, URGENT_LOCK_WAIT = 30.0, 1.0
# A write that fails after these seconds has waited for a lock, and is worth another try.
LOCKED = 0.5


class Buffer(Protocol):
    """Figures that wait in memory."""

    name: str  # what they are called in a log line

    @property
    def pending(self) -> bool:
        """Whether anything is waiting, or is being written. This takes no lock."""

    def flush(self) -> None:
        """Write what is waiting. If the database raises, it all goes on waiting."""


class Writer:
    # While this is true, whoever adds to a buffer must call `write_now` before it returns.
    urgent = False
    stopping = False  # so a buffer that is written seldom is due now

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = list(buffers)

    @property
    def pending(self) -> bool:
        return any(buffer.pending for buffer in self.buffers)

    def write_now(self, in_request: bool) -> None:
        raise NotImplementedError

    def drain(self) -> None:
        """Called when the process stops."""

    def close(self) -> None:
        """Called when the runtime is discarded."""


class BackgroundWriter(Writer):
    """Writes on a thread of its own, and so on a connection outside any request's transaction."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        in_use: Callable[[], bool] = lambda: True,
        chores: Sequence[Callable[[], None]] = (),
    ) -> None:
        """`chores`, such as pruning, wait until the worker is `in_use`."""
        super().__init__(buffers)
        self._in_pool = ends_without_warning()
        self.urgent = self._in_pool or pauses_between_requests()
        self._save: Callable[[], bool] = lambda: False
        self._in_use = in_use
        self._chores = list(chores)
        self.thread = Runner("writer", INTERVAL, self.write)
        self._failures = 0
        self._writing = threading.Lock()

    def add(self, buffer: Buffer, chore: Callable[[], None], save: Callable[[], bool]) -> None:
        """Take on the ledger, which is built later, and is written first.

        `save` puts its figures on disk, and says whether there were any.
        """
        self.buffers, self._chores = [buffer, *self.buffers], [chore, *self._chores]
        self._save = save

    def write(self) -> None:
        with self._writing, using_host_lock(lambda: URGENT_LOCK_WAIT if self.urgent else LOCK_WAIT):
            started = time.monotonic()
            written = [_attempt(buffer.flush, buffer.name) for buffer in self.buffers]
            refused = not all(written) and time.monotonic() - started < LOCKED
            for chore in self._chores:
                if self._in_use() and not self.stopping:
                    _attempt(chore, "Changes that tidy our tables")
        self._failures += refused

    def write_now(self, in_request: bool) -> None:
        written = self._wait(URGENT_IN_POOL if self._in_pool else URGENT)
        if not written and (self.stopping or self._in_pool):
            self._save()

    def drain(self) -> None:
        self._finish(persist=not self.stopping and has_database())

    def close(self) -> None:
        self._finish(persist=False)
        self.thread.stop()

    def _finish(self, persist: bool) -> None:
        """Save the bill, and write all. With `persist`, the bill outwaits a short outage."""
        # From now on, the process may be killed as soon as a request has been answered.
        self.urgent = self.stopping = True
        deadline = time.monotonic() + DRAIN
        self._save()
        while not self._wait(deadline - time.monotonic()):
            is_owed = self._save()
            if not (is_owed and persist and time.monotonic() < deadline):
                note = " Its quota use waits in STATE_DIR for another worker." if is_owed else ""
                log_seldom("drain", "The process stops with figures that are not written.%s", note)
                return
            time.sleep(_PAUSE)

    def _wait(self, seconds: float) -> bool:
        """Wait until all is written. False if the time runs out, or the database refuses."""
        deadline, give_up = time.monotonic() + seconds, self._failures + 2
        while self.thread.running and self.pending:
            if self._failures >= give_up or time.monotonic() > deadline:
                return False
            self.thread.wake()
            time.sleep(0.005)
        return True


def _attempt(job: Callable[[], None], name: str) -> bool:
    """Run one of the writer's jobs, whose error must not starve the next. False if it failed."""
    try:
        job()
        return True
    except NotSupportedError as error:
        log_seldom(name, "%s cannot be written to this database (%r).", name, error, every=600)
    except UNUSABLE as error:
        log_seldom(name, "%s cannot be written yet (%r).", name, error, every=600)
    except Exception:
        log_seldom((name, "fault"), "%s cannot be written.", name, trace=True)
    return False
