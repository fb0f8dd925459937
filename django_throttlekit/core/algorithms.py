"""The algorithms, as pure functions of a counter's state. `stores/redis/step.lua` is their twin.

A state is (expires, body). From `expires` on it is void, and the functions see EMPTY instead.

`take` returns (ready, remaining, reset, state). If the cost fits, `ready` is now and the rest
describe the counter with the cost spent. If not, `ready` is the first moment at which it will
fit, and the state is None. The cost is never above the capacity.

`give` undoes a `take`, and returns the new state or None. It finds the charge by its receipt,
which is the `expires` that `take` returned: that differs from one window to the next.

Every number stays whole and below 2**53, so that Lua's doubles give the same results.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from struct import Struct, pack, unpack

from django_throttlekit.core.rates import DAY
from django_throttlekit.core.types import Algorithm, Charge, Limit

State = tuple[int, bytes]
Taken = tuple[int, int, int, State | None]
Take = Callable[[State, int, Charge, int], Taken]
Give = Callable[[State, int, Charge], State | None]

EMPTY: State = (0, b"")

_ONE, _TWO = Struct("<Q"), Struct("<QQ")


# Fixed, anchored and calendar windows. The body is the amount used; the window ends at `expires`.


def _window_end(now: int, charge: Charge) -> int:
    limit = charge.limit
    if limit.algorithm is Algorithm.FIXED_WINDOW:
        return now - now % limit.window + limit.window
    if limit.algorithm is Algorithm.ANCHORED_WINDOW:
        return now + limit.window
    return next((end for end in charge.ends if end > now), now + DAY)


def window_take(state: State, now: int, charge: Charge, cost: int) -> Taken:
    end, body = state
    used = _ONE.unpack(body)[0] if body else 0
    end = end or _window_end(now, charge)
    left = charge.limit.capacity - used
    if cost > left:
        return end, left, end, None
    return now, left - cost, end, (end, _ONE.pack(used + cost))


def window_give(state: State, now: int, charge: Charge) -> State | None:
    end, body = state
    if end != charge.receipt:
        return None
    used = _ONE.unpack(body)[0] - charge.cost
    return (end, _ONE.pack(used)) if used > 0 else EMPTY


# The token bucket. The body is the time of the last write and the debt then. Debt is what was
# spent, so it outlives a change of burst. It is counted in tokens times the window, so that
# a millisecond refills a whole number: the quota.


def _debt(body: bytes, now: int, limit: Limit) -> tuple[int, int, int]:
    last, debt = _TWO.unpack(body) if body else (now, 0)
    at, refill = max(now, last), max(limit.quota, 1)
    return at, max(0, debt - (at - last) * refill), refill


def _ceil(a: int, b: int) -> int:
    return (a + b - 1) // b


def bucket_take(state: State, now: int, charge: Charge, cost: int) -> Taken:
    limit = charge.limit
    at, debt, refill = _debt(state[1], now, limit)
    short = debt - (limit.capacity - cost) * limit.window
    if short <= 0:
        debt += cost * limit.window
    remaining, full = limit.capacity - _ceil(debt, limit.window), at + _ceil(debt, refill)
    if short > 0:
        return at + _ceil(short, refill), remaining, min(full, state[0]), None
    return now, remaining, full, (full, _TWO.pack(at, debt))


def bucket_give(state: State, now: int, charge: Charge) -> State | None:
    at, debt, refill = _debt(state[1], now, charge.limit)
    # What has refilled since the charge is back already.
    debt -= min(charge.cost * charge.limit.window, max(0, charge.receipt - at) * refill)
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


def counter_take(state: State, now: int, charge: Charge, cost: int) -> Taken:
    at, length, counts = _slices(state[1], now, charge.limit)
    slice_end = at - at % length + length
    room = charge.limit.capacity - sum(counts[1:])
    left = room - _ceil(counts[0] * (slice_end - at), length)
    if cost > left:
        index, room = 0, room - cost
        while room < 0:
            index += 1
            room += counts[index]
        ready = slice_end + index * length - room * length // counts[index]
        return ready, left, _counter_state(at, length, counts)[0], None
    counts[-1] += cost
    state = _counter_state(at, length, counts)
    return now, left - cost, max(now, state[0]), state


def counter_give(state: State, now: int, charge: Charge) -> State | None:
    at, length, counts = _slices(state[1], now, charge.limit)
    index = charge.receipt // length - at // length - 1
    if not 0 <= index < len(counts):
        return None
    counts[index] = max(0, counts[index] - charge.cost)
    return _counter_state(at, length, counts)


# The exact log. The body is the size of an entry and the total cost logged, then an entry for each
# hit, oldest first. A wide entry is when the hit leaves and the total before it, so that any sum
# is a subtraction. While every cost is 1 an entry is narrow: only the low 32 bits of that time.

_HEAD, _NARROW, _WIDE = Struct("<BQ"), Struct("<I"), _TWO
_START, _WRAP = _HEAD.size, 2**32


class _Log:
    __slots__ = ("body", "expires", "size", "total", "wide_entries", "width")

    def __init__(self, state: State) -> None:
        self.expires, body = state
        self.body = body = body or _HEAD.pack(_NARROW.size, 0)
        self.width, self.total = _HEAD.unpack_from(body)
        self.size, spare = divmod(len(body) - _START, self.width)
        self.wide_entries = self.width == _WIDE.size
        if spare or not (self.wide_entries or self.width == _NARROW.size):
            raise ValueError("damaged log")

    def leaves(self, index: int) -> int:
        entry = _WIDE if self.wide_entries else _NARROW
        stored: int = entry.unpack_from(self.body, _START + index * self.width)[0]
        return stored if self.wide_entries else self.expires - (self.expires - stored) % _WRAP

    def before(self, index: int) -> int:
        if self.wide_entries and index < self.size:
            return int(_WIDE.unpack_from(self.body, _START + index * self.width)[1])
        return int(self.total - self.size + index)

    def first_after(self, moment: int) -> int:
        return bisect_right(range(self.size), moment, key=self.leaves)

    def raw(self, start: int, stop: int) -> bytes:
        return self.body[_START + start * self.width : _START + stop * self.width]

    def wide(self, start: int, less: int) -> bytes:
        """The entries from `start` on, wide, with `less` taken off their totals."""
        entries = range(start, self.size)
        return b"".join(_WIDE.pack(self.leaves(i), self.before(i) - less) for i in entries)


def log_bytes(limit: Limit, cost: int | None) -> int:
    """The most that a log can hold, at a fixed cost or (None) at any."""
    narrow = cost == 1 and limit.window < _WRAP
    return limit.capacity // (cost or 1) * (_NARROW if narrow else _WIDE).size


def log_take(state: State, now: int, charge: Charge, cost: int) -> Taken:
    limit, log = charge.limit, _Log(state)
    first, oldest = 0, log.leaves(0) if log.size else 0
    if oldest <= now and log.size:
        first = 1 if log.size > 1 and log.leaves(1) > now else log.first_after(now)
        oldest = log.leaves(first) if first < log.size else 0
    gone = log.before(first)
    left = limit.capacity - (log.total - gone)
    leaves = max(now + limit.window, log.expires)
    reset = oldest or (leaves if cost else now)
    if cost > left:
        enough = first + cost - left  # if every cost is 1
        if log.wide_entries:
            enough = bisect_left(range(log.size), gone + cost - left, first, key=log.before)
        return log.leaves(enough - 1), left, reset, None
    width, total = log.width, log.total
    if not log.wide_entries and cost <= 1 and limit.window < _WRAP:
        entries = log.raw(first, log.size) + _NARROW.pack(leaves % _WRAP)
    elif log.wide_entries and total < 2**52:
        entries = log.raw(first, log.size) + _WIDE.pack(leaves, total)
    else:
        width, total = _WIDE.size, total - gone
        entries = log.wide(first, gone) + _WIDE.pack(leaves, total)
    return now, left - cost, reset, (leaves, _HEAD.pack(width, total + cost) + entries)


def log_give(state: State, now: int, charge: Charge) -> State | None:
    log, cost = _Log(state), charge.cost
    first, index = log.first_after(now), log.first_after(charge.receipt) - 1
    while index >= first and log.leaves(index) == charge.receipt:
        if log.before(index + 1) - log.before(index) == cost:
            if log.size - first == 1:
                return EMPTY
            later = log.wide(index + 1, cost) if log.wide_entries else log.raw(index + 1, log.size)
            head = _HEAD.pack(log.width, log.total - cost)
            return log.expires, head + log.raw(first, index) + later
        index -= 1
    return None


ALGORITHMS: dict[Algorithm, tuple[Take, Give]] = {
    Algorithm.SLIDING_WINDOW: (log_take, log_give),
    Algorithm.SLIDING_COUNTER: (counter_take, counter_give),
    Algorithm.FIXED_WINDOW: (window_take, window_give),
    Algorithm.ANCHORED_WINDOW: (window_take, window_give),
    Algorithm.CALENDAR: (window_take, window_give),
    Algorithm.TOKEN_BUCKET: (bucket_take, bucket_give),
}
