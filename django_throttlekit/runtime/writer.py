"""The one writer, which takes what requests gather in memory to the database."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from django.db import NotSupportedError

from django_throttlekit.compat.servers import pauses_between_requests
from django_throttlekit.core.background import Runner
from django_throttlekit.errors import log_seldom
from django_throttlekit.runtime import shutdown
from django_throttlekit.runtime.database import UNUSABLE, using_host_lock

INTERVAL, URGENT, DRAIN = 0.5, 0.2, 10.0  # seconds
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

    def start(self) -> None:
        """Called before a request is decided."""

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
        self.urgent = pauses_between_requests()
        self._in_use = in_use
        self._chores = list(chores)
        self.thread = Runner("writer", INTERVAL, self.write)
        self._failures = 0
        self._writing = threading.Lock()

    def start(self) -> None:
        if self.thread.start():
            shutdown.watch_pool_worker()

    def add(self, buffer: Buffer, chore: Callable[[], None]) -> None:
        """Take on a buffer that was built later. It is written first."""
        self.buffers, self._chores = [buffer, *self.buffers], [chore, *self._chores]

    def write(self) -> None:
        with self._writing, using_host_lock(lambda: URGENT_LOCK_WAIT if self.urgent else LOCK_WAIT):
            started = time.monotonic()
            written = [_attempt(buffer.flush, buffer.name) for buffer in self.buffers]
            refused = not all(written) and time.monotonic() - started < LOCKED
            for chore in self._chores if self._in_use() else ():
                _attempt(chore, "Changes that tidy our tables")
        self._failures += refused

    def write_now(self, in_request: bool) -> None:
        self._wait(URGENT)

    def drain(self) -> None:
        # From now on, the process may be killed as soon as a request has been answered.
        self.urgent = self.stopping = True
        if not self._wait(DRAIN):
            log_seldom("drain", "The process stops with figures that are not written.")

    def close(self) -> None:
        self.drain()
        self.thread.stop()

    def _wait(self, seconds: float) -> bool:
        """Wait until all is written. False if it is not."""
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
    except NotSupportedError as error:
        log_seldom(name, "%s cannot be written to this database (%r).", name, error, every=600)
        return False
    except UNUSABLE as error:
        log_seldom(name, "%s cannot be written yet (%r).", name, error, every=600)
        return False
    except Exception:
        log_seldom((name, "fault"), "%s cannot be written.", name, trace=True)
        return False
    return True
