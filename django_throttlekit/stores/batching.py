"""Stores that need several round trips for a decision, and so let waiting calls share them.

Memcached and the database lock a counter, read it and write it back. Call by call, a counter 4 ms
away could be charged only some 70 times a second. So a worker sends one batch at a time to each
counter, and the calls that arrive meanwhile all join the next, where they are decided in order.
"""

import asyncio
import hashlib
import random
import threading
import time
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.background import Pool
from django_throttlekit.core.step import shrunk, step
from django_throttlekit.core.types import Answer, Charge, Op
from django_throttlekit.errors import log_seldom
from django_throttlekit.stores import base
from django_throttlekit.stores.base import Busy, Contended, NotApplied, Store, StoreError
from django_throttlekit.stores.deadline import Deadline, DeadlineExecutor

PAUSE = 0.01  # the longest, in seconds, before a lock that was taken is tried again
_MAX_RIVALS_WAIT = 20.0  # seconds that a call may wait for a lock that keeps changing hands


class Change(NamedTuple):
    expires: int
    value: bytes | None  # None deletes the counter


class Call:
    def __init__(self, op: Op, charges: Sequence[Charge], keys: list[str]) -> None:
        self.op, self.charges, self.keys = op, charges, keys
        self.future: Future[Answer] = Future()
        self.future.set_running_or_notify_cancel()  # so that a task that is cancelled leaves it be
        self.since = time.monotonic()
        self.moved_at = self.since  # when the queue that it waits in was last seen to move
        self.rival: object = None


class Decided(NamedTuple):
    now: int
    answers: list[Answer | None]  # for each call; None if its counter has no room for it
    changes: dict[str, Change]


class Batch:
    """Calls that share a counter, and go to the server together."""

    def __init__(self, calls: list[Call], max_bytes: int, deadline: Deadline) -> None:
        self.calls, self._max_bytes, self.deadline = calls, max_bytes, deadline
        # One order for all workers, so that their locks do not cross.
        self.keys = sorted({key for call in calls for key in call.keys})
        self.in_doubt = False  # whether a failure from now on may leave its changes made

    def decide(self, stored: Mapping[str, object]) -> Decided:
        """Apply the calls one after the other. Each sees what those before it wrote."""
        values, decided = dict(stored), Decided(clock.now(), [], {})
        for call in self.calls:
            self.deadline.renew()  # our own work is not the server's delay
            found = [values.get(key) for key in call.keys]
            readings, writes = step(call.op, call.charges, found, decided.now)
            for position, (i, expires, value) in enumerate(writes):
                if value and len(value) > self._max_bytes:
                    writes[position] = i, expires, shrunk(call.charges[i], value, self._max_bytes)
            oversized = [i for i, _, value in writes if len(value or b"") > self._max_bytes]
            if not all(call.charges[i].soft for i in oversized):
                log_seldom("oversized", "A counter has filled its item, so requests are denied.")
                decided.answers.append(None)
                continue
            decided.answers.append((decided.now, readings))
            for i, expires, value in writes:
                if i not in oversized:
                    values[call.keys[i]] = value
                    decided.changes[call.keys[i]] = Change(expires, value)
        return decided


class BatchingStore(Store):
    """Queues calls, and sends them in batches from a pool, under a deadline."""

    reach = "hosts"
    width = 4096  # a call that waits takes neither a thread nor a connection
    max_batches: int  # at once, each on its own connection
    max_keys = 256  # a batch takes no further call that would bring it more counters than this

    def __init__(self, timeout: float, prefix: str, longest_key: int) -> None:
        self._timeout, self._prefix, self._longest_key = timeout, prefix, longest_key
        self._executor = DeadlineExecutor(timeout, self._disconnect)
        self._senders = Pool("batch", 2 * self.max_batches)  # one that is ending starts the next
        self._lock = threading.Lock()
        self._waiting: list[Call] = []
        self._batches: set[Batch] = set()
        self._in_use: set[str] = set()  # the keys of the batches under way

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        call, batch = self._call(op, charges), None
        with self._lock:
            if self._waiting or self._is_full or not self._in_use.isdisjoint(call.keys):
                self._queue(call)
            else:
                batch = self._begin([call])
        if batch:  # no other call depends on this batch, so the caller sends it
            self._send(batch)
        return call.future.result()

    def start(self, op: Op, charges: Sequence[Charge]) -> Awaitable[Answer]:
        call = self._call(op, charges)
        with self._lock:
            self._queue(call)
        return asyncio.wrap_future(call.future)

    def close(self) -> None:
        self._executor.close()
        self._senders.close()

    def _attempt(self, batch: Batch) -> Decided:
        """Decide the batch's calls and write their changes, atomically, or raise Contended.

        Set `batch.in_doubt` before renewing the deadline for the request that makes them last.
        """
        raise NotImplementedError

    def _disconnect(self) -> None:
        """Close this thread's connection."""
        raise NotImplementedError

    @property
    def _is_full(self) -> bool:
        return len(self._batches) >= self.max_batches

    def _call(self, op: Op, charges: Sequence[Charge]) -> Call:
        return Call(op, charges, [self._shortened(self._prefix + charge.key) for charge in charges])

    def _shortened(self, key: str) -> str:
        """The key, or its digest if the server would refuse it for its length."""
        encoded = key.encode()
        return key if len(encoded) <= self._longest_key else hashlib.sha256(encoded).hexdigest()

    def _queue(self, call: Call) -> None:
        self._waiting.append(call)
        if self._in_use.isdisjoint(call.keys):  # else the batch in its way will dispatch it
            self._dispatch()

    def _dispatch(self) -> None:
        while not self._is_full and (calls := self._take_calls()):
            batch = self._begin(calls)
            try:
                self._senders.submit(self._send, batch)
            except RuntimeError as error:  # no thread can start
                self._end(batch)
                _fail(calls, NotApplied(str(error)))

    def _begin(self, calls: list[Call]) -> Batch:
        batch = Batch(calls, self.max_bytes, Deadline(self._timeout))
        self._batches.add(batch)
        self._in_use.update(batch.keys)
        return batch

    def _end(self, batch: Batch) -> None:
        self._batches.remove(batch)
        self._in_use.difference_update(batch.keys)

    def _take_calls(self) -> list[Call]:
        """Take the oldest call that can go, and those that share a counter with it.

        Calls on other counters stay, so that contention for this one cannot delay them.
        """
        now, waiting, self._waiting = time.monotonic(), self._waiting, []
        calls: list[Call] = []
        keys: set[str] = set()
        closed = set(self._in_use)
        for call in waiting:
            fits = not calls or (
                not keys.isdisjoint(call.keys)
                and len(keys) + sum(key not in keys for key in call.keys) <= self.max_keys
            )
            if now - call.moved_at > base.PATIENCE or now - call.since > _MAX_RIVALS_WAIT:
                call.future.set_exception(Busy())
            elif fits and closed.isdisjoint(call.keys):
                calls.append(call)
                keys.update(call.keys)
            else:
                self._waiting.append(call)
                closed.update(call.keys)  # or later calls could overtake this one for ever
        return calls

    def _send(self, batch: Batch) -> None:
        again: list[Call] = []
        try:
            decided = self._executor.run(partial(self._attempt, batch), batch.deadline)
        except Contended as contended:
            time.sleep(random.uniform(0, PAUSE))
            again = batch.calls
            for call in again:
                if call.rival != contended.rival:
                    call.rival, call.moved_at = contended.rival, time.monotonic()
        except StoreError as error:
            with self._lock:  # those behind need not each wait for the same failure
                unsent, self._waiting = self._waiting, []
                for other in self._batches:
                    other.deadline.hasten()
            _fail(batch.calls, error if batch.in_doubt else NotApplied(str(error)))
            _fail(unsent, NotApplied(str(error)))
        except Exception as error:  # a fault of ours, which must not leave the callers waiting
            _fail(batch.calls, error)
        else:
            for call, answer in zip(batch.calls, decided.answers, strict=True):
                if answer:
                    call.future.set_result(answer)
                else:
                    call.future.set_exception(Busy())
        finally:
            with self._lock:
                self._end(batch)
                self._waiting += again  # at the back, so that other counters get their turn
                self._dispatch()


def _fail(calls: list[Call], error: Exception) -> None:
    for call in calls:
        call.future.set_exception(error)
