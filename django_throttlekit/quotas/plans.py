"""A customer's plan, as the callable in a policy's `plan` option gives it."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import date
from zoneinfo import ZoneInfo

from django.conf import settings

from django_throttlekit.core import clock
from django_throttlekit.core.calendar import period_ends
from django_throttlekit.core.rates import DAY, WEEK, Rate, is_period, parse_rates
from django_throttlekit.core.types import Charge
from django_throttlekit.errors import shown
from django_throttlekit.policies.options import MAX_CONCURRENCY, whole
from django_throttlekit.policies.typing import RateText

NO_QUOTA_FOR_OVERAGE = "Overage belongs to a quota. Give the plan a rate such as 1000/month."


@dataclass(frozen=True)
class Plan:
    """What one subject may use. A `rate` of None is no limit.

    Its quotas start anew on the anniversaries of `renews`, and by the calendar if that is None.
    Those dates are read in `zone`, by default TIME_ZONE. Use may go `overage` past the longest
    quota and its credit.
    """

    rate: RateText | None = None
    _: KW_ONLY
    renews: date | None = None
    zone: str | None = None
    overage: int = 0
    concurrency: int | None = None
    rates: tuple[Rate, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.renews, date | None):
            raise ValueError(f"renews = {shown(self.renews)}: Give a date or a datetime.")
        option, value = "rate", self.rate
        try:
            object.__setattr__(self, "rates", () if self.rate is None else parse_rates(self.rate))
            if self.concurrency is not None:
                option, value = "concurrency", str(self.concurrency)
                object.__setattr__(self, option, whole(self.concurrency, 1, MAX_CONCURRENCY))
            if self.zone is not None:
                option, value = "zone", self.zone
                object.__setattr__(self, option, _zone_name(self.zone))
            if self.overage != 0:
                option, value = "overage", str(self.overage)
                object.__setattr__(self, option, whole(self.overage, 0))
                if not any(is_period(x.window) or x.window in (DAY, WEEK) for x in self.rates):
                    raise ValueError(NO_QUOTA_FOR_OVERAGE)
        except ValueError as error:
            raise ValueError(f"{option} = {shown(value)}: {error}") from None

    @classmethod
    def of(cls, answer: "Plan | RateText | None") -> "Plan":
        return answer if isinstance(answer, Plan) else cls(answer)


def _zone_name(zone: object) -> str:
    try:
        return ZoneInfo(str(zone).strip()).key
    except (KeyError, ValueError, OSError):
        reason = "Give a time zone by its IANA name, in that spelling, such as 'Asia/Tokyo'."
        raise ValueError(reason) from None


def in_present_period(charge: Charge, plan: Plan | None) -> Charge:
    """Fit a new charge on a quota to the plan's billing periods."""
    renews, zone = (plan.renews, plan.zone) if plan else (None, None)
    charge.ends = period_ends(charge.limit.window, zone or settings.TIME_ZONE, clock.now(), renews)
    charge.balance = None  # so that a store which does not hold the quota says so
    return charge
