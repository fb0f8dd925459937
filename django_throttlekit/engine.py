"""The one way to a decision. Every entry point comes through `decide` or `adecide`."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async

from django_throttlekit import metrics, runtime, shutdown, verdict
from django_throttlekit.core import clock
from django_throttlekit.core.decision import Decision
from django_throttlekit.core.rates import Rate
from django_throttlekit.core.types import HIT, NEVER, Charge
from django_throttlekit.db import testrun
from django_throttlekit.failover import Result
from django_throttlekit.leases import Hold
from django_throttlekit.plan import Plan
from django_throttlekit.policies import subjects
from django_throttlekit.policies.options import METHODS
from django_throttlekit.policies.overrides import ANY_POLICY
from django_throttlekit.policies.policy import Policy, Use
from django_throttlekit.policies.routing import resolved
from django_throttlekit.runtime import Runtime
from django_throttlekit.signals import request_denied
from django_throttlekit.visit import Refusal, Standing, Visit, watching_login


class Denied(NamedTuple):
    """A denial to audit, enforced or not."""

    outcome: str
    subject: str
    decision: Decision
    charge: Charge | None = None


def ready() -> Runtime:
    live = runtime.current()
    if not live.loader.warm and live.enabled:
        live.refresh()
    return live


async def aready() -> Runtime:
    live = runtime.current()
    if not live.loader.warm and live.enabled:
        shutdown.watch_uvicorn()
        await sync_to_async(live.refresh, thread_sensitive=live.testing)()
    return live


def decide(live: Runtime, visit: Visit, uses: Sequence[Use], op: int = HIT) -> Refusal | None:
    """Apply policies to a request. The decision is left on the visit."""
    if not live.enabled:
        return None
    plan = Plan(live, visit, uses)
    plan.fill()
    refusal, denials = _blocked(plan) if plan.blocks else (None, [])
    if plan.charges and not refusal:
        refusal = _conclude(plan, live.stores.run(op, plan.charges), denials)
    if (denials or metrics.on) and op == HIT and _record(plan, refusal, denials):
        _tell(plan, denials)
    return refusal


async def adecide(
    live: Runtime, visit: Visit, uses: Sequence[Use], op: int = HIT
) -> Refusal | None:
    if not live.enabled:
        return None
    plan = Plan(live, visit, uses)
    if plan.may_block():
        await sync_to_async(plan.fill)()
    else:
        plan.fill()
    refusal, denials = _blocked(plan) if plan.blocks else (None, [])
    if plan.charges and not refusal:
        refusal = _conclude(plan, await _acharge(plan, op), denials)
    if (denials or metrics.on) and op == HIT and _record(plan, refusal, denials):
        await sync_to_async(_tell)(plan, denials)
    return refusal


async def _acharge(plan: Plan, op: int) -> Result:
    call = plan.live.stores.arun(op, plan.charges)
    if not any(charge.limit.slots for charge in plan.charges):
        return await call
    # A disconnect cancels the request. A slot that the store gave meanwhile must still be known.
    task = asyncio.ensure_future(call)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        _conclude(plan, await task, [])
        raise


def _blocked(plan: Plan) -> tuple[Refusal | None, list[Denied]]:
    denials, now = [], clock.now()
    longest_first = sorted(plan.blocks, key=lambda b: (b.soft, -(b.rule.expires or NEVER)))
    for policy, subject, rule, soft in longest_first:
        waiting = rule.expires and max(rule.expires - now, 1) / 1000
        decision = Decision(
            False, retry_after=waiting, policy=policy.name if policy else ANY_POLICY
        )
        if not soft:
            plan.visit.decision = decision
            labels = [policy.label] if policy else []
            refusal = plan.visit.refusal = Refusal(429 if waiting else 403, decision, labels)
            return refusal, [Denied("blocked", subject, decision)]
        denials.append(_watched(plan.visit, policy, subject, decision))
    return None, denials


def _conclude(plan: Plan, result: Result, denials: list[Denied]) -> Refusal | None:
    """Put the readings on the visit, and add to `denials`."""
    visit = plan.visit
    now, readings, charges, source, unavailable = result
    if unavailable:
        decision = visit.decision = Decision(False, retry_after=1, policy=unavailable.policy.name)
        denials[:] = [Denied("unavailable", unavailable.subject, decision)]
        visit.refusal = Refusal(503, decision, [])
        return visit.refusal

    standings: tuple[Standing, ...] = ()
    over = special = False
    for index, charge in enumerate(charges):
        reading = readings[index]
        standings += ((charge, reading, now),)
        over = over or reading.over > 0
        policy = charge.policy
        if policy.refunds or policy.penalty:
            special = True
            if source and reading.receipt and (charge.limit.slots or policy.count_if):
                _hold(plan, Hold(source, charge._replace(receipt=reading.receipt)))
    earlier = visit.standings
    visit.charged += standings
    if special:
        standings = tuple(verdict.shown(standings))
    visit.standings += standings

    if over:
        violated = [standing for standing in standings if standing[1].over]
        if enforced := [standing for standing in violated if not standing[0].soft]:
            refusal = visit.refusal = verdict.refusal(enforced, earlier)
            visit.decision, worst = refusal.decision, refusal.reported
            assert worst
            denials[:] = [Denied("denied", worst.subject, refusal.decision, worst)]
            return refusal
        for group in dict.fromkeys(standing[0].group for standing in violated):
            _, decision, _, worst = verdict.refusal([s for s in violated if s[0].group == group])
            assert worst
            denials.append(_watched(visit, worst.policy, worst.subject, decision, worst))
    passing = visit.flagged is None and visit.refusal is None
    if passing and (tightest := verdict.tightest(visit.standings)):
        visit.decision = verdict.decision(tightest)
    return None


def _hold(plan: Plan, hold: Hold) -> None:
    visit = plan.visit
    if visit.ends:
        visit.holds += (hold,)
        if not hold.slot:
            watching_login.set(visit)
        elif not plan.live.testing:
            plan.live.leases.keep(hold)


def _watched(
    visit: Visit,
    policy: Policy | None,
    subject: str,
    decision: Decision,
    charge: Charge | None = None,
) -> Denied:
    """A denial that does not stop the request."""
    if policy and policy.dry_run:
        return Denied("dry_run", subject, decision, charge)
    visit.decision = visit.flagged = decision
    return Denied("flagged", subject, decision, charge)


def _record(plan: Plan, refusal: Refusal | None, denials: list[Denied]) -> bool:
    """Count the outcome in memory. True if there is more to do, which may block."""
    live = plan.live
    if metrics.on:
        outcomes = {} if refusal else {policy.name: "allowed" for policy, _, _ in plan.applied}
        outcomes.update((str(denied.decision.policy), denied.outcome) for denied in denials)
        for name, outcome in outcomes.items():
            metrics.decision(name, outcome)
    if not denials:
        return False
    for denied in denials if live.config.audit else ():
        name, describe = str(denied.decision.policy), partial(_details, plan, denied)
        live.audit.record(name, denied.subject, denied.outcome, clock.now(), describe)
    return live.testing or bool(request_denied.receivers)


def _tell(plan: Plan, denials: list[Denied]) -> None:
    if plan.live.testing and plan.live.audit.buffer:
        testrun.flush(plan.live.audit, plan.request is not None)
    for outcome, subject, decision, _ in denials:
        request_denied.send_robust(
            Policy, request=plan.request, decision=decision, subject=subject, outcome=outcome
        )


def _details(plan: Plan, denied: Denied) -> dict[str, Any]:
    """What an audit row says beyond its count. It holds no text that the client chose."""
    request, charge, subject = plan.request, denied.charge, denied.subject
    opaque = [part for part in subject.split("+") if part.startswith(("key:", "field:"))]
    details = {
        "ip": plan.client.text,
        "user": subjects.user_id(subject),
        "digest": "".join(opaque[:1]),
    }
    if charge:
        limit = charge.limit
        details["rate"] = (
            f"{limit.quota} at once" if limit.slots else str(Rate(limit.quota, limit.window))
        )
        details["counters"] = " ".join(
            c.limit.counter for c in plan.charges if c.policy is charge.policy
        )
    if request is not None:
        match, method = request.resolver_match or resolved(request), str(request.method)
        details["user"] = details["user"] or subjects.user_id(subjects.loaded_user(request) or "")
        details["method"] = method if method in METHODS else "OTHER"
        details["route"] = match.route[:300] if match else ""
    details["user"] = details["user"].replace("\0", "")
    return details
