"""Keeps the sentences that clients have served from growing with a policy's penalty.

A store shortens a sentence only when its client next asks. So before a penalty is added or
lengthened, the sentences of the clients in the audit are cut to what the present penalty leaves.
"""

import operator

from django.db.models import Max

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import MINUTE, MONTH, Rate
from django_throttlekit.core.types import Algorithm, Charge, Limit, Op
from django_throttlekit.models import Denial
from django_throttlekit.policies.editing import listing
from django_throttlekit.policies.options import MAX_STEPS
from django_throttlekit.policies.snapshot import Row
from django_throttlekit.runtime.lifetime import current_runtime

MAX_CLIENTS, _AT_ONCE = 10_000, 100
_ANY_RATE = (Rate(1, MONTH),)  # a penalty's limit is the same beside every rate


def cut_short(before: Row, after: Row) -> None:
    """Call this before a policy's row changes from `before` to `after`."""
    stores, present = current_runtime().stores, _penalties(before)
    for counter, new in _penalties(after).items():
        old = present.get(counter)
        if old and all(map(operator.le, _lengths(new), _lengths(old))):
            continue
        charges = [Charge(subject, old or new) for subject in _lately_denied(new)]
        for start in range(0, len(charges), _AT_ONCE):
            batch = charges[start : start + _AT_ONCE]
            if old:
                stores.run(Op.REFUSE, batch)  # it stores each shortened end, and starts no sentence
            else:
                stores.reset(batch)


def _penalties(row: Row) -> dict[str, Limit]:
    limits = [limit for policy in listing.made_by(row) for limit in policy.limits_for(_ANY_RATE)]
    return {limit.counter: limit for limit in limits if limit.algorithm is Algorithm.PENALTY}


def _lengths(penalty: Limit) -> list[int]:
    """The length of every step that a sentence can have. The last one repeats."""
    steps = penalty.steps or (penalty.window,)
    return [*steps, *steps[-1:] * (MAX_STEPS - len(steps))]


def _lately_denied(penalty: Limit) -> list[str]:
    """The subjects that were denied so lately that this penalty could still hold them."""
    since = moment(clock.now() - max(_lengths(penalty)) - MINUTE)
    denials = Denial.objects.filter(policy=penalty.policy, minute__gte=since)
    latest_first = denials.values("subject").annotate(last=Max("minute")).order_by("-last")
    return [row["subject"] for row in latest_first[:MAX_CLIENTS]]
