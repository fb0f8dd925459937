"""Reading and changing what one subject has used, with no decision made."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from django_throttlekit.core.decision import Usage
from django_throttlekit.core.rates import Rate, longest
from django_throttlekit.core.types import Charge, Op, Reading
from django_throttlekit.engine.caller import Caller
from django_throttlekit.engine.outcome import Applied, LimitStatus
from django_throttlekit.engine.pipeline import store
from django_throttlekit.engine.plan import charge, plan
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.options import whole
from django_throttlekit.runtime import Runtime

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaUsage


class PlanFailed(ValueError):
    """The project's callable that gives a subject's rates has failed, and has been logged."""


def usage(runtime: Runtime, caller: Caller, binding: Binding) -> list[Usage]:
    # However the policy treats an outage, the stand-in and the ledger have the best figures.
    charges = [
        each._replace(limit=replace(each.limit, on_store_error="local"))
        for each in _rates(runtime, caller, binding)
    ]
    if not (charges and runtime.config.enabled):
        return []
    result = store(runtime, Op.LOOK, charges)
    readings = map(partial(_or_by_ledger, runtime), result.charges, result.readings)
    return [
        Usage(
            rate=str(Rate(each.limit.quota, each.limit.window)),
            limit=LimitStatus(each, reading, result.now).capacity,
            used=reading.used,
            remaining=reading.remaining,
            reset_at=reading.reset / 1000,
        )
        for each, reading in zip(result.charges, readings, strict=True)
    ]


def _or_by_ledger(runtime: Runtime, charge: Charge, reading: Reading) -> Reading:
    """A store that is too contended to answer gives a reading with no balance."""
    if reading.balance or not charge.limit.is_quota:
        return reading
    balance = runtime.ledger.balance(charge)
    left = max(0, charge.limit.capacity + balance.granted - balance.used)
    return reading._replace(
        used=balance.used, remaining=left, reset=charge.ends.end, balance=balance
    )


def quotas(runtime: Runtime, caller: Caller, binding: Binding) -> list[Charge]:
    """A charge for each of the subject's quotas, the shortest first."""
    return [each for each in _rates(runtime, caller, binding) if each.limit.is_quota]


def grant(
    runtime: Runtime, caller: Caller, binding: Binding, amount: int, reference: str | None
) -> bool:
    if not (found := quotas(runtime, caller, binding)):
        raise ValueError(
            f"The policy {binding.name!r} gives this subject no quota to add to. "
            "If only a tier has one, pass `tier`."
        )
    return add_to(runtime, found[-1], amount, reference) is not None


def add_to(runtime: Runtime, quota: Charge, amount: int, reference: object) -> QuotaUsage | None:
    """Gives the quota's row, or None for a repeated reference."""
    try:
        amount = whole(amount, 1)
    except ValueError as error:
        raise ValueError(f"amount = {amount!r}: {error}") from None
    return runtime.ledger.grant(
        quota, amount, None if reference is None else str(reference).strip()
    )


def reset(runtime: Runtime, caller: Caller, binding: Binding) -> bool:
    """Under every tier and rate that the policy is known to have."""
    charges = []
    for one in _applied(runtime, caller, binding):
        limits = {x.counter: x for x in (*one.policy.known_limits(), *one.limits)}
        charges += [charge(one, limit) for limit in limits.values()]
    return forget(runtime, charges)


def forget(runtime: Runtime, charges: list[Charge]) -> bool:
    """False if the store or the ledger could not be reached."""
    windows = [each for each in charges if not each.limit.is_quota]
    done = not windows or runtime.stores.reset(windows)
    quotas = [each for each in charges if each.limit.is_quota]
    return (not quotas or runtime.ledger.reset(quotas)) and done


def _applied(runtime: Runtime, caller: Caller, binding: Binding) -> list[Applied]:
    applied = plan(runtime.config, runtime.loader.snapshot, caller, [binding]).applied
    if any(one.failed for one in applied):
        raise PlanFailed(f"The callable that gives the rates of {binding.name!r} failed.")
    return applied


def _rates(runtime: Runtime, caller: Caller, binding: Binding) -> list[Charge]:
    """A charge for each rate, the shortest first."""
    applied = _applied(runtime, caller, binding)
    charges = [charge(one, limit) for one in applied for limit in one.limits if limit.is_rate]
    return sorted(charges, key=lambda each: longest(each.limit.window))
