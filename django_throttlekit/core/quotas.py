"""A quota's state in a store. `algorithms.py` explains states, `take` and `settle`.

The period ends at `expires`. The body has one of three lengths:

- A full body is the period's balance and its start.
- A plain body lacks `withdrawn` and `past_plan`. Release 1.1 reads no longer one, so a quota with
  no credit and no use past its plan is written like that, and a rolling upgrade can share it.
- A bare body holds only the amount used. Release 1.0 wrote it, and the ledger has yet to adopt it.
"""

from functools import lru_cache
from struct import Struct

from django_throttlekit.core.rates import DAY, SECOND
from django_throttlekit.core.types import CEILING, Balance, Charge, State, Taken

# How long a lapsing grant outlives its period. Only the sum is stored, so this must never change.
KEEP_GRANT = 400 * DAY
_FULL, _PLAIN, _BARE = Struct("<7Q"), Struct("<5Q"), Struct("<Q")
_UNUSED = Balance()


def _pack(balance: Balance, start: int) -> bytes:
    used, granted, generation, returned, withdrawn, past_plan = balance
    if granted or withdrawn or past_plan:
        return _FULL.pack(used, granted, generation, returned, start, withdrawn, past_plan)
    return _PLAIN.pack(used, granted, generation, returned, start)


@lru_cache(maxsize=256)  # one step reads the same body several times
def _unpack(body: bytes) -> tuple[Balance, int]:
    """The balance in a full or a plain body, and the start of its period."""
    if len(body) == _PLAIN.size:
        used, granted, generation, returned, start = _PLAIN.unpack(body)
        withdrawn, past_plan = 0, min(used, granted)
    else:
        used, granted, generation, returned, start, withdrawn, past_plan = _FULL.unpack(body)
    return Balance(used, granted, generation, returned, withdrawn, past_plan), start


def balance_of(state: State) -> Balance:
    return _unpack(state[1])[0]


def receipt_of(state: State) -> int:
    """A number that names a period and its resets. Its start has the milliseconds to spare."""
    _, _, generation, _, start = _PLAIN.unpack_from(state[1])
    return int(start + 1 + generation % (SECOND - 1))


def merged(held: Balance, given: Balance) -> Balance:
    """The later of two views of one period, figure by figure."""
    if held.generation != given.generation:
        return held if held.generation > given.generation else given
    # What was added and what was taken off only grow, so the higher of each is the later.
    returned, withdrawn = max(held.returned, given.returned), max(held.withdrawn, given.withdrawn)
    used = max(held.used + held.returned, given.used + given.returned) - returned
    granted = max(held.granted + held.withdrawn, given.granted + given.withdrawn) - withdrawn
    past_plan = max(used - max(held.covered, given.covered, 0), 0)
    return Balance(used, granted, held.generation, returned, withdrawn, past_plan)


def open_quota(state: State, now: int, charge: Charge, *, raising: bool) -> tuple[State, bool]:
    """The state of the present period with the charge's balance merged in, and whether it is known.

    A call that is only `raising` the store may be late, so it replaces no other period's state,
    and leaves a bare body for the ledger to find.
    """
    expires, body = state
    start, end = charge.ends.period_at(now)
    held, known = _UNUSED, False
    if len(body) == _BARE.size and expires == end:
        held = Balance(min(_BARE.unpack(body)[0], CEILING))
    elif len(body) in (_PLAIN.size, _FULL.size):
        stored, stored_start = _unpack(body)
        if max(*stored, stored_start) <= CEILING:
            if stored_start > now and stored_start != start:  # the clock has stepped back
                start, end = stored_start, expires
            if known := stored_start == start:
                held = stored
    if charge.balance is None:
        if known:
            return (end, body), True
    elif known or not (raising and body):
        if start == charge.ends.start:
            held, known = merged(held, charge.balance), True
        elif not raising:  # the period has turned since the ledger was read
            known = True
    return (end, _pack(held, start)), known


def quota_take(state: State, now: int, charge: Charge, cost: int, force: bool = False) -> Taken:
    if state[1]:
        end, (balance, start) = state[0], _unpack(state[1])
    else:
        balance, (start, end) = _UNUSED, charge.ends.period_at(now)
    limit = charge.limit
    left = balance.under(limit).left(limit.capacity) + limit.overage
    if cost > left and not force:
        return end, left, end, None
    return now, left - cost, end, (end, _pack(balance.after(cost, limit), start))


def quota_settle(state: State, now: int, charge: Charge) -> State | None:
    """Change a charge's cost. If its period has ended or been reset, only the ledger learns."""
    if len(state[1]) not in (_PLAIN.size, _FULL.size) or receipt_of(state) != charge.receipt:
        return None
    balance, start = _unpack(state[1])
    return state[0], _pack(balance.after(charge.final - charge.cost, charge.limit), start)
