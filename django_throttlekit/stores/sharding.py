"""Runs a call whose subjects lie on different nodes, and so cannot be judged in one step."""

from collections.abc import Callable, Sequence

from django_throttlekit.core.types import NEVER, Answer, Charge, Op, Reading
from django_throttlekit.stores.base import StoreError

Call = Callable[[Op, Sequence[Charge]], Answer]


def by_subject(charges: Sequence[Charge]) -> dict[str, list[Charge]]:
    parts: dict[str, list[Charge]] = {}
    for charge in charges:
        parts.setdefault(charge.subject, []).append(charge)
    return parts


def refunds(charges: Sequence[Charge], readings: Sequence[Reading]) -> list[Charge]:
    """What SETTLE needs to undo a call. A penalty that it started stands."""
    pairs = zip(charges, readings, strict=False)
    return [c._replace(receipt=r.receipt, final=0) for c, r in pairs if r.receipt and not r.over]


def shifted(reading: Reading, by: int) -> Reading:
    """A reading told by a clock that is `by` ahead. The receipt is its own server's, and stays."""
    retry_at, refill_at = (
        at + by if 0 < at < NEVER else at for at in (reading.retry_at, reading.refill_at)
    )
    return reading._replace(retry_at=retry_at, refill_at=refill_at)


def run_sharded(op: Op, charges: Sequence[Charge], call: Call) -> Answer:
    """Make one atomic call for each subject. If any refuses, those already charged are refunded."""
    parts = by_subject(charges)
    answers: dict[str, Answer] = {}
    for subject, part in parts.items():
        _, readings = answers[subject] = call(op, part)
        if op not in (Op.PEEK, Op.HIT):
            continue
        unknown = any(reading.unknown for reading in readings)
        if unknown or any(r.over and not c.soft for c, r in zip(part, readings, strict=True)):
            instead = Op.REFUSE if op is Op.HIT and not unknown else Op.LOOK
            for other in parts.keys() - {subject}:
                charged = refunds(parts[other], answers[other][1]) if other in answers else []
                if charged and op is Op.HIT:
                    call(Op.SETTLE, charged)
                answers[other] = call(instead, parts[other])
            break
    now = answers[charges[0].subject][0]
    if op in (Op.SETTLE, Op.RESET):
        return now, []
    # Each server has its own clock. Waits stay true when all are told in the first one's time.
    told = {
        subject: iter([shifted(reading, now - then) for reading in readings])
        for subject, (then, readings) in answers.items()
    }
    return now, [next(told[charge.subject]) for charge in charges]


def run_sharded_in_store(op: Op, charges: Sequence[Charge], call: Call) -> Answer:
    """`run_sharded` for a store itself. After a failure, earlier subjects may be charged."""
    try:
        return run_sharded(op, charges, call)
    except StoreError as error:
        raise error.in_doubt() from None
