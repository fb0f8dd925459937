"""Limits outside views, and in them: tasks, commands, budgets and quotas.

A policy is a name or a `Policy`. A subject is a user, a model instance, an `ipaddress` object or
an opaque string; a list of these for a policy with several keys; or a request or an ASGI scope,
which the policy's key then reads.
"""

import asyncio
import time
from dataclasses import replace
from typing import NoReturn

from asgiref.sync import sync_to_async
from django.http import HttpRequest

from django_throttlekit.core.decision import Decision, Usage
from django_throttlekit.core.types import Op
from django_throttlekit.engine import counters
from django_throttlekit.engine.caller import Caller
from django_throttlekit.engine.outcome import Outcome, RateLimited
from django_throttlekit.engine.pipeline import adecide, decide
from django_throttlekit.engine.reservation import Reservation, needs_settling, read_cost
from django_throttlekit.engine.waiting import Backoff, Reserving
from django_throttlekit.overrides import blocks
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.typing import Duration
from django_throttlekit.runtime.lifetime import aready_runtime, current_runtime, ready_runtime
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.web import frameworks, settlement
from django_throttlekit.web.calls import find, prepare, prepare_account

__all__ = [
    *("hit", "peek", "reset", "reserve", "settle", "usage", "grant", "revoke"),
    *("ahit", "apeek", "areset", "areserve", "asettle", "ausage", "agrant", "arevoke"),
    *("block", "unblock", "ablock", "aunblock"),
]


def hit(
    policy: Policy | str,
    subject: object = None,
    cost: int | None = None,
    *,
    tier: str | None = None,
) -> Decision:
    """Spend `cost` if every limit of the policy allows it, and otherwise nothing."""
    runtime = ready_runtime()
    caller, binding = prepare(runtime, policy, subject, cost, tier)
    outcome = decide(runtime, caller, (binding,))
    if needs_settling(outcome.planned.charges):
        _reservation(runtime, caller, binding, outcome).close()
    return _decision(outcome, binding)


async def ahit(
    policy: Policy | str,
    subject: object = None,
    cost: int | None = None,
    *,
    tier: str | None = None,
) -> Decision:
    runtime = await aready_runtime()
    caller, binding = prepare(runtime, policy, subject, cost, tier)
    outcome = await adecide(runtime, caller, (binding,))
    if needs_settling(outcome.planned.charges):
        await _reservation(runtime, caller, binding, outcome).aclose()
    return _decision(outcome, binding)


def peek(
    policy: Policy | str,
    subject: object = None,
    cost: int | None = None,
    *,
    tier: str | None = None,
) -> Decision:
    """What `hit` would say, spending nothing."""
    runtime = ready_runtime()
    caller, binding = prepare(runtime, policy, subject, cost, tier, any_method=True)
    return _decision(decide(runtime, caller, (binding,), Op.PEEK), binding)


async def apeek(
    policy: Policy | str,
    subject: object = None,
    cost: int | None = None,
    *,
    tier: str | None = None,
) -> Decision:
    runtime = await aready_runtime()
    caller, binding = prepare(runtime, policy, subject, cost, tier, any_method=True)
    return _decision(await adecide(runtime, caller, (binding,), Op.PEEK), binding)


def reserve(
    policy: Policy | str,
    subject: object = None,
    cost: int | None = None,
    *,
    tier: str | None = None,
    timeout: float = 0,
) -> Reservation:
    """Spend `cost` and take a slot, waiting up to `timeout` seconds, or raise RateLimited."""
    backoff = Backoff(timeout)
    while True:
        runtime = ready_runtime()
        caller, binding = prepare(runtime, policy, subject, cost, tier, settles=True)
        caller.reserves, caller.waiting = True, backoff.remains
        outcome = decide(runtime, caller, (binding,))
        reservation = _reservation(runtime, caller, binding, outcome)
        if not outcome.refusal:
            return reservation
        reservation.close()  # a cost of nothing is refused after the store has given a slot
        if not backoff.remains:
            _raise(outcome)
        time.sleep(backoff.pause_after(outcome.refusal))


def areserve(
    policy: Policy | str,
    subject: object = None,
    cost: int | None = None,
    *,
    tier: str | None = None,
    timeout: float = 0,
) -> Reserving:
    async def coming() -> Reservation:
        backoff = Backoff(timeout)
        while True:
            runtime = await aready_runtime()
            caller, binding = prepare(runtime, policy, subject, cost, tier, settles=True)
            caller.reserves, caller.waiting = True, backoff.remains
            outcome = await adecide(runtime, caller, (binding,))
            reservation = _reservation(runtime, caller, binding, outcome)
            if not outcome.refusal:
                return reservation
            await reservation.aclose()
            if not backoff.remains:
                _raise(outcome)
            await asyncio.sleep(backoff.pause_after(outcome.refusal))

    return Reserving(coming())


def settle(policy: Policy | str, request: HttpRequest, cost: int) -> None:
    """Give the true cost of what an entry point has charged this request under a policy."""
    for reservation, costs in _true_costs(current_runtime(), policy, request, cost):
        reservation.adjust(costs, judged=False)


async def asettle(policy: Policy | str, request: HttpRequest, cost: int) -> None:
    for reservation, costs in _true_costs(current_runtime(), policy, request, cost):
        await reservation.aadjust(costs, judged=False)


def usage(policy: Policy | str, subject: object = None, *, tier: str | None = None) -> list[Usage]:
    """What the subject has used of each rate, the shortest first. It spends nothing."""
    runtime = ready_runtime()
    return counters.usage(runtime, *prepare_account(runtime, policy, subject, tier))


async def ausage(
    policy: Policy | str, subject: object = None, *, tier: str | None = None
) -> list[Usage]:
    return await sync_to_async(usage)(policy, subject, tier=tier)


def grant(
    policy: Policy | str,
    subject: object,
    amount: int,
    *,
    reference: str | None = None,
    lasting: bool = False,
    tier: str | None = None,
) -> bool:
    """Add credit to the policy's longest quota. False for a repeated `reference`.

    The credit lapses with the present period, unless it is `lasting`.
    """
    runtime = ready_runtime()
    caller, binding = prepare_account(runtime, policy, subject, tier, grants=True)
    quota = counters.longest_quota(runtime, caller, binding)
    return counters.add_to(runtime, quota, amount, reference, lasting) is not None


async def agrant(
    policy: Policy | str,
    subject: object,
    amount: int,
    *,
    reference: str | None = None,
    lasting: bool = False,
    tier: str | None = None,
) -> bool:
    return await sync_to_async(grant)(
        policy, subject, amount, reference=reference, lasting=lasting, tier=tier
    )


def revoke(
    policy: Policy | str, subject: object, reference: str, *, tier: str | None = None
) -> int:
    """Take back what is unspent of the grant with that reference, and give that number."""
    runtime = ready_runtime()
    caller, binding = prepare_account(runtime, policy, subject, tier, grants=True)
    return counters.revoke(runtime, caller, binding, reference)


async def arevoke(
    policy: Policy | str, subject: object, reference: str, *, tier: str | None = None
) -> int:
    return await sync_to_async(revoke)(policy, subject, reference, tier=tier)


def reset(policy: Policy | str, subject: object = None) -> bool:
    """Forget what the subject has spent, and its penalty. False if the store is down."""
    runtime = ready_runtime()
    return counters.reset(runtime, *prepare(runtime, policy, subject, 0, None, any_method=True))


async def areset(policy: Policy | str, subject: object = None) -> bool:
    return await sync_to_async(reset)(policy, subject)


def block(
    subject: object, duration: Duration | float, policy: Policy | str | None = None, note: str = ""
) -> None:
    """Refuse a subject under one policy or all, for seconds, a text such as "1h", or "forever".

    This saves an override in the caller's transaction. A subject of None pauses a global policy.
    """
    runtime = ready_runtime()
    blocks.add(runtime, blocks.target(runtime, subject, _in_force(runtime, policy)), duration, note)


async def ablock(
    subject: object, duration: Duration | float, policy: Policy | str | None = None, note: str = ""
) -> None:
    await sync_to_async(block)(subject, duration, policy, note)


def unblock(subject: object, policy: Policy | str | None = None) -> bool:
    """Lift a subject's blocks and bans, or those that name one policy. False if there were none."""
    runtime = ready_runtime()
    return blocks.lift(runtime, blocks.target(runtime, subject, _in_force(runtime, policy)))


async def aunblock(subject: object, policy: Policy | str | None = None) -> bool:
    return await sync_to_async(unblock)(subject, policy)


def _in_force(runtime: Runtime, policy: Policy | str | None) -> Policy | str | None:
    """The policy as it now stands, or just its name if it is switched off."""
    if policy is None:
        return None
    found = find(runtime, policy)
    return runtime.loader.snapshot.policy(found) or Binding(found).name


def _decision(outcome: Outcome, binding: Binding) -> Decision:
    decision = outcome.decision
    return replace(decision, policy=binding.name) if decision.policy is None else decision


def _reservation(
    runtime: Runtime, caller: Caller, binding: Binding, outcome: Outcome
) -> Reservation:
    outcome = outcome._replace(decision=_decision(outcome, binding))
    return Reservation(runtime, outcome, in_request=caller.request is not None)


def _raise(outcome: Outcome) -> NoReturn:
    frameworks.expect_rate_limited()
    raise RateLimited(outcome.decision, outcome)


def _true_costs(
    runtime: Runtime, policy: Policy | str, request: HttpRequest, cost: int
) -> list[tuple[Reservation, dict[str, int]]]:
    if not hasattr(request, "META"):
        raise TypeError("limiter.settle takes a request. Elsewhere, settle a limiter.reserve().")
    binding, cost = Binding(find(runtime, policy)), read_cost(cost)
    found = runtime.loader.snapshot.policy(binding.policy)
    if (due := settlement.true_costs(request, binding.name, cost)) is not None:
        return due
    applies = found and (not found.methods or request.method in found.methods)
    if applies and runtime.config.enabled and not runtime.addressing.client(request.META).exempt:
        raise ValueError(f"No entry point has applied the policy {binding.name!r} to this request.")
    return []
