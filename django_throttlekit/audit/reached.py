"""Decides which denial sends `limit_reached`: one for each subject and wait, across all workers."""

from django_throttlekit.core import clock
from django_throttlekit.core.rates import MINUTE
from django_throttlekit.core.types import Algorithm, Charge, Limit, Op
from django_throttlekit.policies.limits import fingerprint
from django_throttlekit.stores.failover.failover import Failover

MAX_REMEMBERED = 10_000


class Reached:
    def __init__(self, stores: Failover) -> None:
        self._stores = stores
        self._quiet_until: dict[tuple[str, str], int] = {}  # by policy and subject

    def may_be_due(self, policy: str, subject: str) -> bool:
        """False if this worker knows that the signal has been sent. It makes no store call."""
        return self._quiet_until.get((policy, subject), 0) <= clock.now()

    def claim(self, policy: str, subject: str, wait: float | None) -> bool:
        """Whether this is the denial that sends the signal. It is one more store call."""
        once = Limit(
            algorithm=Algorithm.ANCHORED_WINDOW,
            quota=1,
            window=max(round((wait or 0) * 1000), MINUTE),
            capacity=1,
            counter=fingerprint("reached", policy),
            policy=policy,
            on_store_error="local",
        )
        result = self._stores.run(Op.HIT, [Charge(subject, once)])
        if not result.readings:  # no store at all answers, so every worker would send it
            return False
        if len(self._quiet_until) >= MAX_REMEMBERED:
            self._quiet_until.clear()
        [reading] = result.readings
        self._quiet_until[policy, subject] = clock.now() + reading.reset - result.now
        return not reading.over
