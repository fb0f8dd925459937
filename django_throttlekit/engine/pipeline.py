"""The whole order of a decision. Every entry point comes through `decide` or `adecide`."""

from collections.abc import Sequence

from asgiref.sync import sync_to_async

from django_throttlekit.core.cancellation import shielded
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.engine import events
from django_throttlekit.engine.caller import Caller
from django_throttlekit.engine.judge import judge
from django_throttlekit.engine.outcome import (
    NO_OUTCOME,
    NOT_ASKED,
    NOTHING_PLANNED,
    Outcome,
    Planned,
)
from django_throttlekit.engine.plan import may_block, plan
from django_throttlekit.engine.reservation import Reservation, needs_settling
from django_throttlekit.policies.binding import Binding
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.stores.failover.failover import Result

_HIT = Op.HIT  # looking a member up on its enum is slow


def decide(
    runtime: Runtime,
    caller: Caller,
    bindings: Sequence[Binding],
    op: Op = Op.HIT,
    earlier: Outcome = NO_OUTCOME,
) -> Outcome:
    """Apply policies to a caller. `earlier` is what its request has met at other entry points."""
    if not runtime.config.enabled:
        return NO_OUTCOME
    planned = plan(runtime.config, runtime.loader.snapshot, caller, bindings, earlier)
    result = store(runtime, op, planned.charges) if _needs_store(planned) else NOT_ASKED
    outcome = judge(planned, result, earlier)
    if outcome.refusal and caller.is_undoing() and caller.may_undo():
        return _spared(earlier)
    if op is _HIT and events.record(runtime, caller, outcome):
        events.tell(runtime, caller, outcome)
    return outcome


async def adecide(
    runtime: Runtime,
    caller: Caller,
    bindings: Sequence[Binding],
    op: Op = Op.HIT,
    earlier: Outcome = NO_OUTCOME,
) -> Outcome:
    """The same stages, with those that may block kept off the event loop."""
    if not runtime.config.enabled:
        return NO_OUTCOME
    asked = runtime.config, runtime.loader.snapshot, caller, bindings
    if may_block(*asked):
        planned = await sync_to_async(plan)(*asked, earlier)
    else:
        planned = plan(*asked, earlier)

    async def conclude() -> Outcome:
        result = await _astore(runtime, op, planned.charges) if _needs_store(planned) else NOT_ASKED
        outcome = judge(planned, result, earlier)
        if outcome.refusal and caller.is_undoing() and await sync_to_async(caller.may_undo)():
            return _spared(earlier)
        if op is _HIT and events.record(runtime, caller, outcome):
            await sync_to_async(events.tell)(runtime, caller, outcome)
        return outcome

    if op is not Op.HIT or not needs_settling(planned.charges):
        return await conclude()

    async def give_back(outcome: Outcome) -> None:
        async with Reservation(runtime, outcome) as reservation:
            await reservation.asettle(0)

    return await shielded(conclude(), give_back)


def store(runtime: Runtime, op: Op, charges: Sequence[Charge]) -> Result:
    """One store call. A quota that the store does not hold comes back from the ledger first."""
    if not _has_quota(charges):
        return runtime.stores.run(op, charges)
    if runtime.ledger.must_wake:
        runtime.ledger.wake()
    result = runtime.stores.run(op, charges)
    return runtime.ledger.complete(op, charges, result) if _incomplete(result) else result


async def _astore(runtime: Runtime, op: Op, charges: Sequence[Charge]) -> Result:
    if not _has_quota(charges):
        return await runtime.stores.arun(op, charges)
    if runtime.ledger.must_wake:
        await sync_to_async(runtime.ledger.wake)()
    result = await runtime.stores.arun(op, charges)
    if _incomplete(result):
        return await sync_to_async(runtime.ledger.complete)(op, charges, result)
    return result


def _has_quota(charges: Sequence[Charge]) -> bool:
    for charge in charges:  # noqa: SIM110 (a generator would triple the time)
        if charge.limit.is_quota:
            return True
    return False


def _needs_store(planned: Planned) -> bool:
    return bool(planned.charges) and not (planned.violations and planned.refused)


def _incomplete(result: Result) -> bool:
    for reading in result.readings:  # noqa: SIM110 (a generator would triple the time)
        if reading.unknown:
            return True
    return False


def _spared(earlier: Outcome) -> Outcome:
    """The outcome for an operator on a page that undoes a policy: as if none applied here."""
    return earlier._replace(refusal=None, violations=(), planned=NOTHING_PLANNED, result=NOT_ASKED)
