"""From a policy's rates to the limits that a store counts."""

import base64
import hashlib
from dataclasses import dataclass, field, replace

from django_throttlekit.core.rates import (
    DAY,
    MAX_QUOTA,
    WEEK,
    Rate,
    is_period,
    longest,
    short_window,
)
from django_throttlekit.core.types import Algorithm, Limit
from django_throttlekit.errors import gettext as _

LEASE = 60_000  # how long a slot outlives a dead worker; a live one renews it
_EXACT = 2**52  # Lua's doubles hold whole numbers up to twice this

Limits = tuple[Limit, ...]


def fingerprint(*parts: object) -> str:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=9).digest()
    return base64.urlsafe_b64encode(digest).decode()


@dataclass(frozen=True, kw_only=True)
class Compiler:
    """Makes one policy's limits for any rates: its own, a tier's, a plan's or an override's."""

    name: str
    label: str
    identity: tuple[object, ...]  # hashed into each counter's key, so it is stored data
    algorithm: Algorithm
    buckets: int
    penalty: tuple[int, ...]
    refunds: bool  # whether the policy has `count_if`
    dry_run: bool
    thresholds: tuple[float, ...]
    on_store_error: str | None
    _made: dict[object, Limits] = field(default_factory=dict, init=False)

    def limits(self, rates: tuple[Rate, ...], burst: int | None, concurrency: int) -> Limits:
        """The limits for these rates. Raises ValueError if they conflict with other options."""
        key = rates, burst, concurrency
        if (limits := self._made.get(key)) is None:
            self._remember(key, limits := self._compile(rates, burst, concurrency))
        return limits

    def with_overage(self, limits: Limits, overage: int) -> Limits:
        """The same limits, with that much overage on the longest quota."""
        key = limits, overage
        if (changed := self._made.get(key)) is None:
            changed = tuple(
                replace(x, overage=overage) if x.is_quota and x.takes_credit else x for x in limits
            )
            self._remember(key, changed)
        return changed

    def in_place_of(self, limits: Limits, own: Limits) -> Limits:
        """An override's limits, with each quota told how far it goes past the subject's `own`."""
        key = limits, own
        if (changed := self._made.get(key)) is None:
            sizes = {limit.counter: limit.capacity for limit in own}
            changed = tuple(
                replace(x, raised_by=max(x.capacity - sizes.get(x.counter, 0), 0))
                if x.is_quota
                else x
                for x in limits
            )
            self._remember(key, changed)
        return changed

    def _remember(self, key: object, limits: Limits) -> None:
        if len(self._made) >= 1000:
            self._made.clear()
        self._made[key] = limits

    def known(self) -> list[Limit]:
        """Every limit that this process has compiled lately."""
        return [limit for limits in list(self._made.values()) for limit in limits]

    def _compile(self, rates: tuple[Rate, ...], burst: int | None, concurrency: int) -> Limits:
        """The limits in the order that the store needs: pending, rates, penalty, slots."""
        if burst and len(rates) > 1:
            raise ValueError(_("A burst belongs to one rate. Give each rate a policy of its own."))
        limits = [self._rate(rate, burst, len(rates) > 1) for rate in rates]
        if quotas := [limit for limit in limits if limit.is_quota]:
            last = max(quotas, key=lambda limit: longest(limit.window))
            # Credit and overage are money, so a dry run has neither.
            limits = [replace(x, takes_credit=x is last and not self.dry_run) for x in limits]
        if rates and self.refunds:
            limits.insert(0, replace(self._lease("pending", MAX_QUOTA), pending=True))
        if rates and self.penalty:
            penalty = self._limit(Algorithm.PENALTY, 1, self.penalty[0], "penalty")
            limits.append(replace(penalty, steps=self.penalty if self.penalty[1:] else ()))
        if concurrency:
            slots = self._lease("slots", concurrency)
            limits.append(replace(slots, label=f"{self.label}-concurrent", slots=True))
        return tuple(replace(x, refundable=self.refunds or bool(concurrency)) for x in limits)

    def _limit(self, algorithm: Algorithm, quota: int, window: int, *names: object) -> Limit:
        # The quota is no part of the counter's name, so changing it keeps what was spent.
        return Limit(
            algorithm=algorithm,
            quota=quota,
            window=window,
            capacity=quota,
            counter=fingerprint(*self.identity, *names),
            label=self.label,
            policy=self.name,
            on_store_error=self.on_store_error,
        )

    def _lease(self, name: str, quota: int) -> Limit:
        return self._limit(Algorithm.SLIDING_WINDOW, quota, LEASE, name)

    def _rate(self, rate: Rate, burst: int | None, several: bool) -> Limit:
        quota, window = rate
        algorithm = Algorithm.CALENDAR if is_period(window) else self.algorithm
        capacity = burst if burst and quota else quota
        buckets = self.buckets if algorithm is Algorithm.SLIDING_COUNTER else 0
        if algorithm is Algorithm.CALENDAR and not (is_period(window) or window in (DAY, WEEK)):
            reason = _("The calendar has days, weeks, months and years. For %s, use fixed_window.")
            raise ValueError(reason % str(rate))
        if algorithm is Algorithm.CALENDAR and burst:
            raise ValueError(_('A calendar period has no burst. For a month, write "30d".'))
        if buckets and window % buckets:
            reason = _("The window of %s does not split into whole milliseconds. Change buckets.")
            raise ValueError(reason % str(rate))
        scale = (
            window // buckets if buckets else window if algorithm is Algorithm.TOKEN_BUCKET else 1
        )
        if capacity * scale > _EXACT:
            reason = _(
                "%s is too large to compute exactly. Shorten the window, or use fixed_window."
            )
            raise ValueError(reason % str(rate))
        return replace(
            self._limit(algorithm, quota, window, algorithm.name, window),
            capacity=capacity,
            buckets=buckets,
            label=f"{self.label}-{short_window(window)}" if several else self.label,
            thresholds=self.thresholds if algorithm is Algorithm.CALENDAR else (),
        )
