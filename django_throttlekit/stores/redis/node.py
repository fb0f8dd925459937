"""One server: a pool of connections, and a command that is never sent twice.

The connections are the cache's client library's, so TLS, passwords, unix sockets and Sentinel work
as configured. Its clients and pools are not used, because they send a timed-out script again.
"""

import asyncio
import os
import select
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from django_throttlekit.compat.redis import descriptor
from django_throttlekit.stores.base import Busy, NotApplied, StoreError, attempts
from django_throttlekit.stores.deadline import DeadlineExecutor

T = TypeVar("T")
Reply = Any  # whatever the command gives: bytes, a number or a list

# Opening a connection takes up to this many round trips: name look-up, Sentinel, TCP, TLS, AUTH
# and SELECT. The client gives each its own timeout, but for the look-up.
_OPENING_ROUND_TRIPS = 12
_MAX_TIMEOUTS = 4  # the longest wait for one reply from a server that is giving others
_STALL = 0.1  # the share of a timeout by which its timer must be late for the host to have stalled
# The clients cut these codes off a server's error, and raise a class of that name instead.
_CODES = {
    "NoScriptError": "NOSCRIPT",
    "MovedError": "MOVED",
    "AskError": "ASK",
    "TryAgainError": "TRYAGAIN",
    "ClusterCrossSlotError": "CROSSSLOT",
    "NoPermissionError": "NOPERM",
    "BusyLoadingError": "LOADING",
}


class Connection(Protocol):
    """What the connections of redis-py and valkey-py have in common."""

    def connect(self) -> None: ...

    def disconnect(self) -> None: ...

    def can_read(self, timeout: float = 0) -> bool: ...

    def send_packed_command(self, command: list[bytes], check_health: bool = True) -> None: ...

    def read_response(self, *, disconnect_on_error: bool = True) -> Reply: ...


class Refused(NotApplied):
    """The server answered with an error."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


class Unanswered(StoreError):
    """No reply came in time. The link is still open, and whoever catches this must close it."""


def words(*parts: bytes) -> bytes:
    return b"".join([b"$%d\r\n%b\r\n" % (len(part), part) for part in parts])


def command(*parts: str | bytes) -> bytes:
    encoded = [part.encode() if isinstance(part, str) else part for part in parts]
    return b"*%d\r\n%b" % (len(parts), words(*encoded))


def _described(error: Exception) -> str:
    """Describe an error without `repr`, in which redis-py leaves the message out."""
    return str(error) if isinstance(error, StoreError) else f"{type(error).__name__}: {error}"


def _translated(error: Exception) -> StoreError:
    """Give our error for a client's. Each client has its own classes, under the same names."""
    names = [cls.__name__ for cls in type(error).__mro__]
    if names[0] in _CODES:
        return Refused(f"{_CODES[names[0]]} {error}")
    if "ResponseError" in names:
        return Refused(str(error))
    return (Unanswered if "TimeoutError" in names else StoreError)(_described(error))


class Link:
    """An open connection, with one command in flight at most."""

    def __init__(self, connection: Connection, node: "Node") -> None:
        self._connection, self._node, self._sent_at = connection, node, 0.0
        self._poller = None
        if hasattr(select, "poll") and (watched := descriptor(connection)) is not None:
            self._poller = select.poll()
            self._poller.register(watched, select.POLLIN)

    def is_idle(self) -> bool:
        """Whether the link is open and quiet. Ask first, or a close leaves the call in doubt."""
        if self._poller and not self._poller.poll(0):  # much quicker than the client's way
            return True
        try:
            return not self._connection.can_read(0)
        except Exception:  # the server has closed it
            return False

    def send(self, packed: bytes) -> None:
        try:
            self._connection.send_packed_command([packed], False)
        except Exception as error:  # the command's end was not sent, so the server cannot run it
            raise NotApplied(_described(error)) from None
        self._sent_at = time.monotonic()

    def read(self) -> Reply:
        try:
            reply = self._connection.read_response(disconnect_on_error=False)
        except Exception as error:
            failure = _translated(error)
            if not isinstance(failure, Unanswered):
                raise failure from None
        else:
            self._node.heard_at = time.monotonic()
            return reply
        for seconds in self._grace():
            with suppress(Unanswered):
                return self.read_within(seconds)
        # Under gevent, a worker that was busy can see its timer before the reply.
        return self.read_within(0)

    def read_within(self, seconds: float) -> Reply:
        try:
            if self._connection.can_read(seconds):
                return self._connection.read_response()
        except Exception as error:
            raise _translated(error) from None
        raise Unanswered(f"no answer in {self._node.timeout} s")

    async def aread(self) -> Reply:
        if await self._is_readable(self._node.timeout):
            return self.read()
        for seconds in self._grace():
            if await self._is_readable(seconds):
                return self.read()
        return self.read_within(0)  # one more look: a busy loop is not an outage

    def _grace(self) -> Iterator[float]:
        """The further seconds to wait for a reply that has missed the timeout.

        If the timer itself was late, the host has stalled, and a server on it may have too. And a
        server is not down until it has been silent to all of this worker's calls for a timeout.
        """
        timeout = self._node.timeout
        late = time.monotonic() - self._sent_at - timeout
        if late > _STALL * timeout:
            yield min(late, timeout)
        end = self._sent_at + _MAX_TIMEOUTS * timeout
        while (left := min(self._node.heard_at + timeout, end) - time.monotonic()) > 0:
            yield left

    async def _is_readable(self, seconds: float) -> bool:
        loop, watched = asyncio.get_running_loop(), descriptor(self._connection)
        assert watched is not None
        woken: asyncio.Future[bool] = loop.create_future()
        loop.add_reader(watched, _wake, woken, True)
        timer = loop.call_later(seconds, _wake, woken, False)
        try:
            return await woken
        finally:
            timer.cancel()
            loop.remove_reader(watched)

    def call(self, packed: bytes) -> Reply:
        self.send(packed)
        return self.read()

    @property
    def awaitable(self) -> bool:
        """Windows's event loop cannot wait on a descriptor."""
        return os.name != "nt" and descriptor(self._connection) is not None

    def close(self) -> None:
        self._node.links.discard(self)
        self._connection.disconnect()


def _wake(future: asyncio.Future[bool], readable: bool) -> None:
    if not future.done():
        future.set_result(readable)


class Opener:
    """Runs what may hang beyond the client's timeouts, on a bounded number of threads."""

    def __init__(self, timeout: float) -> None:
        self._executor = DeadlineExecutor(timeout * _OPENING_ROUND_TRIPS)

    def run(self, job: Callable[[], T]) -> T:
        try:
            return self._executor.run(job)
        except Exception as error:  # each client has its own family of exceptions
            raise NotApplied(_described(error)) from None
        finally:
            self._executor.close()


class Node:
    def __init__(self, name: str, build: Callable[[], Connection], timeout: float) -> None:
        self.name, self.timeout = name, timeout
        self.heard_at = 0.0  # when it last answered in time
        self._try_opening = partial(Opener(timeout).run, partial(self._open, build))
        self.links: WeakSet[Link] = WeakSet()  # those that are open, since it last failed
        self._idle: list[Link] = []
        self.keep = self._idle.append

    def idle(self) -> Link | None:
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                return None
            if link.is_idle():
                return link
            link.close()

    def connect(self) -> Link:
        """Open a link. If that times out, the links in use will tell whether the server is down."""
        started = time.monotonic()
        try:
            return self._try_opening()
        except NotApplied:
            if time.monotonic() - started < self.timeout:
                raise
            for _ in attempts():
                if link := self.idle():
                    return link
                if not self.links:
                    raise
        raise Busy

    def ask(self, *parts: str | bytes) -> Reply:
        """Run a command whose reply is of no use once it is late."""
        link = self.idle() or self.connect()
        try:
            reply = link.call(command(*parts))
        except BaseException:
            link.close()
            raise
        self.keep(link)
        return reply

    def close(self) -> None:
        self.links = WeakSet()
        while link := self.idle():
            link.close()

    def _open(self, build: Callable[[], Connection]) -> Link:
        connection = build()
        connection.connect()
        self.links.add(link := Link(connection, self))
        return link
