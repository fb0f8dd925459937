"""What a subject has used of a policy's limits, and the override that applies to it.

The engine answers for a synthetic request. Where only a real request could tell the rates, they
are taken from an override, the subject's latest denial or the ledger.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from django_throttlekit.core import clock
from django_throttlekit.core.clock import ms_of
from django_throttlekit.core.rates import longest, parse_rates
from django_throttlekit.core.types import NEVER, Algorithm, Charge, Limit
from django_throttlekit.engine import counters
from django_throttlekit.engine.judge import shown
from django_throttlekit.engine.outcome import Applied
from django_throttlekit.engine.plan import charge
from django_throttlekit.models import Denial, QuotaUsage
from django_throttlekit.overrides.index import ALLOW, RATE, Rule
from django_throttlekit.policies import subjects
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.editing.listing import limit_words
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.policies.limits import Limits
from django_throttlekit.policies.policy import Policy
from django_throttlekit.quotas import rows
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.support.synthetic_request import SyntheticCaller
from django_throttlekit.support.targets import network_in
from django_throttlekit.web import waits

OTHER_POLICIES = Policy.build("*", {"rate": None}, "")  # stands for those that no override names


class Lookup(NamedTuple):
    """A policy and a subject to read, with what the database says of them."""

    policy: Policy
    subject: str
    user: Any = None  # whose requests are counted as the subject
    instance: Any = None  # the user or other model instance that the subject stands for
    denial: Denial | None = None  # the latest
    periods: Sequence[QuotaUsage] = ()  # the present ones

    def caller(self, runtime: Runtime) -> SyntheticCaller:
        addressing, values = runtime.addressing, [self.instance]
        caller = SyntheticCaller.counted_as(addressing, self.subject, self.user, values)
        # A user's override for all policies applies only where requests load the user.
        if self.policy.needs_user or (self.denial and self.denial.user):
            caller.user()
        return caller


class Counter(NamedTuple):
    charge: Charge
    words: str  # its limit, in a sentence
    certain: bool = True  # whether this is the subject's own limit, and not just the usual one


class LimitUsage(NamedTuple):
    """What one subject has used of one limit."""

    policy: Policy
    subject: str
    words: str
    rate: str  # as a denial names it
    is_quota: bool
    used: int
    limit: int | None  # None if each request decides it, and none has shown it lately
    credit: int  # what is unspent of the grants, which `limit` includes
    overage: int  # the use past `limit` that is to be billed
    overage_allowed: int
    over: bool
    ends: int | None  # when it stops being over, if a wait would help
    ban: str  # a sentence, if going over brings a ban


def in_words(limit: Limit, policy: Policy) -> str:
    """A subject's limit, in a sentence. A quota of zero is a prepaid account."""
    if limit.is_quota and not limit.quota:
        return _("Prepaid: nothing is included.")
    return limit_words(limit, policy)


def ban_words(policy: Policy) -> str:
    """A sentence on the ban for going over one of the policy's windows, or "" if it has none."""
    if policy.dry_run or not (length := policy.parsed["ban"]):
        return ""
    sentence = _("Going over “%(policy)s” brings a ban from the whole site, for %(length)s.")
    return sentence % {"policy": policy.name, "length": waits.length(length / 1000)}


def read(runtime: Runtime, lookups: Sequence[Lookup]) -> Iterator[LimitUsage]:
    every = [counters_of(runtime, lookup) for lookup in lookups]
    groups = counters.read(runtime, ([counter.charge for counter in own] for own in every))
    for lookup, own, statuses in zip(lookups, every, groups, strict=True):
        penalised = any(
            s.charge.limit.algorithm is Algorithm.PENALTY and s.reading.over for s in statuses
        )
        by_key = {counter.charge.key: counter for counter in own}
        for status in shown(statuses):
            counter, reading = by_key[status.charge.key], status.reading
            limit = counter.charge.limit
            # A policy's limit of zero is over for everybody, so it counts only for those whom it
            # has denied. A plan's is the subject's own.
            met = counter.certain and (status.capacity or lookup.denial or lookup.policy.plan)
            figures = counters.usage_of(runtime, status.charge, reading)
            over = bool(reading.over and (met or penalised))
            yield LimitUsage(
                policy=lookup.policy,
                subject=counter.charge.subject,
                words=counter.words,
                rate=limit.rate,
                is_quota=limit.is_quota,
                used=status.capacity - reading.remaining if limit.slots else reading.used,
                limit=figures.limit if counter.certain else None,
                credit=figures.credit,
                overage=figures.overage,
                overage_allowed=limit.overage,
                over=over,
                ends=reading.retry_at if over and status.wait < NEVER else None,
                ban=ban_words(lookup.policy) if limit.is_window else "",
            )


def override_for(runtime: Runtime, lookup: Lookup) -> Rule | None:
    """The override that applies to the whole subject under the policy."""
    snapshot = runtime.loader.snapshot
    if not (index := snapshot.overrides):
        return None
    caller = lookup.caller(runtime)
    if network := network_in(lookup.subject):
        # The caller is at the network's first address, which a narrower network may hold too.
        there = {rule: network_in(rule.subject) for rule in index.at_address(caller.client)}
        size = network.num_addresses
        if narrower := [rule for rule, own in there.items() if own and own.num_addresses < size]:
            snapshot = snapshot.with_overrides(index.changed(removed=narrower, added=()))
    return counters.winning_override(runtime.config, snapshot, caller, lookup.policy)


def counters_of(runtime: Runtime, lookup: Lookup) -> list[Counter]:
    """The counters that the policy keeps for the subject now, each with its limit."""
    if _is_left_over(runtime, lookup):
        return []
    if _can_ask_for_rates(lookup):
        with suppress(counters.PlanFailed):  # its callable needs more of a request than the user
            found = counters.applied(runtime, lookup.caller(runtime), Binding(lookup.policy))
            return [_counter(one, limit) for one in found for limit in one.limits]
    return _as_last_seen(runtime, lookup)


def _is_left_over(runtime: Runtime, lookup: Lookup) -> bool:
    """Whether a user was counted apart from their address, under a rate that has ended."""
    policy, denial = lookup.policy, lookup.denial
    by_requests = policy.paths or policy.views or (denial and denial.route)
    if not (by_requests and policy.counts_strangers_together and subjects.user_id(lookup.subject)):
        return False
    rule = override_for(runtime, lookup)
    return not (rule and rule.action == RATE)


def _can_ask_for_rates(lookup: Lookup) -> bool:
    """Whether a synthetic request has what the policy's plan, tiers or callable go by."""
    policy = lookup.policy
    if not policy.plan:
        varies = policy.tiers or isinstance(policy.rate, Hook)
        return not varies or bool(lookup.user and lookup.instance)
    key, *others = policy.keys
    # A plan takes the key's value, so one for organisations must not be given a user.
    is_its_kind = key.spec.subject_prefix == "user:" if lookup.user else key.hook
    return bool(lookup.instance and not others and (is_its_kind or lookup.periods))


def _as_last_seen(runtime: Runtime, lookup: Lookup) -> list[Counter]:
    """The counters, with the limits that an override, a denial or the ledger shows."""
    policy, denial, rule = lookup.policy, lookup.denial, override_for(runtime, lookup)
    if rule and rule.action == ALLOW:
        return []
    one = Applied(Binding(policy), policy, lookup.subject, (), 1)
    usual = [limit for limit in policy.known_limits() if not limit.is_quota]
    found = {limit.counter: _counter(one, limit)._replace(certain=False) for limit in usual}
    for row in lookup.periods:
        words = "".join(in_words(x, policy) for x in limits_at(policy, row.rate) if x.is_rate)
        quota = rows.charge_of(row)._replace(cost=1)
        found[quota.limit.counter] = Counter(quota, words)
    rerated = rule and rule.action == RATE
    rate = rule.rate if rule and rerated else denial.rate if denial else ""
    age = clock.now() - ms_of(denial.last_at) if denial and not rerated else 0
    for limit in limits_at(policy, rate):
        if limit.is_window and age < longest(limit.window):
            found[limit.counter] = _counter(one, limit)
    # A store judges a penalty after the rates before it.
    return sorted(found.values(), key=lambda counter: not counter.charge.limit.is_rate)


def _counter(one: Applied, limit: Limit) -> Counter:
    return Counter(charge(one, limit), in_words(limit, one.policy))


def limits_at(policy: Policy, rate: str) -> Limits:
    """The limits that the policy has at a rate that a denial, an override or the ledger shows."""
    with suppress(ValueError):  # the rate is blank, or a number of slots
        return policy.limits_for(parse_rates(rate))
    return ()
