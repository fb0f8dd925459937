"""A customer's plan, as the callable in a policy's `plan` option gives it."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import date

from django.conf import settings

from django_throttlekit.core import clock
from django_throttlekit.core.calendar import period_ends
from django_throttlekit.core.rates import Rate, parse_rates
from django_throttlekit.core.types import Charge
from django_throttlekit.errors import shown
from django_throttlekit.policies.options import MAX_CONCURRENCY, whole
from django_throttlekit.policies.typing import RateText


@dataclass(frozen=True)
class Plan:
    """What one subject may use. A `rate` of None is no limit.

    Its quotas start anew on the anniversaries of `renews`, and by the calendar if that is None.
    """

    rate: RateText | None = None
    _: KW_ONLY
    renews: date | None = None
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
        except ValueError as error:
            raise ValueError(f"{option} = {shown(value)}: {error}") from None

    @classmethod
    def of(cls, answer: "Plan | RateText | None") -> "Plan":
        return answer if isinstance(answer, Plan) else cls(answer)


def in_present_period(charge: Charge, plan: Plan | None) -> Charge:
    """Fit a new charge on a quota to the plan's billing periods."""
    renews = plan.renews if plan else None
    charge.ends = period_ends(charge.limit.window, settings.TIME_ZONE, clock.now(), renews)
    charge.balance = None  # so that a store which does not hold the quota says so
    return charge
