"""Credit is computed: the grants, less what was revoked, or spent in other periods.

Grants that lapse at the same time form a pool, and the lasting ones another. A row records what its
period has spent of each pool. So granting and revoking need no lock on a row, and no change of plan
or billing date has anything to move.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from django.db.models import Min, Q, Sum

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment, ms_of
from django_throttlekit.core.quotas import KEEP_GRANT
from django_throttlekit.core.types import CEILING, NEVER
from django_throttlekit.runtime.database import model

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaGrant, QuotaUsage

FOREVER = 221_845_392_000_000  # the year 9000, as a `keep_until` that every database can hold
_LASTING = NEVER  # a pool is known by when it lapses
_SPENDING = "lasting_spent", "lapsing_spent", "credit_returned"


@dataclass(slots=True)
class _Pool:
    opened_at: int  # the time of its first grant
    amount: int = 0
    revoked: int = 0


def _by_pool(spendings: Collection[QuotaUsage]) -> Counter[int]:
    """What these rows have spent of each pool."""
    spent = Counter({_LASTING: sum(each.lasting_spent for each in spendings)})
    for each in spendings:
        if each.lapsing_spent:
            spent.update({int(pool): amount for pool, amount in each.lapsing_spent.items()})
    return spent


@dataclass(slots=True)
class Account:
    """One subject's credit under one policy."""

    pools: dict[int, _Pool] = field(default_factory=dict)
    # The rows that have spent any, by ID. Those from the database have only `_SPENDING`.
    spendings: dict[int | None, QuotaUsage] = field(default_factory=dict)

    def offer(self, row: QuotaUsage) -> dict[int, int]:
        """Set the row's `granted` and `withdrawn`. Gives its credit by pool, in spending order."""
        others = [spending for pk, spending in self.spendings.items() if pk != row.pk]
        spent, start, end = _by_pool(others), ms_of(row.starts_at), ms_of(row.ends_at)
        spent[_LASTING] += row.lasting_before_reset
        # A store keeps the highest sum and the highest `withdrawn`, so neither may ever fall.
        # Credit that any period has handed back therefore goes into both.
        total, available = row.credit_returned + sum(each.credit_returned for each in others), {}
        for lapses_at, pool in sorted(self.pools.items()):
            if pool.opened_at < end and lapses_at > start:
                total += pool.amount
                available[lapses_at] = max(pool.amount - pool.revoked - spent[lapses_at], 0)
        row.granted = min(sum(available.values()), CEILING)
        row.withdrawn = min(total - row.granted, CEILING)
        return available

    def spend(self, row: QuotaUsage, past_plan: int, offered: int = 0, admitted: int = 0) -> int:
        """Pay for that much use past the row's plan. Gives the part whose credit has gone missing.

        A store has `offered` the period that much credit, and has `admitted` that much use on it.
        """
        before, had = _by_pool([row]), max(row.granted, offered)
        available = self.offer(row)
        if ms_of(row.ends_at) <= clock.now():  # a late write gets nothing from a later grant
            row.granted = min(row.granted, had)
        on_credit = max(admitted, before.total() - row.lasting_before_reset)
        due, spent = min(past_plan, row.granted), Counter[int]()
        for lapses_at, amount in available.items():
            spent[lapses_at] = min(due - spent.total(), amount)
        spent[_LASTING] += row.lasting_before_reset
        row.credit_returned += (before - spent).total()
        row.lasting_spent = spent.pop(_LASTING)
        row.lapsing_spent = {str(pool): amount for pool, amount in spent.items() if amount} or None
        return max(min(on_credit, past_plan) - row.granted, 0)

    def note(self, row: QuotaUsage) -> None:
        """Take a row's spending as it now stands, in place of what the database had."""
        self.spendings[row.pk] = row

    def unspent(self, grants: Iterable[QuotaGrant]) -> dict[int, int]:
        """What is left of each of the account's grants, by ID. A pool's oldest is spent first."""
        spent, left = _by_pool(self.spendings.values()), {}
        for grant in sorted(grants, key=lambda grant: grant.pk):
            pool = _pool_of(grant.lasting, ms_of(grant.keep_until))
            taken = min(spent[pool], grant.amount - grant.revoked)
            spent[pool] -= taken
            left[grant.pk] = grant.amount - grant.revoked - taken if pool in self.pools else 0
        return left


Accounts = dict[tuple[str, str], Account]  # by policy and subject


def _pool_of(lasting: bool, keep_until: int) -> int:
    return _LASTING if lasting else keep_until - KEEP_GRANT


def load(alias: str, subjects: Collection[str], since: int) -> Accounts:
    """The accounts of those subjects who have grants that had not lapsed at `since`."""
    accounts: Accounts = {}
    grants = model("QuotaGrant").objects.using(alias)
    grants = grants.filter(subject__in=subjects, keep_until__gt=moment(since + KEEP_GRANT))
    sums = grants.values_list("policy", "subject", "lasting", "keep_until").annotate(
        Min("created_at"), Sum("amount"), Sum("revoked")
    )
    for policy, subject, lasting, keep_until, first, amount, revoked in sums:
        pools = accounts.setdefault((policy, subject), Account()).pools
        pool = pools.setdefault(_pool_of(lasting, ms_of(keep_until)), _Pool(ms_of(first)))
        pool.amount += amount
        pool.revoked += revoked
    if accounts:
        spent = Q(lasting_spent__gt=0) | Q(lapsing_spent__isnull=False) | Q(credit_returned__gt=0)
        found = model("QuotaUsage").objects.using(alias)
        found = found.filter(spent, subject__in={subject for _, subject in accounts})
        for row in found.values_list("pk", "policy", "subject", *_SPENDING, named=True):
            if account := accounts.get((row.policy, row.subject)):
                account.note(row)
    return accounts
