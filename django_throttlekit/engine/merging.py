"""A counter is charged once for a request, however many policies or entry points name it."""

from django_throttlekit.core.types import Algorithm, Charge
from django_throttlekit.engine.outcome import LimitStatus, Outcome


def once_each(charges: list[Charge], earlier: Outcome) -> list[Charge]:
    """One charge for each counter, less what the request's earlier entry points have charged.

    If two policies charge one counter, use the enforced one, the lower limit and the higher cost.
    """
    chosen: dict[tuple[str, str], Charge] = {}
    leaders: dict[int, int] = {}  # groups that share a counter become one

    def leader(group: int) -> int:
        return leader(leaders[group]) if group in leaders else group

    for charge in charges:
        counter = charge.subject, charge.limit.counter
        if (other := chosen.setdefault(counter, charge)) is not charge:
            chosen[counter] = _stricter(other, charge)
            if other.soft == charge.soft and leader(other.group) != leader(charge.group):
                leaders[leader(charge.group)] = leader(other.group)
    if len(chosen) < len(charges):
        merged = (charge._replace(group=leader(charge.group)) for charge in chosen.values())
        charges = sorted(merged, key=_store_order)
    return _still_due(charges, earlier) if earlier.applied else charges


def _stricter(one: Charge, other: Charge) -> Charge:
    if one.soft != other.soft:
        return other if one.soft else one
    # Of two penalties, the longer is the stricter.
    tighter = min(one, other, key=lambda charge: (charge.limit.capacity, -charge.limit.window))
    return tighter._replace(cost=max(one.cost, other.cost))


def _store_order(charge: Charge) -> tuple[bool, bool, bool]:
    """The order that a store needs: what is pending, the rates, their penalty, and the slots."""
    limit = charge.limit
    return limit.slots, limit.algorithm is Algorithm.PENALTY, not limit.pending


def _still_due(charges: list[Charge], earlier: Outcome) -> list[Charge]:
    """What is left of the charges after earlier entry points have made theirs."""
    met: dict[tuple[str, str], list[LimitStatus]] = {}
    for status in earlier.statuses:
        met.setdefault((status.charge.subject, status.charge.limit.counter), []).append(status)
    due: list[Charge] = []
    for charge in charges:
        same = met.get((charge.subject, charge.limit.counter), [])
        paid = [status.charge.cost for status in same if status.reading.receipt]
        paid += [other.cost for other in earlier.uncounted if other.key == charge.key]
        if charge.limit.algorithm is Algorithm.PENALTY:
            obeyed = any(charge.soft or not status.reading.over for status in same)
            if not obeyed or any(other.group == charge.group for other in due):
                due.append(charge)
        elif paid:
            if charge.cost > sum(paid):
                due.append(charge._replace(cost=charge.cost - sum(paid)))
        elif not (same and charge.soft):  # a soft charge that was over has been reported
            due.append(charge)
    return due
