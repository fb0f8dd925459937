"""The algorithms, as pure functions of a counter's state. `stores/redis/step.lua` is their twin.

A state is (expires, body). From `expires` on it is void, and the functions see EMPTY instead.

`take` returns (ready, remaining, reset, state). If the cost fits, `ready` is now and the rest
describe the counter with the cost spent. If not, `ready` is the first moment at which it will
fit, and the state is None. The cost is never above the capacity, unless `force` makes it fit.
`remaining` is negative while the counter is overdrawn.

`settle` changes a charge from its `cost` to its `final` cost, and returns the new state or None.
It finds the charge by its receipt, which is the `expires` that `take` returned: that differs from
one window to the next. A charge of nothing was never stored, so the state may be EMPTY.

Every number stays whole and below 2**53, so that Lua's doubles give the same results.
"""

from collections.abc import Callable
from struct import Struct, pack, unpack
from typing import Protocol

from django_throttlekit.core.log import log_outline, log_settle, log_take
from django_throttlekit.core.quotas import quota_settle, quota_take
from django_throttlekit.core.rates import MAX_QUOTA, MAX_WINDOW
from django_throttlekit.core.types import (
    CEILING,
    EMPTY,
    OUTLINE_POINTS,
    Algorithm,
    Charge,
    Limit,
    Outline,
    State,
    Taken,
)


class Take(Protocol):
    def __call__(
        self, state: State, now: int, charge: Charge, cost: int, force: bool = False
    ) -> Taken: ...


Settle = Callable[[State, int, Charge], State | None]

_ONE, _TWO = Struct("<Q"), Struct("<QQ")


# Fixed and anchored windows, and marks. The body is the amount used; the window ends at `expires`.


def _window_end(now: int, limit: Limit) -> int:
    start = now - now % limit.window if limit.algorithm is Algorithm.FIXED_WINDOW else now
    return start + limit.window


def window_take(state: State, now: int, charge: Charge, cost: int, force: bool = False) -> Taken:
    end, body = state
    used = _ONE.unpack(body)[0] if body else 0
    if not end or (cost and charge.limit.algorithm is Algorithm.MARK):
        end = max(end, _window_end(now, charge.limit))
    left = charge.limit.capacity - used
    if cost > left and not force:
        return end, left, end, None
    return now, left - cost, end, (end, _ONE.pack(min(used + cost, CEILING)))


def window_settle(state: State, now: int, charge: Charge) -> State | None:
    end, body = state
    more = charge.final - charge.cost
    # A refund or a reset lets an anchored window start again while the charge's own is still open.
    if charge.receipt <= now or (more < 0 and end != charge.receipt):
        return None
    if charge.limit.algorithm is Algorithm.MARK:
        end = max(end, charge.receipt)
    used = min((_ONE.unpack(body)[0] if body else 0) + more, CEILING)
    return (end or charge.receipt, _ONE.pack(used)) if used > 0 else EMPTY


# The token bucket. The body is the time of the last write and the debt then. Debt is what was
# spent, so it outlives a change of burst. It is counted in tokens times the window, so that
# a millisecond refills a whole number: the quota.


def _debt(body: bytes, now: int, limit: Limit) -> tuple[int, int, int]:
    last, debt = _TWO.unpack(body) if body else (now, 0)
    at, refill = max(now, last), max(limit.quota, 1)
    return at, max(0, debt - (at - last) * refill), refill


def _ceil(a: int, b: int) -> int:
    return (a + b - 1) // b


def _deeper(debt: int, cost: int, limit: Limit) -> int:
    """The debt with `cost` added. An overdraft takes no longer to repay than the longest window."""
    deepest = limit.capacity * limit.window + MAX_WINDOW * max(limit.quota, 1)
    return min(debt + cost * limit.window, deepest, CEILING)


def bucket_take(state: State, now: int, charge: Charge, cost: int, force: bool = False) -> Taken:
    limit = charge.limit
    at, debt, refill = _debt(state[1], now, limit)
    short = debt - (limit.capacity - cost) * limit.window
    if short <= 0:
        debt += cost * limit.window
    elif force:
        debt, short = _deeper(debt, cost, limit), 0
    remaining, full = limit.capacity - _ceil(debt, limit.window), at + _ceil(debt, refill)
    if short > 0:
        return at + _ceil(short, refill), remaining, min(full, state[0]), None
    return now, remaining, full, (full, _TWO.pack(at, debt))


def bucket_settle(state: State, now: int, charge: Charge) -> State | None:
    limit, more = charge.limit, charge.final - charge.cost
    if more > 0:
        # Refill that nobody has used since the charge pays for the difference. The state outlasts
        # its debt, so that the next settlement cannot use that refill again.
        at, debt, refill = _debt(state[1], min(now, charge.receipt), limit)
        debt = _deeper(debt, more, limit)
        return max(at + _ceil(debt, refill), now + limit.window), _TWO.pack(at, debt)
    if not state[1] or charge.receipt <= now:
        return None
    at, debt, refill = _debt(state[1], now, limit)
    # What has refilled since the charge is back already.
    debt -= min(-more * limit.window, max(0, charge.receipt - at) * refill)
    return (at + _ceil(debt, refill), _TWO.pack(at, debt)) if debt > 0 else EMPTY


# The sliding counter. The body is the time of the last write, then a count for each slice: first
# the one that is leaving, last the one that holds that time.


def _slices(body: bytes, now: int, limit: Limit) -> tuple[int, int, list[int]]:
    """The counts moved to the slices of now, which also carries them over a change of buckets."""
    length, counts = limit.window // limit.buckets, [0] * (limit.buckets + 1)
    if not body:
        return now, length, counts
    last, *stored = unpack(f"<{len(body) // 8}Q", body)
    at, old_length = max(now, last), limit.window // (len(stored) - 1)
    leaving = at // length - limit.buckets
    for age, count in enumerate(reversed(stored)):
        if count:
            latest = min(last, (last // old_length - age + 1) * old_length - 1)
            if (index := latest // length - leaving) >= 0:
                counts[index] += count
    return at, length, counts


def _counter_state(at: int, length: int, counts: list[int]) -> State:
    for index in reversed(range(len(counts))):
        if counts[index]:
            return (at // length + index + 1) * length, pack(f"<{len(counts) + 1}Q", at, *counts)
    return EMPTY


def _count(count: int, length: int) -> int:
    """A slice's count, bounded so that its share and the sum of all slices stay exact."""
    return max(0, min(count, CEILING // length, 10 * MAX_QUOTA))


def _fits_at(slice_end: int, length: int, counts: list[int], room: int) -> int:
    """The first moment at which a cost fits, given the `room` that it would leave."""
    index = 0
    while room < 0:
        index += 1
        room += counts[index]
    return slice_end + index * length - room * length // counts[index]


def counter_outline(state: State, now: int, limit: Limit) -> Outline:
    at, length, counts = _slices(state[1], now, limit)
    slice_end = at - at % length + length
    leaving = _ceil(counts[0] * (slice_end - at), length)
    used = leaving + sum(counts[1:])
    amounts = range(used, 0, -_ceil(used, OUTLINE_POINTS) or -1)
    return tuple([(_fits_at(slice_end, length, counts, leaving - n), n) for n in amounts])


def counter_take(state: State, now: int, charge: Charge, cost: int, force: bool = False) -> Taken:
    at, length, counts = _slices(state[1], now, charge.limit)
    slice_end = at - at % length + length
    room = charge.limit.capacity - sum(counts[1:])
    left = room - _ceil(counts[0] * (slice_end - at), length)
    if cost > left and not force:
        ready = _fits_at(slice_end, length, counts, room - cost)
        return ready, left, _counter_state(at, length, counts)[0], None
    counts[-1] = _count(counts[-1] + cost, length)
    expires, body = _counter_state(at, length, counts)
    return now, left - cost, max(now, expires), (slice_end + charge.limit.window, body)


def counter_settle(state: State, now: int, charge: Charge) -> State | None:
    at, length, counts = _slices(state[1], now, charge.limit)
    index = charge.receipt // length - at // length - 1
    if not 0 <= index < len(counts):
        return None
    counts[index] = _count(counts[index] + charge.final - charge.cost, length)
    return _counter_state(at, length, counts)


ALGORITHMS: dict[Algorithm, tuple[Take, Settle]] = {
    Algorithm.SLIDING_WINDOW: (log_take, log_settle),
    Algorithm.SLIDING_COUNTER: (counter_take, counter_settle),
    Algorithm.FIXED_WINDOW: (window_take, window_settle),
    Algorithm.ANCHORED_WINDOW: (window_take, window_settle),
    Algorithm.MARK: (window_take, window_settle),
    Algorithm.CALENDAR: (quota_take, quota_settle),
    Algorithm.TOKEN_BUCKET: (bucket_take, bucket_settle),
}
OUTLINES = {Algorithm.SLIDING_WINDOW: log_outline, Algorithm.SLIDING_COUNTER: counter_outline}
