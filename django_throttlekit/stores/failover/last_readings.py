"""What this worker last saw of each counter, for an outage to continue from."""

from collections.abc import Sequence
from dataclasses import dataclass

from django_throttlekit.core import clock
from django_throttlekit.core.algorithms import OUTLINES
from django_throttlekit.core.types import Algorithm, Answer, Charge, Limit, Reading

MAX_READINGS = 40_000
_REORDERED_MS = 1000  # threads note their answers in any order, but not later than this
_JITTER_MS = 100  # how far two readings of one time can differ, by their ways to this host
_LOG, _BUCKET = Algorithm.SLIDING_WINDOW, Algorithm.TOKEN_BUCKET
_QUOTA, _PENALTY = Algorithm.CALENDAR, Algorithm.PENALTY


class LastReading:
    """A counter's last reading, which tells the most that it can still hold at any later time.

    A sliding window empties by its `steps`: a time, and the most that it holds from then on. In
    between, its hits are taken to stay. Times are by this host's clock.
    """

    __slots__ = ("balance", "epoch", "limit", "shift", "span", "steps", "total", "until", "used")

    def __init__(self, limit: Limit, reading: Reading, then: int, here: int) -> None:
        """`then` is the time of the reading by the store's clock, and `here` by this host's."""
        algorithm = limit.algorithm
        self.limit, self.balance = limit, reading.balance
        self.shift = shift = 0 if algorithm is _QUOTA else here - then
        self.used = int(reading.over) if algorithm is _PENALTY else reading.used
        self.until = here + limit.window if algorithm is _LOG else reading.reset + shift
        self.steps: list[tuple[int, int]] = []
        if algorithm in OUTLINES:
            self.steps = [(at + shift, reading.used - gone) for at, gone in reading.outline]
            self.steps.append((reading.refill_at + shift, limit.capacity - reading.remaining - 1))
        self.span = reading.reset - then  # of a bucket: how long its debt takes to repay
        # In an outage: the fallback's epoch, and what this reading and that epoch came to together.
        self.epoch = 0
        self.total: LastReading | None = None

    def held(self, now: int) -> int:
        limit = self.limit
        if now >= self.until:
            return 0
        if limit.algorithm is _BUCKET:
            return -(-min(self.span, self.until - now) * max(limit.quota, 1) // limit.window)
        return max(0, min([self.used, *(most for at, most in self.steps if at <= now)]))

    def is_vague(self, now: int) -> bool:
        """Whether the counter may hold less than `held` says."""
        return any(at <= now for at, _ in self.steps)

    def falls_to(self, amount: int) -> int:
        """When `held` has come down to `amount`."""
        if self.limit.algorithm is _BUCKET:
            return self.until - self._repaid_in(amount)
        return min([self.until, *(at for at, most in self.steps if most <= amount)])

    def beyond(self, other: "LastReading", now: int) -> int:
        """How much more this holds than another reading of the counter."""
        if self.limit.algorithm is not _BUCKET:
            return self.held(now) - other.held(now)
        longer = self.until - max(other.until, now) - _JITTER_MS  # whole tokens would be too coarse
        return -(-longer * max(self.limit.quota, 1) // self.limit.window)

    def add(self, cost: int, now: int, leaves: int) -> None:
        """Change the cost of a hit that the counter holds until `leaves`."""
        self.used = max(0, self.used + cost)
        self.steps = [(at, most + cost if at < leaves else most) for at, most in self.steps]
        if self.limit.algorithm is _BUCKET:
            self.defer(now, now)
            self.span = max(0, self.span + self._repaid_in(cost))
            self.until = now + self.span

    def defer(self, now: int, start: int) -> None:
        """Repay a bucket's debt only from `start`: until then, a fallback uses the refill."""
        self.span = max(0, min(self.span, self.until - now))
        self.until = start + self.span

    def _repaid_in(self, tokens: int) -> int:
        return tokens * self.limit.window // max(self.limit.quota, 1)


@dataclass(slots=True)
class _Seen:
    """A reading as it came. Most are never needed, so a LastReading is made only on demand."""

    limit: Limit
    reading: Reading
    then: int
    here: int
    last: LastReading | None = None


class LastReadings:
    """The counters used most lately. When the newer half is full, the older half is dropped."""

    def __init__(self) -> None:
        self._newer: dict[tuple[str, str], _Seen] = {}
        self._older: dict[tuple[str, str], _Seen] = {}

    def note(self, charges: Sequence[Charge], answer: Answer) -> None:
        (then, readings), here, newer = answer, clock.now(), self._newer
        for i, reading in enumerate(readings):
            limit = charges[i].limit
            key = charges[i].subject, limit.counter
            old = newer.get(key)
            overtaken = (
                old
                and 0 <= old.then - then < _REORDERED_MS
                and (old.last or old.reading).used > reading.used
            )
            if not (overtaken or reading.unknown):
                newer[key] = _Seen(limit, reading, then, here)
        self._make_room()

    def get(self, charge: Charge) -> LastReading | None:
        key = charge.subject, charge.limit.counter
        seen = self._newer.get(key) or self._older.get(key)
        if seen and not seen.last:
            seen.last = LastReading(seen.limit, seen.reading, seen.then, seen.here)
        return seen.last if seen else None

    def before(self, epoch: int, charge: Charge) -> LastReading | None:
        """What a counter held apart from what the fallback has counted in this epoch."""
        last = self.get(charge)
        return last.total if last and last.total and last.epoch != epoch else last

    def latest(self, charge: Charge) -> LastReading | None:
        last = self.get(charge)
        return last and (last.total or last)

    def note_total(self, epoch: int, charge: Charge, reading: Reading, now: int) -> None:
        """Keep what a fallback's answer came to, with what was held before its epoch."""
        nothing = Reading(0, charge.limit.capacity, now, now, 0)
        last = self.before(epoch, charge) or LastReading(charge.limit, nothing, now, now)
        last.epoch, last.total = epoch, LastReading(charge.limit, reading, now, now)
        self._newer[charge.subject, charge.limit.counter] = _Seen(charge.limit, nothing, 0, 0, last)
        self._make_room()

    def settle(self, charge: Charge, epoch: int | None = None) -> None:
        """Follow a change of cost. `epoch` is that of the fallback that made the charge."""
        last, now = self.get(charge), clock.now()
        if not last:
            return
        leaves = charge.receipt + (0 if epoch else last.shift)
        if charge.limit.is_quota:
            leaves = charge.ends.end
        for each in (None if epoch == last.epoch else last, last.total):
            if each and now < leaves:
                each.add(charge.final - charge.cost, now, leaves)

    def forget(self, charge: Charge) -> None:
        for half in self._newer, self._older:
            half.pop((charge.subject, charge.limit.counter), None)

    def _make_room(self) -> None:
        if len(self._newer) >= MAX_READINGS // 2:
            self._older, self._newer = self._newer, {}
