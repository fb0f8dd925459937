"""A penalty's state in a store.

The body is when it began, when it ends and which of the policy's steps it is. One that escalates
is remembered for a quiet day after its end. Any other body is format 1, and ends at `expires`.
"""

from struct import Struct

from django_throttlekit.core.rates import DAY
from django_throttlekit.core.types import Limit, State, Taken

_BODY = Struct("<3Q")


def penalty_take(state: State, now: int, limit: Limit, offended: bool) -> Taken:
    """Serve a penalty, or start one if a rate of its policy is over, which `offended` says.

    A sentence that is being served shrinks if the policy's penalty is shortened. Its new end is
    stored, so that it does not grow again with the penalty.
    """
    expires, body = state
    lengths = limit.steps or (limit.window,)
    last, step = len(lengths) - 1, 0

    def serve(began: int, end: int, step: int) -> Taken:
        until, expiry = max(end, now), max(end + DAY if last else end, now + 1)
        return until, 0, until, (expiry, _BODY.pack(began, end, step))

    if len(body) == _BODY.size:
        began, stored_end, served = _BODY.unpack(body)
        end = min(stored_end, began + lengths[min(served, last)], expires)
        if end < stored_end and (now < end or not offended):
            return serve(began, end, served)
        if now < end:
            return end, 0, end, None
        if now < end + DAY:
            step = min(served + 1, last)
    elif body:
        end = now + lengths[0]
        return serve(now, end, 0) if end < expires else (expires, 0, expires, None)
    return serve(now, now + lengths[step], step) if offended else (now, 0, now, None)
