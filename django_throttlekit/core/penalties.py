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

    A penalty that is being served shrinks if the policy's is shortened, and never grows.
    """
    expires, body = state
    lengths = limit.steps or (limit.window,)
    last, step = len(lengths) - 1, 0

    def serve(step: int, end: int) -> Taken:
        return end, 0, end, (end + DAY if last else end, _BODY.pack(now, end, step))

    if len(body) == _BODY.size:
        began, end, served = _BODY.unpack(body)
        end = min(end, began + lengths[min(served, last)], expires)
        if now < end:
            return end, 0, end, None
        if now < end + DAY:
            step = min(served + 1, last)
    elif body:
        return (
            serve(0, now + lengths[0])
            if expires > now + lengths[0]
            else (expires, 0, expires, None)
        )
    return serve(step, now + lengths[step]) if offended else (now, 0, now, None)
