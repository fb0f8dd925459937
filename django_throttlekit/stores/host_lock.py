"""A lock that the workers of a host share, so that among them they open one database connection."""

import hashlib
import os
import random
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from django.core.files import locks
from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_throttlekit.stores.base import Contended

HANGING_UP = 0.5  # the most seconds that PostgreSQL is given to end a connection's process


@contextmanager
def host_lock(database: Mapping[str, Any], patience: Callable[[], float]) -> Iterator[None]:
    """Wait `patience()` seconds for the lock, and raise Contended if others kept taking it.

    If one worker held it all that time, the block goes ahead, since that worker may be frozen.
    """
    server = [database[part] for part in ("HOST", "PORT", "NAME", "USER")]
    name = f"django-throttlekit-{hashlib.sha256(repr(server).encode()).hexdigest()[:16]}.lock"
    path = os.path.join(tempfile.gettempdir(), name)
    with ExitStack() as stack:
        with suppress(OSError):  # with no temporary directory, each worker goes ahead
            file = os.open(path, os.O_CREAT | os.O_RDWR | getattr(os, "O_NOFOLLOW", 0), 0o600)
            stack.callback(os.close, file)
            taken_at = os.fstat(file).st_mtime_ns
            if _lock(file, patience):
                stack.callback(locks.unlock, file)  # closing is not enough after a fork
                os.utime(path)
            elif (latest := os.fstat(file).st_mtime_ns) != taken_at:
                raise Contended(rival=latest)
        yield


def _lock(file: int, patience: Callable[[], float]) -> bool:
    began = time.monotonic()
    while time.monotonic() - began < patience():
        if locks.lock(file, locks.LOCK_EX | locks.LOCK_NB):
            return True
        time.sleep(random.uniform(0, 0.01))
    return False


def hang_up(connection: BaseDatabaseWrapper) -> None:
    """Close a connection, and wait until the server has room for another in its place.

    PostgreSQL counts a closed connection until its process has ended. It leaves its end of the
    socket open until then, so that a client can wait for that.
    """
    with suppress(Error), ExitStack() as stack:
        if connection.vendor == "postgresql" and connection.connection is not None:
            # The driver raises an error of its own if the connection is broken already.
            with suppress(OSError, Error), connection.wrap_database_errors:
                twin = socket.socket(fileno=socket.dup(connection.connection.fileno()))
                stack.callback(_wait_until_closed, stack.enter_context(twin))
        connection.close()


def _wait_until_closed(twin: socket.socket) -> None:
    with suppress(OSError):
        twin.shutdown(socket.SHUT_WR)
        twin.settimeout(HANGING_UP)
        while twin.recv(4096):
            pass
