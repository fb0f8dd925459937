"""From a store's readings to an outcome, as a pure function.

Whether a request passes is read from the raw readings. What people are shown is derived
afterwards, by `shown`, and cannot change that.
"""

from collections.abc import Sequence
from dataclasses import replace

from django_throttlekit.core.decision import UNLIMITED, Decision
from django_throttlekit.core.types import NEVER, Algorithm, Charge, Reading
from django_throttlekit.engine.outcome import (
    NO_OUTCOME,
    Applied,
    Kind,
    LimitStatus,
    Outcome,
    Planned,
    Violation,
    uncounted,
)
from django_throttlekit.stores.failover.failover import Result

SLOT_WAIT = 1000  # nobody knows when a request in flight will end


def judge(planned: Planned, result: Result, earlier: Outcome = NO_OUTCOME) -> Outcome:
    if planned.needs_room:
        result = result._replace(readings=[*map(_needing_room, result.charges, result.readings)])
    applied, statuses = [*earlier.applied, *planned.applied], [*earlier.statuses]
    over: list[LimitStatus] = []
    softly_over: list[LimitStatus] = []
    # With one entry point, and only rates, each status is already as people see it.
    is_as_seen = not statuses
    for index, charge in enumerate(result.charges):
        statuses.append(status := LimitStatus(charge, result.readings[index], result.now))
        is_as_seen = is_as_seen and charge.limit.is_rate
        if status.reading.over:
            (softly_over if charge.soft else over).append(status)
    seen = statuses if is_as_seen else shown(statuses)

    violations, flagged, refusal = planned.violations, earlier.flagged, None
    if result.unavailable:
        decision = Decision(False, retry_after=1, policy=result.unavailable.limit.policy)
        violations += (Violation("unavailable", result.unavailable.subject, decision),)
    if over:
        violations += (_violation("denied", over, applied, seen, earlier),)
    elif softly_over:
        violations += _let_through(softly_over, applied, seen)
    for violation in violations:
        if violation.refuses and (not refusal or _weight(violation) > _weight(refusal)):
            refusal = violation
    passed = earlier.uncounted
    if refusal:
        for one in planned.applied:
            if one.ban and _earns_ban(one, refusal, result):
                refusal = _with_ban(refusal, one)
        decision, violations = refusal.decision, (refusal,)
    else:
        if violations:
            flagged = next((v.decision for v in violations if v.kind == "flagged"), flagged)
        if len(result.charges) < len(planned.charges):
            passed += uncounted(planned, result)
        decision = allowing(seen, applied) if flagged is None else flagged
    return Outcome(
        decision, applied, statuses, seen, flagged, passed, refusal, violations, planned, result
    )


def _needing_room(charge: Charge, reading: Reading) -> Reading:
    """Refuse a charge of nothing on a rate that is used up, or it could be settled without end."""
    if charge.cost or reading.over or reading.remaining or not charge.limit.is_rate:
        return reading
    return reading._replace(over=1, retry_at=reading.refill_at)


def shown(statuses: Sequence[LimitStatus]) -> Sequence[LimitStatus]:
    """Statuses as people see them: one for each rate, with its penalty, and one for slots."""
    found: dict[tuple[str, str], LimitStatus] = {}  # of a counter charged twice, the later stands
    for status in statuses:
        charge, reading = status.charge, status.reading
        counter = charge.subject, charge.limit.counter
        if charge.limit.slots:
            soon = status.now + SLOT_WAIT
            guess = reading._replace(
                retry_at=min(reading.retry_at, soon), reset=soon, refill_at=soon
            )
            found[counter] = status._replace(reading=guess)
        elif charge.limit.is_rate:
            found[counter] = status
        elif charge.limit.algorithm is Algorithm.PENALTY and reading.over:
            rate = _under_penalty(status, list(found.values()))
            found[rate.charge.subject, rate.charge.limit.counter] = rate
    return list(found.values())


def _under_penalty(penalty: LimitStatus, others: list[LimitStatus]) -> LimitStatus:
    """How a penalty is shown: as its policy's tightest rate, used up until the penalty ends."""
    rates = [
        status for status in others if _alike(status, penalty) and not status.charge.limit.slots
    ]
    rate = max(rates, key=lambda status: (status.wait, -status.reading.remaining), default=penalty)
    end = penalty.reading.retry_at
    reading = rate.reading._replace(
        over=1,
        remaining=0,
        reset=max(rate.reading.reset, end),
        retry_at=max(rate.reading.retry_at, end),
        only_pending=False,
    )
    return rate._replace(reading=reading, now=penalty.now)


def _alike(one: LimitStatus, other: LimitStatus) -> bool:
    """Whether two counters belong to one policy and one subject."""
    a, b = one.charge, other.charge
    return a.subject == b.subject and a.limit.policy == b.limit.policy


def allowing(statuses: Sequence[LimitStatus], applied: Sequence[Applied]) -> Decision:
    """The decision that allows a request. It shows the enforced rate with the least remaining.

    Slots are shown only if there is no rate.
    """
    tightest, least = None, 2 * NEVER
    for status in statuses:
        remaining = status.reading.remaining + (NEVER if status.charge.limit.slots else 0)
        if remaining < least and not is_dry_run(status, applied):
            tightest, least = status, remaining
    return _decision(tightest, 0) if tightest else UNLIMITED


def is_dry_run(status: LimitStatus, applied: Sequence[Applied]) -> bool:
    return status.charge.soft and owner(status, applied).policy.dry_run


def owner(status: LimitStatus, applied: Sequence[Applied]) -> Applied:
    """The policy that a counter was charged for."""
    for one in reversed(applied):
        if one.owns(status.charge):
            return one
    raise LookupError(status.charge.key)


def _let_through(
    over: list[LimitStatus], applied: Sequence[Applied], seen: Sequence[LimitStatus]
) -> tuple[Violation, ...]:
    """A violation for each policy that is over, where none of them is enforced."""
    groups: dict[int, list[LimitStatus]] = {}
    for status in over:
        groups.setdefault(status.charge.group, []).append(status)
    return tuple(
        _violation("dry_run" if is_dry_run(own[0], applied) else "flagged", own, applied, seen)
        for own in groups.values()
    )


def _violation(
    kind: Kind,
    over: list[LimitStatus],
    applied: Sequence[Applied],
    seen: Sequence[LimitStatus],
    earlier: Outcome = NO_OUTCOME,
) -> Violation:
    """The violation of the limits that are over, with the longest wait.

    The wait also covers what earlier entry points charged, since a retry must pass those again.
    """
    if len(seen) > 1:
        seen = [s for s in seen if s.reading.over and any(_alike(s, raw) for raw in over)]
        seen.sort(key=lambda status: -status.wait)
    worst = seen[0]
    wait = worst.wait
    for status in earlier.statuses:
        if _stays_spent(status, earlier.applied):
            wait = max(wait, status.wait)
    decision = _decision(worst, wait)
    return Violation(kind, worst.charge.subject, decision, owner(worst, applied), None, tuple(seen))


def _earns_ban(one: Applied, refusal: Violation, result: Result) -> bool:
    """Whether a window of this policy has refused, for sure.

    A refusal in an outage, or for requests that are still in flight, may be wrong.
    """
    if result.source and result.source.degraded:
        return False
    return any(
        status.charge.limit.is_window and not status.reading.only_pending
        for status in refusal.over
        if one.owns(status.charge)
    )


def _with_ban(refusal: Violation, one: Applied) -> Violation:
    """Add a ban that a refusal starts. Its wait then lasts as long as the ban does."""
    decision = refusal.decision
    if decision.retry_after is not None:
        decision = replace(decision, retry_after=max(decision.retry_after, one.ban / 1000))
    return refusal._replace(decision=decision, banning=(*refusal.banning, one))


def _stays_spent(status: LimitStatus, applied: Sequence[Applied]) -> bool:
    """Whether an earlier entry point's charge outlasts this refusal, and can refuse a retry."""
    limit, count_if = status.charge.limit, owner(status, applied).policy.count_if
    refunded = limit.is_quota or (count_if is not None and 429 not in count_if.statuses)
    return limit.is_rate and not (refunded or status.charge.soft)


def _weight(refusal: Violation) -> tuple[bool, float]:
    """Which refusal to report: a block before anything else, and of two waits the longer."""
    wait = refusal.decision.retry_after
    return refusal.kind == "blocked", NEVER if wait is None else wait


def _decision(status: LimitStatus, wait: int) -> Decision:
    reading, policy = status.reading, status.charge.limit.policy
    reset_at, retry_after = reading.reset / 1000, None if wait >= NEVER else wait / 1000
    return Decision(not wait, status.capacity, reading.remaining, reset_at, retry_after, policy)
