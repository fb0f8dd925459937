"""A store call as a script call, on the server that holds its subject."""

import hashlib
import threading
from collections.abc import Awaitable, Sequence
from functools import cache, partial

from django.core.cache.backends.base import BaseCache

from django_throttlekit.core.types import Answer, Charge, Op
from django_throttlekit.stores.base import (
    PROBE,
    Busy,
    Late,
    NotApplied,
    Store,
    StoreError,
    attempts,
)
from django_throttlekit.stores.redis import diagnosis, protocol
from django_throttlekit.stores.redis.node import (
    Link,
    Node,
    Opener,
    Refused,
    Unanswered,
    command,
    words,
)
from django_throttlekit.stores.redis.topology import Cluster, Topology, topology
from django_throttlekit.stores.sharding import by_subject, run_sharded_in_store

_SHA = hashlib.sha1(protocol.SCRIPT, usedforsecurity=False).hexdigest().encode()
_BY_SHA, _BY_TEXT = words(b"EVALSHA", _SHA), words(b"EVAL", protocol.SCRIPT)
_UNKNOWN = Topology()  # until the first call
_MAX_TRIES = 200_000  # at a subject for a node, which may have one slot of 16,384
_ASKING = command("ASKING")
# After these errors the script has not run, and the server is healthy.
_REDIRECTIONS = ("MOVED", "ASK", "TRYAGAIN")
_RECOVERABLE = ("NOSCRIPT", "CROSSSLOT", *_REDIRECTIONS)


class RedisStore(Store):
    name, reach, width = "redis", "hosts", 16

    def __init__(self, cache: BaseCache, prefix: str, timeout: float) -> None:
        self._cache, self._prefix, self._timeout = cache, prefix, timeout
        self._topology, self._opener = _UNKNOWN, Opener(timeout)
        self._adopting = threading.Lock()

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        if self._topology is _UNKNOWN:
            self._discover()
        if self.scattered and len(by_subject(charges)) > 1:
            return run_sharded_in_store(op, charges, self.run)
        try:
            if node := self._topology.only:
                return _exchange(node, self._command(op, charges))
            return self._follow(self._command(op, charges), self._tag(charges[0].subject))
        except Refused as error:
            if error.code == "CROSSSLOT" and len(by_subject(charges)) > 1:
                self.scattered = True  # one endpoint in cluster mode, as serverless Redis is
                return self.run(op, charges)
            if "can't run this command" in str(error):  # Redis 6 and 7.0 do not say which
                self._try_commands(charges[0].subject)
            raise

    def start(self, op: Op, charges: Sequence[Charge]) -> Awaitable[Answer | None] | None:
        if self.scattered and len(by_subject(charges)) > 1:
            return None
        if node := self._topology.only or self._topology.known(self._tag(charges[0].subject)):
            return _aexchange(node, self._command(op, charges))
        return None

    def node(self, subject: str) -> str:
        found = self._topology.known(self._tag(subject))
        return found.name if found else ""

    def probe(self, node: str) -> Answer:
        if self._topology is _UNKNOWN:
            self._discover()
        self._topology.refresh()
        subject = self._subject_on(node)
        answer = self.run(Op.HIT, [Charge(subject, PROBE)])
        self._try_commands(subject)
        return answer

    def drop(self, node: str) -> None:
        for each in self._topology.nodes():
            if each.name == node:
                each.close()

    def diagnose(self) -> list[str]:
        try:
            self.run(Op.HIT, [Charge("probe", PROBE)])
            found = [
                diagnosis.faults(node, self._tag(self._subject_on(node.name)))
                for node in self._topology.nodes()
            ]
        except (StoreError, Busy) as error:
            return [f"Redis cannot be used: {error}"]
        return list(dict.fromkeys(fault for faults in found for fault in faults))

    def close(self) -> None:
        self._topology.close()

    def _discover(self) -> None:
        found = self._opener.run(partial(topology, self._cache, self._timeout))
        with self._adopting:
            if self._topology is _UNKNOWN:
                self.scattered, self._topology = found.only is None, found

    def _tag(self, subject: str) -> str:
        """The start of a subject's keys, which decides where they lie."""
        return f"{self._prefix}{{{subject}}}"

    def _subject_on(self, node: str) -> str:
        """A subject of our own that lies on a node. Any will do if that has given up its slots."""
        held = any(each.name == node for each in self._topology.nodes())
        subjects = (f"probe{number}" for number in range(_MAX_TRIES))
        return next((each for each in subjects if not held or self.node(each) == node), "probe")

    def _try_commands(self, subject: str) -> None:
        tag = self._tag(subject)
        diagnosis.try_commands(self._topology.node(tag), tag)

    def _command(self, op: Op, charges: Sequence[Charge]) -> bytes:
        packed = _opening(len(charges))
        for charge in charges:
            key = (self._prefix + charge.key).encode()
            packed += b"$%d\r\n%b\r\n" % (len(key), key)
        arguments = protocol.arguments(op, charges)
        return b"%b$%d\r\n%b\r\n" % (packed, len(arguments), arguments)

    def _follow(self, packed: bytes, tag: str) -> Answer:
        """Send a command to the node that holds a key, wherever a cluster has moved that."""
        cluster, asked = self._topology, None
        for _waited in attempts():
            node = asked or cluster.node(tag)
            try:
                return _exchange(node, packed, asking=asked is not None)
            except Refused as error:
                if error.code not in _REDIRECTIONS or not isinstance(cluster, Cluster):
                    raise
                host, _, port = str(error).split()[-1].rpartition(":")
                asked = cluster.at(host, int(port), node) if error.code == "ASK" else None
                if error.code == "MOVED":
                    cluster.refresh()
        raise Busy


@cache
def _opening(keys: int) -> bytes:
    return b"*%d\r\n" % (keys + 4) + _BY_SHA + words(b"%d" % keys)


def _exchange(node: Node, packed: bytes, asking: bool = False) -> Answer:
    link = node.idle() or node.connect()
    try:
        if asking:
            _ask_first(link)
        try:
            reply = link.call(packed)
        except Refused as error:
            if error.code != "NOSCRIPT":
                raise
            if asking:
                _ask_first(link)
            reply = link.call(packed.replace(_BY_SHA, _BY_TEXT, 1))
    except BaseException as error:
        raise _given_up(node, link, error) from None
    node.keep(link)
    return protocol.answer(reply)


def _ask_first(link: Link) -> None:
    try:
        link.call(_ASKING)
    except StoreError as error:
        raise NotApplied(str(error)) from None


async def _aexchange(node: Node, packed: bytes) -> Answer | None:
    """Call on the loop. None if connecting, loading the script or a redirection needs a thread."""
    if not (link := node.idle()):
        return None
    if not link.awaitable:
        node.keep(link)
        return None
    try:
        link.send(packed)
        reply = await link.aread()
    except BaseException as error:
        failure = _given_up(node, link, error)
        if isinstance(failure, Refused) and failure.code in _RECOVERABLE:
            return None
        raise failure from None
    node.keep(link)
    return protocol.answer(reply)


def _given_up(node: Node, link: Link, error: BaseException) -> BaseException:
    """Dispose of a link whose call failed. One on which a reply may yet come is never reused."""
    if isinstance(error, Unanswered):
        return Late(str(error), partial(_collect, link))
    if isinstance(error, Refused) and error.code in _RECOVERABLE:
        node.keep(link)
    else:
        link.close()
    return error


def _collect(link: Link, seconds: float) -> Answer:
    try:
        return protocol.answer(link.read_within(seconds))
    finally:
        link.close()
