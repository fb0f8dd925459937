"""A quota's state in a store. `algorithms.py` explains states, `take` and `settle`.

The body is the period's balance and its start, and the period ends at `expires`. A short body
holds only the amount used: format 1 wrote it, and the ledger has yet to adopt it.
"""

from struct import Struct

from django_throttlekit.core.rates import SECOND
from django_throttlekit.core.types import CEILING, Balance, Charge, State, Taken

_BODY, _SHORT_BODY = Struct("<5Q"), Struct("<Q")


def _state(balance: Balance, start: int, end: int) -> State:
    return end, _BODY.pack(*balance, start)


def balance_of(state: State) -> Balance:
    return Balance(*_BODY.unpack(state[1])[:-1])


def receipt_of(state: State) -> int:
    """A number that names a period and its resets. Its start has the milliseconds to spare."""
    _, _, generation, _, start = _BODY.unpack(state[1])
    return int(start + 1 + generation % (SECOND - 1))


def merged(held: Balance, given: Balance) -> Balance:
    """The later of two views of one period, figure by figure."""
    if held.generation != given.generation:
        return held if held.generation > given.generation else given
    # What was spent and what was returned only grow, so the higher of each is the later.
    spent = max(held.used + held.returned, given.used + given.returned)
    returned = max(held.returned, given.returned)
    return Balance(spent - returned, max(held.granted, given.granted), held.generation, returned)


def open_quota(state: State, now: int, charge: Charge, *, raising: bool) -> tuple[State, bool]:
    """The state of the present period with the charge's balance merged in, and whether it is known.

    A call that is only `raising` the store may be late, so it replaces no other period's state,
    and leaves a short body for the ledger to find.
    """
    expires, body = state
    start, end = charge.ends.period_at(now)
    held, known = Balance(), False
    if len(body) == _SHORT_BODY.size and expires == end:
        held = Balance(min(_SHORT_BODY.unpack(body)[0], CEILING))
    elif len(body) == _BODY.size and max(fields := _BODY.unpack(body)) <= CEILING:
        if fields[-1] > now and fields[-1] != start:  # a clock that steps back grants nothing
            start, end = fields[-1], expires
        if known := fields[-1] == start:
            held = Balance(*fields[:-1])
    if charge.balance is not None and (known or not (raising and body)):
        if start == charge.ends.start:
            held, known = merged(held, charge.balance), True
        elif not raising:  # the period has turned since the ledger was read
            known = True
    return _state(held, start, end), known


def quota_take(state: State, now: int, charge: Charge, cost: int, force: bool = False) -> Taken:
    end, body = state if state[1] else _state(Balance(), *charge.ends.period_at(now))
    used, granted, *rest = _BODY.unpack(body)
    left = charge.limit.capacity + granted - used
    if cost > left and not force:
        return end, left, end, None
    body = _BODY.pack(min(used + cost, CEILING), granted, *rest)
    return now, left - cost, end, (end, body)


def quota_settle(state: State, now: int, charge: Charge) -> State | None:
    """Change a charge's cost. If its period has ended or been reset, only the ledger learns."""
    if not state[1] or receipt_of(state) != charge.receipt:
        return None
    used, *rest = _BODY.unpack(state[1])
    return state[0], _BODY.pack(max(0, min(used + charge.final - charge.cost, CEILING)), *rest)
