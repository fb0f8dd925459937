"""One server: a pool of sockets, and a command that is never sent twice.

The cache's client library opens each connection, so TLS, passwords, unix sockets and Sentinel
work as configured. After that the socket is ours. The library would send a timed-out script
again, and its asyncio connections belong to one event loop, while a bare socket serves any thread
and any loop.
"""

import asyncio
import selectors
import socket
import ssl
from collections.abc import Callable
from typing import Any

from django_throttlekit.stores.base import StoreError
from django_throttlekit.stores.errands import Errands, T

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError)


class Refused(StoreError):
    """The server answered with an error."""


def command(*words: bytes) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words])


class Link:
    """An open connection. Its replies are single strings: bulk, simple or error."""

    def __init__(self, connection: Any, timeout: float) -> None:
        self._connection = connection  # it would close the socket if it were collected
        self._timeout, self._received = timeout, b""
        self._socket: socket.socket = connection._sock
        self._socket.setblocking(False)
        self._selector = _Selector()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def is_open(self) -> bool:
        """Asked before sending: afterwards, a closed socket cannot say whether the script ran."""
        try:
            if self._selector.select(0):
                self._socket.recv(1)
                return False
        except _NOT_YET:  # a TLS record with no data in it
            pass
        except OSError:
            return False
        return True

    def call(self, packed: bytes) -> bytes:
        self._send(packed)
        while self._selector.select(self._timeout):
            if (reply := self._receive()) is not None:
                return reply
        raise TimeoutError(f"no answer in {self._timeout} s")

    async def acall(self, packed: bytes) -> bytes:
        self._send(packed)
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        deadline = loop.time() + self._timeout
        while True:
            woken = loop.create_future()
            loop.add_reader(descriptor, _wake, woken)
            timer = loop.call_at(deadline, _wake, woken)
            try:
                await woken
            finally:
                timer.cancel()
                loop.remove_reader(descriptor)
            # Read before looking at the time: a busy loop is not an outage.
            if (reply := self._receive()) is not None:
                return reply
            if loop.time() >= deadline:
                raise TimeoutError(f"no answer in {self._timeout} s")

    def close(self) -> None:
        # Not the library's disconnect, whose shutdown would reach a parent's copy after a fork.
        self._socket.close()

    def _send(self, packed: bytes) -> None:
        # Nothing else is in flight, so a command fits the socket's buffer.
        self._received = b""
        self._socket.sendall(packed)

    def _receive(self) -> bytes | None:
        try:
            chunk = self._socket.recv(16384)
        except _NOT_YET:
            return None
        if not chunk:
            raise ConnectionError("the server closed the connection")
        data = self._received = self._received + chunk
        line, ended, rest = data.partition(b"\r\n")
        if not ended:
            return None
        if line[0] == 36:  # $
            return rest[:-2] if len(rest) == int(line[1:]) + 2 else None
        if line[0] == 45:  # -
            raise Refused(line[1:].decode(errors="replace"))
        return line[1:]


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Node:
    def __init__(self, build: Callable[[], Any], timeout: float) -> None:
        self.build, self._timeout = build, timeout
        self._idle: list[Link] = []

    def idle(self) -> Link | None:
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                return None
            if link.is_open():
                return link
            link.close()

    def connect(self) -> Link:
        def opened() -> Link:
            connection = self.build()
            connection.connect()
            return Link(connection, self._timeout)

        return within(self._timeout, opened)

    def keep(self, link: Link) -> None:
        self._idle.append(link)

    def close(self) -> None:
        while link := self.idle():
            link.close()


def within(timeout: float, job: Callable[[], T]) -> T:
    """One deadline over all that the library does: name look-up, Sentinel and the handshakes."""
    errands = Errands(timeout)
    try:
        return errands.run(job)
    except StoreError:
        raise
    except Exception as error:  # each library has its own family of exceptions
        raise StoreError(repr(error)) from error
    finally:
        errands.close()
