"""Locks for state that a forked child keeps, such as the registry of policies.

A child has only the thread that forked, so a lock that another thread held would never be freed.
The runtime's own locks need none of this, because a child builds a new runtime.
"""

import os
import threading
from weakref import WeakSet


class ForkSafeLock:
    """A reentrant lock that is free again in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def renew(self) -> None:
        if self._lock.acquire(blocking=False):  # it is free, or the thread that forked holds it
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: WeakSet[ForkSafeLock] = WeakSet()


def _renew_locks() -> None:
    for lock in _locks:
        lock.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
