"""One store call, as a pure function. A store runs it atomically; Redis runs its twin in Lua."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django_throttlekit.core.algorithms import ALGORITHMS, OUTLINES
from django_throttlekit.core.log import thinned
from django_throttlekit.core.penalties import penalty_take
from django_throttlekit.core.quotas import balance_of, open_quota, receipt_of
from django_throttlekit.core.types import (
    EMPTY,
    NEVER,
    Algorithm,
    Charge,
    LazyBytes,
    Op,
    Outline,
    Reading,
    State,
    Taken,
)

FORMAT = 1
PENDING_WAIT = 1000  # nobody knows when a request in flight will end

_ENVELOPE = struct.Struct("<BQ")  # the format and `expires`; the algorithm's body follows
_STORED: Any = (bytes, LazyBytes)
_DAMAGED = (struct.error, ValueError, ArithmeticError, IndexError)
# Looking a member up on its enum is slow, and these are on the path of every request.
_LOG, _ANCHORED = Algorithm.SLIDING_WINDOW, Algorithm.ANCHORED_WINDOW
_QUOTA, _PENALTY = Algorithm.CALENDAR, Algorithm.PENALTY
_GRADUAL = (Algorithm.SLIDING_COUNTER, Algorithm.TOKEN_BUCKET)
_HIT, _FORCE = Op.HIT, Op.FORCE
_SPENDING, _CHARGING, _PUNISHING = (Op.HIT, Op.PEEK, Op.FORCE), (_HIT, _FORCE), (_HIT, Op.REFUSE)

Write = tuple[int, int, bytes | None]  # a charge's index, its expiry, and its value (None: delete)
Stepped = tuple[list[Reading], list[Write]]


def step(op: Op, charges: Sequence[Charge], values: Sequence[object], now: int) -> Stepped:
    """Apply `op` to the stored `values`, and say what to write back."""
    if op is _HIT or op < Op.SETTLE:
        return _judge(op, charges, values, now)
    if op == Op.RESET:
        return [], [(i, 0, None) for i, value in enumerate(values) if value is not None]
    if op == Op.FORCE and any(charge.limit.is_quota for charge in charges):
        looked = _in_turn(Op.LOOK, charges, values, now)
        if any(reading.unknown for reading in looked[0]):
            return looked
    return _in_turn(op, charges, values, now)


def _in_turn(op: Op, charges: Sequence[Charge], values: Sequence[object], now: int) -> Stepped:
    """Apply the charges one after another, so that several may name one counter."""
    readings: list[Reading] = []
    places: dict[str, int] = {}
    writes: dict[int, Write] = {}
    for i, charge in enumerate(charges):
        place = places.setdefault(charge.key, i)
        value = writes[place][2] if place in writes else values[place]
        if op == Op.SETTLE:
            written = _settle(charge, _open(value, now), now)
        else:
            reading, written = _judge(op, [charge], [value], now)
            readings += reading
        for _, expires, new in written:
            writes[place] = place, expires, new
    return readings, [write for place, write in writes.items() if write[2] != values[place]]


def _judge(op: Op, charges: Sequence[Charge], values: Sequence[object], now: int) -> Stepped:
    """Try every charge, and then make those of each group that passed."""
    tries: list[tuple[State, Taken, bool]] = []
    writes: dict[int, Write] = {}
    pending: dict[int, int] = {}  # by group
    held_back, offended, unknown = set(), set(), set()
    refused, force = op not in _SPENDING, op is _FORCE
    for i, charge in enumerate(charges):
        limit, state, only_pending = charge.limit, _open(values[i], now), False
        if limit.algorithm is _QUOTA:
            stored = state
            state, known = open_quota(stored, now, charge, raising=op == Op.RESTORE)
            if not known:
                unknown.add(i)
                refused = True
            elif state != stored:
                writes[i] = _write(i, state)
        if limit.algorithm is _PENALTY:
            tried = penalty_take(state, now, limit, charge.group in offended)
        else:
            tried = _take(state, now, charge, charge.cost, force)
        if limit.pending:
            pending[charge.group] = limit.capacity - tried[1] - (charge.cost if tried[3] else 0)
        if tried[0] > now:
            held_back.add(charge.group)
            refused = refused or not charge.soft
            if limit.is_rate:
                only_pending = tried[0] < NEVER and 0 < charge.cost - tried[1] <= pending.get(
                    charge.group, 0
                )
                if not only_pending:
                    offended.add(charge.group)
        tries.append((state, tried, only_pending))

    readings = []
    for i, (state, (ready, remaining, reset, new), only_pending) in enumerate(tries):
        charge, over, receipt = charges[i], ready > now, 0
        algorithm, cost = charge.limit.algorithm, charge.cost
        outline = _outline(state, now, charge) if 2 * remaining < charge.limit.capacity else ()
        if over or algorithm is _PENALTY:  # a sentence may be shortened so much that it has ended
            if new and op in _PUNISHING and not unknown:
                writes[i] = _write(i, new)
            if only_pending:
                ready = min(ready, now + PENDING_WAIT)
        elif new and (refused or charge.group in held_back):
            _, remaining, reset, _ = _take(state, now, charge, 0)
        elif new:
            # A charge of nothing is not stored, but it does start an anchored window.
            changed = cost or (algorithm is _ANCHORED and new != state)
            state = new if changed else state
            if op in _CHARGING:
                receipt = receipt_of(new) if algorithm is _QUOTA else new[0] or 1
                if changed:
                    writes[i] = _write(i, new)
                if remaining < cost:
                    ready = _take(state, now, charge, cost)[0]
        balance = balance_of(state).under(charge.limit) if algorithm is _QUOTA else None
        used = balance.used if balance else charge.limit.capacity - remaining
        gradual = algorithm in _GRADUAL or (remaining < 0 and algorithm is _LOG)
        remaining, refill_at = max(remaining, 0), reset
        if gradual and remaining < charge.limit.capacity:
            refill_at = _take(state, now, charge, remaining + 1)[0]
        readings.append(
            Reading(
                over, remaining, reset, ready, receipt, refill_at, only_pending, used, balance,
                i in unknown, outline,
            )
        )  # fmt: skip
    return readings, [*writes.values()]


def _outline(state: State, now: int, charge: Charge) -> Outline:
    """When a sliding rate's hits will leave, for use in an outage. A paged log gives none."""
    outline = OUTLINES.get(charge.limit.algorithm)
    if outline and state[1] and charge.limit.is_rate and isinstance(state[1], bytes):
        with suppress(*_DAMAGED):
            return outline(state, now, charge.limit)
    return ()


def shrunk(charge: Charge, value: bytes, most: int) -> bytes:
    """A value that has outgrown `most` bytes, made smaller if it can be. It never holds less."""
    if charge.limit.algorithm is not _LOG or charge.limit.is_lease:
        return value
    head, body = value[: _ENVELOPE.size], value[_ENVELOPE.size :]
    return head + thinned(body, _ENVELOPE.unpack(head)[1], most)


def expiry(value: object) -> int:
    """When a stored value lapses. 0 if it is not one of ours."""
    return _open(value, 0)[0]


def _open(value: Any, now: int) -> State:
    """The state in a stored value. One that is expired or not ours is an empty counter."""
    if isinstance(value, _STORED) and len(value) > _ENVELOPE.size:
        version, expires = _ENVELOPE.unpack(value[: _ENVELOPE.size])
        if version == FORMAT and now < expires < NEVER:
            return expires, value[_ENVELOPE.size :]
    return EMPTY


def _write(index: int, state: State) -> Write:
    expires, body = state
    return index, expires, _ENVELOPE.pack(FORMAT, expires) + body if body else None


def _take(state: State, now: int, charge: Charge, cost: int, force: bool = False) -> Taken:
    limit = charge.limit
    take, _ = ALGORITHMS[limit.algorithm]
    most = limit.capacity + limit.overage
    hopeless = (cost > most or not most) and not force
    if hopeless and limit.is_quota:  # only this period's credit can cover it
        balance = balance_of(state).under(limit)
        hopeless = not balance.granted or cost > balance.left(limit.capacity) + limit.overage
    if hopeless:
        cost = 0
    try:
        ready, remaining, reset, new = take(state, now, charge, cost, force)
    except _DAMAGED:
        ready, remaining, reset, new = take(EMPTY, now, charge, cost, force)
    if hopeless:
        return NEVER, remaining, reset, None
    if new is None:
        ready = min(ready, state[0])  # a lowered rate cannot outlast the state's expiry
    return ready, remaining, reset, new


def _settle(charge: Charge, state: State, now: int) -> list[Write]:
    if charge.final == charge.cost or not charge.receipt or charge.limit.algorithm is _PENALTY:
        return []
    _, settle = ALGORITHMS[charge.limit.algorithm]
    try:
        new = settle(state, now, charge)
    except _DAMAGED:
        return []
    return [_write(0, new)] if new else []
