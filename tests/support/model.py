"""A naive limiter to compare against. It keeps every hit, and works in fractions."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from fractions import Fraction
from math import ceil, floor
from zoneinfo import ZoneInfo

from django_throttlekit.core.rates import DAY, MONTH, WEEK, longest


@dataclass(eq=False)
class Hit:
    at: int
    cost: int
    until: int = 0  # the end of its window, or when its bucket was due to be full


class Model:
    def __init__(self, algorithm, quota, window, capacity, buckets=0):
        self.algorithm, self.quota, self.window = algorithm, quota, window
        self.capacity, self.buckets = capacity, buckets
        self.hits = []
        self.changes = []  # a bucket's (time, tokens taken)
        self.kept_until = 0  # when the store forgets a bucket

    def used(self, now):
        if self.algorithm == "token_bucket":
            spent, then = Fraction(0), 0
            for at, tokens in [*self.changes, (now, 0)]:
                spent = max(0, spent - Fraction((at - then) * self.quota, self.window))
                spent, then = max(0, spent + tokens), at
            return spent
        if self.algorithm == "sliding_counter":
            length = self.window // self.buckets
            inside = [
                Fraction((h.at // length + 1) * length - (now - self.window), length)
                for h in self.hits
            ]
            return sum(
                h.cost * min(1, max(0, share)) for h, share in zip(self.hits, inside, strict=True)
            )
        return sum(hit.cost for hit in self.hits if now < hit.until)

    def remaining(self, now):
        return max(0, floor(self.capacity - self.used(now)))

    def fits(self, now, cost):
        return self.used(now) + cost <= self.capacity

    def wait(self, now, cost):
        """The least whole wait after which `cost` fits, or None."""
        if cost > self.capacity:
            return None
        return self._first(lambda wait: self.fits(now + wait, cost))

    def reset(self, now):
        if self.algorithm in ("token_bucket", "sliding_counter"):
            return now + self._first(lambda wait: self.used(now + wait) == 0)
        live = [hit.until for hit in self.hits if now < hit.until and hit.cost]
        return min(live, default=now if self.algorithm == "sliding_window" else self._end(now))

    def refill_at(self, now):
        wait = self.wait(now, self.remaining(now) + 1)
        return self.reset(now) if wait is None else now + wait

    def _first(self, holds):
        low, high = 0, 10_000 * self.window
        while low < high and not holds(low):
            middle = (low + high) // 2
            low, high = (low, middle) if holds(middle) else (middle + 1, high)
        return low

    def _end(self, now):
        if self.algorithm == "anchored_window":
            return min(self._open_ends(now), default=now + self.window)
        if self.algorithm == "sliding_window":
            return now + self.window
        return (now // self.window + 1) * self.window

    def spend(self, now, cost):
        hit = Hit(now, cost, self._end(now))
        if self.algorithm == "token_bucket":
            used = self.used(now) + cost
            hit.until = now + ceil(used * self.window / self.quota)
            if cost:
                self.changes, self.kept_until = [(now, used)], hit.until
        self.hits = [*(old for old in self.hits if old.at > now - 2 * self.window), hit]
        return hit

    def settle(self, now, hit, final):
        """As if the hit had cost `final` all along."""
        more, hit.cost = final - hit.cost, final
        if self.algorithm == "token_bucket":
            self._settle_bucket(now, hit, more)
        elif self.algorithm == "anchored_window":
            self._settle_anchored(now, hit, more)

    def _settle_anchored(self, now, hit, more):
        """A window that is refunded to nothing is forgotten, and the next hit starts another."""
        if more > 0 and now < hit.until and hit not in self.hits:
            self.hits.append(Hit(hit.at, more, min(self._open_ends(now), default=hit.until)))
        if more < 0 and not self.used(now) and now < hit.until and hit in self.hits:
            self.hits = []

    def _open_ends(self, now):
        return [hit.until for hit in self.hits if now < hit.until]

    def _settle_bucket(self, now, hit, more):
        if now >= self.kept_until:
            self.changes = []
        if more > 0:
            last_write = self.changes[-1][0] if self.changes else 0
            self.changes.append((max(last_write, min(now, hit.until)), more))
            self.kept_until = max(self.reset(now), now + self.window)
        elif more and now < hit.until and self.changes:
            not_yet_refilled = Fraction((hit.until - now) * self.quota, self.window)
            self.changes.append((now, -min(-more, not_yet_refilled)))
            self.kept_until = self.reset(now)


def period(unit, zone, now, renews):
    """The start and end of a quota's period, found by walking through the days."""

    def is_anniversary(day):
        if unit in (DAY, WEEK):
            return unit == DAY or day.weekday() == renews.weekday()
        is_last = (day + timedelta(1)).day == 1
        on_the_day = day.day == renews.day or (is_last and day.day < renews.day)
        return on_the_day and (unit == MONTH or day.month == renews.month)

    today, reach = (
        datetime.fromtimestamp(now / 1000, ZoneInfo(zone)).date(),
        longest(unit) // DAY + 2,
    )
    days = filter(is_anniversary, (today + timedelta(n) for n in range(-reach, reach + 1)))
    starts = [
        int(datetime.combine(d, renews.time(), ZoneInfo(zone)).timestamp()) * 1000 for d in days
    ]
    return max(s for s in starts if s <= now), min(s for s in starts if s > now)


@dataclass(eq=False)
class Unit:
    """One unit of credit."""

    reference: str
    ends: int | None  # None if it is lasting
    spent_in: "Period | None" = None
    is_gone: bool = False  # it is revoked, or was lasting and spent before a reset


@dataclass(eq=False)
class Period:
    start: int
    billed: int = 0
    used: int = 0
    covered: int = 0
    overage: int = 0


class Customer:
    """A naive account. It keeps each unit of credit apart, and marks who has spent it."""

    def __init__(self):
        self.units, self.periods = [], {}

    def enter(self, key, size, ceiling):
        """Go by a plan from now on. `key` is its present period's length and start."""
        self.period = self.periods.setdefault(key, Period(key[1]))
        self.size, self.ceiling = size, ceiling

    def free(self):
        """The credit that the present period may spend, in the order that it does."""
        live = [
            unit
            for unit in self.units
            if not (unit.spent_in or unit.is_gone)
            and (unit.ends is None or unit.ends > self.period.start)
        ]
        return sorted(live, key=lambda unit: unit.ends or float("inf"))

    def held(self):
        return [unit for unit in self.units if unit.spent_in is self.period and not unit.is_gone]

    def pay(self):
        """Pay for the present period's use anew: by the plan, then by credit, then as overage."""
        period = self.period
        period.covered = max(period.covered, min(period.used, self.size))
        for unit in self.held():
            unit.spent_in = None
        for unit in self.free()[: period.used - period.covered]:
            unit.spent_in = period
        period.overage = period.used - period.covered - len(self.held())

    def remaining(self):
        return max(self.size - self.period.used, 0) + len(self.free())

    def hit(self, cost):
        if cost > self.remaining() + self.ceiling - self.period.overage:
            return False
        self.period.used += cost
        self.period.billed += cost
        self.pay()
        return True

    def grant(self, reference, amount, ends):
        self.units += [Unit(reference, ends) for _ in range(amount)]
        self.pay()

    def revoke(self, reference):
        """Of grants that lapse together, the oldest counts as spent first."""
        ends = next(unit.ends for unit in self.units if unit.reference == reference)
        alike = [
            unit for unit in self.units if unit.ends == ends and (unit.spent_in or not unit.is_gone)
        ]
        marks = [(unit.spent_in, unit.is_gone) for unit in alike if unit.spent_in]
        for unit, mark in zip(alike, marks + [(None, False)] * len(alike), strict=False):
            unit.spent_in, unit.is_gone = mark
        taken = [unit for unit in self.free() if unit.reference == reference]
        for unit in taken:
            unit.is_gone = True
        return len(taken)

    def reset(self, keys):
        """Start the periods with these keys again."""
        for period in filter(None, map(self.periods.get, keys)):
            period.used = period.covered = period.overage = 0
            for unit in self.units:
                if unit.spent_in is period and unit.ends is None:
                    unit.is_gone = True
                elif unit.spent_in is period:
                    unit.spent_in = None
