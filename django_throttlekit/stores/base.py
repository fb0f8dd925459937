"""The base of the stores, and their errors. Each adds its way of being atomic to `core.step`."""

import random
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TypeVar

from django_throttlekit.core.rates import DAY
from django_throttlekit.core.types import Algorithm, Answer, Charge, Limit, Op

T = TypeVar("T")

BATCH = 100  # the most charges in one call of many, so that none holds the store up
PATIENCE = 5.0  # seconds that a call may wait for its turn at a healthy store
# A probe writes, because a replica or a full server still answers reads.
PROBE = Limit(Algorithm.ANCHORED_WINDOW, 10**9, 1000, 10**9, counter="probe")
BIRTH_WINDOW = 3650 * DAY
# The end of this window names a store: all who share the store read the same one.
BIRTH = [Charge("store", Limit(Algorithm.ANCHORED_WINDOW, 1, BIRTH_WINDOW, 1, counter="birth"))]


class StoreError(Exception):
    """The store is down. The call may or may not have been applied."""

    def in_doubt(self) -> "StoreError":
        """Give the same failure, for a caller that will not learn what became of the call."""
        return StoreError(str(self))


class NotApplied(StoreError):
    """The store is down, and the call was certainly not applied. It may be sent again."""


class Late(StoreError):
    """The store has not answered in time, but may yet.

    `collect` waits so many more seconds for the answer, and raises StoreError if there is none.
    That, or `in_doubt`, frees the connection.
    """

    def __init__(self, reason: str, collect: Callable[[float], Answer]) -> None:
        super().__init__(reason)
        self.collect = collect

    def in_doubt(self) -> StoreError:
        with suppress(StoreError):
            self.collect(0)
        return super().in_doubt()


class Busy(Exception):
    """The store is healthy, but others kept it for too long. Nothing was applied."""


class Contended(Exception):
    """Another worker was in the way, and nothing was written."""

    def __init__(self, rival: object = None) -> None:
        self.rival = rival  # what tells one hold on the lock from the next, if anything does


class Store:
    name: str
    reach: str  # what it is exact across: "hosts", "host" or "process"
    width = 1  # the most calls that one process makes to one node at once
    scattered = False  # whether one call can be atomic only for one subject
    max_bytes = 500_000_000  # the largest state of one counter

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        raise NotImplementedError

    def start(self, op: Op, charges: Sequence[Charge]) -> Awaitable[Answer | None] | None:
        """`run` for an event loop. None, now or once awaited, means that it takes a thread."""
        return None

    def node(self, subject: str) -> str:
        """The name of the server that holds a subject, if there are several. It never blocks."""
        return ""

    def probe(self, node: str) -> Answer:
        """Raise StoreError unless a node can do all that calls need."""
        return self.run(Op.HIT, [Charge("probe", PROBE)])

    def drop(self, node: str) -> None:
        """Drop the idle connections to a node that has failed."""
        self.close()

    def diagnose(self) -> list[str]:
        """What is wrong with the way that the server is set up, in words."""
        return []

    def close(self) -> None:
        """Drop idle connections. The store stays usable."""

    def closed_for_fork(self) -> AbstractContextManager[None]:
        """Close what a forked child must not inherit, and keep it closed until the block ends."""
        return nullcontext()


def attempts(longest_pause: float = 0.01) -> Iterator[float]:
    """Pace the tries at something contended. Yields the seconds waited, up to PATIENCE."""
    started, pause = time.monotonic(), longest_pause / 50
    yield 0
    while (waited := time.monotonic() - started) < PATIENCE:
        time.sleep(random.uniform(0, pause))
        pause = min(pause * 2, longest_pause)
        yield waited


@contextmanager
def patiently(lock: "threading.Lock") -> Iterator[None]:
    """Hold a lock, or raise Busy."""
    if not lock.acquire(timeout=PATIENCE):
        raise Busy
    try:
        yield
    finally:
        lock.release()


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))
