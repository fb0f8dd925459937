"""A subject's counters: reading them without spending, adding to a quota, and resetting.

`limiter.usage`, explain, a client's page, the dashboard and resets all read through this module.
It takes limits and overrides from `plan`, so what they show is what a request would meet.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from django_throttlekit.conf import Config
from django_throttlekit.core.decision import Usage
from django_throttlekit.core.rates import longest
from django_throttlekit.core.types import Charge, Op, Reading
from django_throttlekit.engine.caller import Caller
from django_throttlekit.engine.judge import judge
from django_throttlekit.engine.outcome import NOT_ASKED, Applied, LimitStatus, Outcome
from django_throttlekit.engine.pipeline import store
from django_throttlekit.engine.plan import charge, plan
from django_throttlekit.overrides.applying import rule_for
from django_throttlekit.overrides.index import Rule
from django_throttlekit.policies.binding import Binding, Bound
from django_throttlekit.policies.options import flag, whole
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.quotas.rows import balance_of, past_plan_with
from django_throttlekit.runtime.database import model
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.stores.failover.failover import Result

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaGrant, QuotaUsage

MAX_REFERENCE = 200
_AT_ONCE = 100  # a store call is made once it has this many counters


class PlanFailed(ValueError):
    """The project's callable that gives a subject's rates has failed, and has been logged."""


def applied(runtime: Runtime, caller: Caller, binding: Binding) -> list[Applied]:
    """The policy as it applies to the caller now. Empty if it is off, or the caller is exempt."""
    found = plan(runtime.config, runtime.loader.snapshot, caller, [binding]).applied
    if any(one.failed for one in found):
        raise PlanFailed(f"The callable that gives the rates of {binding.name!r} failed.")
    return found


def winning_override(
    config: Config, snapshot: Snapshot, caller: Caller, policy: Policy
) -> Rule | None:
    """The override that decides for the caller under a policy, found without asking for rates."""
    if not (index := snapshot.overrides):
        return None
    binding = Binding(policy, counts=False)
    for violation in plan(config, snapshot, caller, [binding]).violations:
        if violation.refuses:
            return violation.rule
    if caller.client.exempt:
        return None
    return rule_for(index, caller, "", Bound(binding, policy, index), caller.identify(policy))


def read(runtime: Runtime, groups: Iterable[Sequence[Charge]]) -> Iterator[list[LimitStatus]]:
    """The statuses of each group of charges. A penalty must be in the group of its rates."""
    batch: list[Sequence[Charge]] = []
    for group in groups:
        batch.append(group)
        if sum(map(len, batch)) >= _AT_ONCE:
            yield from _read_at_once(runtime, batch)
            batch = []
    yield from _read_at_once(runtime, batch)


def _read_at_once(runtime: Runtime, groups: list[Sequence[Charge]]) -> list[list[LimitStatus]]:
    charges = [
        _read_locally(each._replace(group=number))
        for number, group in enumerate(groups)
        for each in group
    ]
    result, statuses = _look(runtime, charges), [list[LimitStatus]() for _ in groups]
    for each, reading in zip(result.charges, result.readings, strict=True):
        statuses[each.group].append(LimitStatus(each, reading, result.now))
    return statuses


def _read_locally(each: Charge) -> Charge:
    """In an outage the fallback and the ledger have the best figures, whatever the policy says."""
    return each._replace(limit=replace(each.limit, on_store_error="local"))


def preview(
    runtime: Runtime, caller: Caller, bindings: Sequence[Binding], earlier: Outcome
) -> Outcome:
    """What `decide` would say. Unlike a peek, it reads the counters of a refused request too."""
    planned = plan(runtime.config, runtime.loader.snapshot, caller, bindings, earlier)
    outcome = judge(planned, _look(runtime, planned.charges), earlier)
    return outcome._replace(refusal=earlier.refusal or outcome.refusal)


def _look(runtime: Runtime, charges: Sequence[Charge]) -> Result:
    result = store(runtime, Op.LOOK, charges) if charges else NOT_ASKED
    readings = map(partial(_or_by_ledger, runtime), result.charges, result.readings)
    return result._replace(readings=list(readings))


def _or_by_ledger(runtime: Runtime, charge: Charge, reading: Reading) -> Reading:
    """Fill in a quota's reading from the ledger, if the store was too contended to give it."""
    if reading.balance or not charge.limit.is_quota or not (row := runtime.ledger.row(charge)):
        return reading
    balance = balance_of(row).under(charge.limit)
    left = max(0, balance.left(charge.limit.capacity) + charge.limit.overage)
    return reading._replace(
        used=balance.used, remaining=left, reset=charge.ends.end, balance=balance
    )


def usage(runtime: Runtime, caller: Caller, binding: Binding) -> list[Usage]:
    """What the subject has used of each rate, the shortest first."""
    charges = _rates(runtime, caller, binding)
    result = _look(runtime, [*map(_read_locally, charges)] if runtime.config.enabled else [])
    if result.source and result.source.contended and not all(r.balance for r in result.readings):
        raise TimeoutError("The store is too contended to say what has been used. Try again.")
    _note_upgrades(runtime, binding, result)
    return list(map(partial(usage_of, runtime), result.charges, result.readings))


def usage_of(runtime: Runtime, each: Charge, reading: Reading) -> Usage:
    limit, reset_at = each.limit, reading.reset / 1000
    if not (balance := reading.balance):
        return Usage(limit.rate, limit.capacity, reading.used, reading.remaining, reset_at)
    past_plan = balance.after(0, limit).past_plan  # less what an upgrade has covered
    # Under an override, only the row can tell earlier overage from that of a cancelled reservation.
    if past_plan and limit.raised_by and (row := runtime.ledger.row(each)):
        past_plan = min(past_plan, past_plan_with(row, balance, limit))
    credit, overage = max(balance.granted - past_plan, 0), max(past_plan - balance.granted, 0)
    if overage > limit.overage:  # an overdraft, or overage that an earlier plan allowed
        row = runtime.ledger.row(each) if limit.takes_credit else None
        overage = min(overage, max(limit.overage, row.overage if row else 0))
    remaining, size = max(balance.left(limit.capacity), 0), limit.capacity + balance.granted
    return Usage(limit.rate, size, reading.used, remaining, reset_at, credit, overage)


def _note_upgrades(runtime: Runtime, binding: Binding, result: Result) -> None:
    """Only a plan is sure to give the subject's own rate: a caller may have left its tier out."""
    policy = runtime.loader.snapshot.policy(binding.policy)
    if policy and policy.plan:
        for each, reading in zip(result.charges, result.readings, strict=True):
            if reading.balance:
                runtime.ledger.note_upgrade(each, reading.balance)


def quotas(runtime: Runtime, caller: Caller, binding: Binding) -> list[Charge]:
    """A charge for each of the subject's quotas, the shortest first."""
    return [each for each in _rates(runtime, caller, binding) if each.limit.is_quota]


def longest_quota(runtime: Runtime, caller: Caller, binding: Binding) -> Charge:
    """The subject's quota that a grant adds to."""
    if not (found := quotas(runtime, caller, binding)):
        raise ValueError(
            f"The policy {binding.name!r} gives this subject no quota to add to. "
            "If only a tier has one, pass `tier`."
        )
    return found[-1]


def add_to(
    runtime: Runtime, quota: Charge, amount: int, reference: object, lasting: bool
) -> QuotaUsage | None:
    """Add to a quota, and give its row, or None for a repeated reference."""
    try:
        amount = whole(amount, 1)
    except ValueError as error:
        raise ValueError(f"amount = {amount!r}: {error}") from None
    try:
        lasting = flag(lasting)
    except ValueError as error:
        raise ValueError(f"lasting = {lasting!r}: {error}") from None
    text = None if reference is None else _reference(reference)
    return runtime.ledger.grant(quota, amount, text, lasting)


def revoke(runtime: Runtime, caller: Caller, binding: Binding, reference: object) -> int:
    """Take back what is unspent of a grant, also if the subject has no quota any more."""
    if not (found := applied(runtime, caller, binding)):
        raise ValueError(f"The policy {binding.name!r} is off, or does not apply to this subject.")
    made = find_grant(found[0].policy.name, found[0].subject, reference)
    own = quotas(runtime, caller, binding)[-1:]
    _note_upgrades(runtime, binding, _look(runtime, own))
    return runtime.ledger.revoke(made, own[0] if own else None)


def find_grant(policy: str, subject: str, reference: object) -> QuotaGrant:
    text = _reference(reference)
    found = model("QuotaGrant").objects.filter(policy=policy, subject=subject, reference=text)
    made: QuotaGrant | None = found.first()
    if not made:
        raise ValueError(f"{subject} has no grant with the reference {text!r} under {policy!r}.")
    return made


def _reference(given: object) -> str:
    text = "" if given is None else str(given).strip()
    if not (text and text.isprintable() and len(text) <= MAX_REFERENCE):
        raise ValueError(
            f"A reference is printable text of up to {MAX_REFERENCE} characters, and is not blank."
        )
    return text


def reset(runtime: Runtime, caller: Caller, binding: Binding) -> bool:
    """Forget the subject's counters, under every tier and rate that the policy is known by."""
    charges = []
    for one in applied(runtime, caller, binding):
        limits = {x.counter: x for x in (*one.policy.known_limits(), *one.limits)}
        charges += [charge(one, limit) for limit in limits.values()]
    return forget(runtime, charges)


def forget(runtime: Runtime, charges: list[Charge]) -> bool:
    """Reset these charges' counters. False if the store or the ledger could not be reached."""
    windows = [each for each in charges if not each.limit.is_quota]
    done = not windows or runtime.stores.reset(windows)
    quotas = [each for each in charges if each.limit.is_quota]
    return (not quotas or runtime.ledger.reset(quotas)) and done


def _rates(runtime: Runtime, caller: Caller, binding: Binding) -> list[Charge]:
    """A charge for each rate, the shortest first."""
    found = applied(runtime, caller, binding)
    charges = [charge(one, limit) for one in found for limit in one.limits if limit.is_rate]
    return sorted(charges, key=lambda each: longest(each.limit.window))
