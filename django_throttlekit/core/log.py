"""The exact log behind `sliding_window`. `algorithms.py` explains states, `take` and `settle`.

The body is the size of an entry and the total cost logged, then an entry for each hit, oldest
first. A wide entry is when the hit leaves and the total before it, so that any sum is a
subtraction. While every cost is 1 an entry is narrow: only the low 32 bits of that time.
"""

from bisect import bisect_right
from collections.abc import Callable
from itertools import count, starmap
from struct import Struct

from django_throttlekit.core.types import (
    CEILING,
    EMPTY,
    OUTLINE_POINTS,
    Charge,
    Limit,
    Outline,
    State,
    Taken,
)

_HEAD, _NARROW, _WIDE = Struct("<BQ"), Struct("<I"), Struct("<QQ")
_START, _WRAP = _HEAD.size, 2**32


class _Log:
    __slots__ = ("body", "expires", "size", "total", "wide_entries", "width")

    def __init__(self, state: State) -> None:
        self.expires, body = state
        self.body = body = body or _HEAD.pack(_NARROW.size, 0)
        self.width, self.total = _HEAD.unpack(body[:_START])
        self.size, spare = divmod(len(body) - _START, self.width)
        self.wide_entries = self.width == _WIDE.size
        if spare or not (self.wide_entries or self.width == _NARROW.size):
            raise ValueError("damaged log")

    def leaves(self, index: int) -> int:
        entry = _WIDE if self.wide_entries else _NARROW
        stored: int = entry.unpack(self.raw(index, index + 1))[0]
        return stored if self.wide_entries else self._widened(stored)

    def _widened(self, low_bits: int) -> int:
        return self.expires - (self.expires - low_bits) % _WRAP

    def before(self, index: int) -> int:
        if self.wide_entries and index < self.size:
            return int(_WIDE.unpack(self.raw(index, index + 1))[1])
        return int(self.total - self.size + index)

    def first_after(self, moment: int) -> int:
        return self.first_above(moment, self.leaves)

    def first_above(self, value: int, key: Callable[[int], int]) -> int:
        """Search inwards from both ends, where answers mostly lie, so that length hardly counts."""
        size, reach = self.size, 1
        while 2 * reach < size:
            if key(size - reach) <= value:
                return bisect_right(range(size), value, size - reach + 1, key=key)
            if key(reach - 1) > value:
                return bisect_right(range(reach - 1), value, key=key)
            reach *= 2
        return bisect_right(range(size), value, key=key)

    def raw(self, start: int, stop: int) -> bytes:
        return self.body[_START + start * self.width : _START + stop * self.width]

    def wide(self, start: int, stop: int, more: int) -> bytes:
        """Those entries, wide, with `more` added to their totals."""
        raw = self.raw(start, stop)
        if not self.wide_entries:
            times = (self._widened(low) for (low,) in _NARROW.iter_unpack(bytes(raw)))
            return b"".join(map(_WIDE.pack, times, count(self.before(start) + more)))
        if not more:
            return raw
        entries = _WIDE.iter_unpack(bytes(raw))
        return b"".join([_WIDE.pack(leaves, before + more) for leaves, before in entries])

    def find(self, leaves: int, cost: int) -> int | None:
        """The last entry of that time and cost."""
        for index in reversed(range(self.first_after(leaves - 1), self.first_after(leaves))):
            if self.before(index + 1) - self.before(index) == cost:
                return index
        return None


def log_bytes(limit: Limit, cost: int | None) -> int:
    """The most that a log can hold, at a fixed cost or (None) at any."""
    narrow = cost == 1 and limit.window < _WRAP
    return limit.capacity // (cost or 1) * (_NARROW if narrow else _WIDE).size


def log_take(state: State, now: int, charge: Charge, cost: int, force: bool = False) -> Taken:
    limit, log = charge.limit, _Log(state)
    first, oldest = 0, log.leaves(0) if log.size else 0
    if oldest <= now and log.size:
        first = 1 if log.size > 1 and log.leaves(1) > now else log.first_after(now)
        oldest = log.leaves(first) if first < log.size else 0
    gone = log.before(first)
    left = limit.capacity - (log.total - gone)
    leaves = max(now + limit.window, log.expires)
    reset = oldest or (leaves if cost else now)
    if cost > left and not force:
        enough = first + cost - left  # if every cost is 1
        if log.wide_entries:
            enough = log.first_above(gone + cost - left - 1, log.before)
        return log.leaves(enough - 1), left, reset, None
    if not cost:
        return now, left, reset, (leaves, state[1])
    width, total = log.width, log.total
    if not log.wide_entries and cost == 1 and limit.window < _WRAP:
        entries = log.raw(first, log.size) + _NARROW.pack(leaves % _WRAP)
    elif log.wide_entries and total < CEILING:
        entries = log.raw(first, log.size) + _WIDE.pack(leaves, total)
    else:
        width, total = _WIDE.size, total - gone
        entries = log.wide(first, log.size, -gone) + _WIDE.pack(leaves, total)
    return now, left - cost, reset, (leaves, _HEAD.pack(width, total + cost) + entries)


def log_outline(state: State, now: int, limit: Limit) -> Outline:
    log = _Log(state)
    first = log.first_after(now)
    gone, stride = log.before(first), (log.size - first - 1) // OUTLINE_POINTS + 1
    cuts = range(log.size, first, -stride or -1)
    return tuple([(log.leaves(cut - 1), log.before(cut) - gone) for cut in cuts])


def thinned(body: bytes, expires: int, most: int) -> bytes:
    """A log in about half of `most` bytes. Its newest hits stay as they are.

    Older ones that came close together become one entry, which leaves with the last of them.
    """
    log, kept = _Log((expires, body)), most // (4 * _WIDE.size) + 1
    cut = max(log.size - kept, 0)
    grain = (expires - log.leaves(0)) // kept + 1
    lots: dict[int, tuple[int, int]] = {}
    for leaves, before in _WIDE.iter_unpack(log.wide(0, cut, 0)):
        lots[leaves // grain] = leaves, lots.get(leaves // grain, (0, before))[1]
    older = b"".join(starmap(_WIDE.pack, lots.values()))
    return _HEAD.pack(_WIDE.size, log.total) + older + log.wide(cut, log.size, 0)


def log_settle(state: State, now: int, charge: Charge) -> State | None:
    log, leaves = _Log(state), charge.receipt
    more = min(charge.final - charge.cost, max(CEILING - log.total, 0))
    if leaves <= now or not more:
        return None
    first, found = log.first_after(now), log.find(leaves, charge.cost)
    if found is not None:
        index, after = found, found + 1
    elif more > 0:  # the difference becomes an entry of its own
        index = after = log.first_after(leaves)
    else:
        return None
    if not charge.final and log.size - first == 1:
        return EMPTY
    if not charge.final and not log.wide_entries:
        width, entries = log.width, log.raw(first, index) + log.raw(after, log.size)
    else:
        own = _WIDE.pack(leaves, log.before(index)) if charge.final else b""
        width = _WIDE.size
        entries = log.wide(first, index, 0) + own + log.wide(after, log.size, more)
    return max(log.expires, leaves), _HEAD.pack(width, log.total + more) + entries
