"""A naive limiter to compare against. It keeps every hit, and works in fractions."""

from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor

DAY = 86_400_000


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
        live = [hit.until for hit in self.hits if now < hit.until]
        return min(live, default=now if self.algorithm == "sliding_window" else self._end(now))

    def _first(self, holds):
        low, high = 0, 100 * self.window
        while low < high and not holds(low):
            middle = (low + high) // 2
            low, high = (low, middle) if holds(middle) else (middle + 1, high)
        return low

    def _end(self, now):
        if self.algorithm == "anchored_window":
            return next((hit.until for hit in self.hits if now < hit.until), now + self.window)
        if self.algorithm == "sliding_window":
            return now + self.window
        return (now // self.window + 1) * self.window

    def spend(self, now, cost):
        hit = Hit(now, cost, self._end(now))
        if self.algorithm == "token_bucket":
            self.changes = [(now, self.used(now) + cost)]
            hit.until = now + ceil(self.used(now) * self.window / self.quota)
        self.hits = [*(old for old in self.hits if old.at > now - 2 * self.window), hit]
        return hit

    def refund(self, now, hit):
        self.hits = [other for other in self.hits if other is not hit]
        not_yet_refilled = Fraction(max(0, hit.until - now) * self.quota, self.window)
        self.changes.append((now, -min(hit.cost, not_yet_refilled)))
