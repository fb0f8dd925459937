"""Reservations and the ledger, through the public API, on every store."""

from dataclasses import replace

import pytest

from django_throttlekit import Policy, RateLimited, limiter
from django_throttlekit.core.types import Algorithm, Charge, Op
from django_throttlekit.models import QuotaUsage
from django_throttlekit.policies.subjects import opaque
from django_throttlekit.runtime.lifetime import current_runtime

pytestmark = pytest.mark.django_db
DAILY = Policy("p", "10/day", algorithm="calendar")


def test_a_count_of_format_1_is_adopted_whole_and_then_outlives_the_store(store, clock):
    # In UTC, a day's fixed window is stored byte for byte as format 1 stored a calendar day.
    old = [Charge(opaque("a"), replace(DAILY.limits[0], algorithm=Algorithm.FIXED_WINDOW), 7)]
    store.run(Op.HIT, old)
    assert limiter.hit(DAILY, "a").remaining == 2
    store.run(Op.RESET, old)
    assert [limiter.hit(DAILY, "a").allowed for _ in range(3)] == [True, True, False]
    assert QuotaUsage.objects.get().used == 10


def test_settlements_grants_resets_and_slots_reach_the_store_and_the_ledger(store, clock):
    current_runtime().loader.stale = True  # under a test runner, a refresh is what shows a grant
    policy = Policy("p", "90/h, 10/month", concurrency=1)

    def used():
        return [usage.used for usage in limiter.usage(policy, "a")]

    with limiter.reserve(policy, "a", 8) as first, pytest.raises(RateLimited):
        limiter.reserve(policy, "a")
    first.settle(2)
    with limiter.reserve(policy, "a", 8) as second:
        second.settle(12)
    assert (used(), limiter.hit(policy, "a").allowed) == ([14, 14], False)
    limiter.grant(policy, "a", 5)
    assert [limiter.hit(policy, "a").allowed for _ in range(2)] == [True, False]
    limiter.reset(policy, "a")
    assert (used(), QuotaUsage.objects.get().used) == ([0, 0], 15)
