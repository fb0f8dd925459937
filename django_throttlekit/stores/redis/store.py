"""A store call as a script call, and what to do when its subjects lie on several servers."""

import asyncio
import hashlib
from collections.abc import Awaitable, Sequence
from importlib.resources import files
from struct import Struct
from typing import Any

from django_throttlekit.core import clock
from django_throttlekit.core.types import HIT, LOOK, NEVER, REFUND, Answer, Charge, Reading
from django_throttlekit.stores.base import Busy, Store, StoreError, attempts
from django_throttlekit.stores.redis.node import Link, Node, Refused, command
from django_throttlekit.stores.redis.topology import Cluster, topology

_SCRIPT = files(__package__).joinpath("step.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest().encode()
_CALL, _CHARGE = Struct("<Bqi"), Struct("<BBHBdddddqqq")
_NOW, _READING = Struct("<q"), Struct("<5q")


class RedisStore(Store):
    name, reach, width = "redis", "hosts", 16

    def __init__(self, cache: Any, prefix: str, timeout: float) -> None:
        self._topology = topology(cache, timeout)
        self._prefix = prefix

    def run(self, op: int, charges: Sequence[Charge]) -> Answer:
        if self._topology.single or len({charge.subject for charge in charges}) == 1:
            return self._call(op, charges)
        return self._spread(op, charges)

    def start(self, op: int, charges: Sequence[Charge]) -> Awaitable[Answer] | None:
        # Connecting and following a cluster's redirections take a thread, as do Windows's loops.
        if not self._topology.single or type(asyncio.get_running_loop()).__name__[:8] == "Proactor":
            return None
        node = self._topology.node(b"")
        link = node.idle()
        return self._aexchange(node, link, self._words(op, charges)) if link else None

    def close(self) -> None:
        self._topology.close()

    def _words(self, op: int, charges: Sequence[Charge]) -> list[bytes]:
        manual = clock.manual
        packed = _CALL.pack(op, manual.ms, clock.MANUAL_TTL) if manual else _CALL.pack(op, -1, 1)
        words = [b"%d" % len(charges)]
        for charge in charges:
            _, limit, cost, group, soft, ends, receipt, _ = charge
            words.append((self._prefix + charge.key).encode())
            packed += _CHARGE.pack(
                *(limit.algorithm, soft, group, limit.buckets),
                *(limit.quota, limit.window, limit.capacity, cost, receipt, *ends),
            )
        words.append(packed)
        return words

    def _call(self, op: int, charges: Sequence[Charge]) -> Answer:
        words, cluster = self._words(op, charges), self._topology
        if not isinstance(cluster, Cluster):
            return self._exchange(cluster.node(words[1]), words)
        asked = None
        for _ in attempts():
            try:
                return self._exchange(asked or cluster.node(words[1]), words, asked is not None)
            except Refused as error:  # these three mean that the script did not run
                kind, *details = str(error).split()
                asked = None
                if kind == "MOVED":
                    cluster.forget()
                elif kind == "ASK":
                    host, _colon, port = details[1].rpartition(":")
                    asked = cluster.at(host, int(port))
                elif kind != "TRYAGAIN":
                    raise
        raise Busy

    def _exchange(self, node: Node, words: list[bytes], asking: bool = False) -> Answer:
        link = node.idle() or node.connect()
        try:
            try:
                if asking:
                    link.call(command(b"ASKING"))
                reply = link.call(command(b"EVALSHA", _SHA, *words))
            except Refused as error:
                if not str(error).startswith("NOSCRIPT"):
                    raise
                if asking:
                    link.call(command(b"ASKING"))
                reply = link.call(command(b"EVAL", _SCRIPT, *words))
        except BaseException as error:
            raise _dropped(link, error) from None
        node.keep(link)
        return _answer(reply)

    async def _aexchange(self, node: Node, link: Link, words: list[bytes]) -> Answer:
        try:
            try:
                reply = await link.acall(command(b"EVALSHA", _SHA, *words))
            except Refused as error:
                if not str(error).startswith("NOSCRIPT"):
                    raise
                reply = await link.acall(command(b"EVAL", _SCRIPT, *words))
        except BaseException as error:
            raise _dropped(link, error) from None
        node.keep(link)
        return _answer(reply)

    def _spread(self, op: int, charges: Sequence[Charge]) -> Answer:
        """One atomic call a subject. If any refuses, those already charged are refunded."""
        parts: dict[str, list[Charge]] = {}
        for charge in charges:
            parts.setdefault(charge.subject, []).append(charge)
        answers: dict[str, Answer] = {}
        for subject, part in parts.items():
            answers[subject] = self._call(op, part)
            pairs = zip(part, answers[subject][1], strict=False)
            if op <= HIT and any(reading.over and not charge.soft for charge, reading in pairs):
                for other in parts.keys() - {subject}:
                    if op == HIT and other in answers:
                        self._undo(parts[other], answers[other][1])
                    answers[other] = self._call(op | LOOK, parts[other])
                break
        if op >= REFUND:
            return answers[subject]
        # Each server has its own clock. Waits stay true when all are told in the first one's time.
        now, readings = answers[charges[0].subject][0], []
        for charge in charges:
            then, rest = answers[charge.subject]
            reading = rest.pop(0)
            shift = now - then if reading.ready < NEVER else 0
            readings.append(reading._replace(ready=reading.ready + shift))
        return now, readings

    def _undo(self, charges: list[Charge], readings: list[Reading]) -> None:
        pairs = zip(charges, readings, strict=True)
        if made := [charge._replace(receipt=r.receipt) for charge, r in pairs if r.receipt]:
            self._call(REFUND, made)


def _dropped(link: Link, error: BaseException) -> BaseException:
    """A reply may still arrive on a link that was interrupted, so it is never used again."""
    link.close()
    return StoreError(repr(error)) if isinstance(error, OSError) else error


def _answer(reply: bytes) -> Answer:
    return _NOW.unpack_from(reply)[0], [Reading(*row) for row in _READING.iter_unpack(reply[8:])]
