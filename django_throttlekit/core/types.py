"""What a store is asked, and what it answers. Times are milliseconds since the epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

from django_throttlekit.core.calendar import Ends

Row = TypeVar("Row", bound=tuple[Any, ...])

NEVER = 2**53  # later than any time, and still exact in Lua


class Algorithm(IntEnum):
    """The numbers are part of the script's protocol, and the names part of a counter's identity."""

    SLIDING_WINDOW = 1
    SLIDING_COUNTER = 2
    FIXED_WINDOW = 3
    ANCHORED_WINDOW = 4
    TOKEN_BUCKET = 5
    CALENDAR = 6
    PENALTY = 7


# What a store call does. The first four are two flags: write, and "refused already".
PEEK = 0  # say what HIT would say
HIT = 1  # charge all the counters, or none
LOOK = 2  # say what each counter has left
REFUSE = 3  # denied elsewhere: spend nothing, but start the penalties that are due
REFUND = 4  # give back what a HIT took
RESET = 5  # forget the counters


@dataclass(frozen=True, slots=True, eq=False)
class Limit:
    """One rate of one policy, compiled."""

    algorithm: Algorithm
    quota: int
    window: int
    capacity: int  # the most that can be spent at once: the quota, or a bucket's burst
    buckets: int = 0
    counter: str = ""  # with a subject, this identifies the counter
    label: str = ""  # the name that clients see
    slots: bool = False  # counts requests in flight, each as a hit that is refunded at its end

    @property
    def is_rate(self) -> bool:
        return not self.slots and self.algorithm is not Algorithm.PENALTY


class Charge(NamedTuple):
    """One counter's part in a store call."""

    subject: str
    limit: Limit
    cost: int = 1
    group: int = 0  # a policy's charges share a group, and are all made or none
    soft: bool = False  # when over, this holds back only its own group
    ends: Ends = (0, 0, 0)  # for a calendar limit
    receipt: int = 0  # for a refund
    policy: Any = None  # the caller's own; no store reads it

    @property
    def key(self) -> str:
        # Redis Cluster and the shard clients place a key by what stands between its braces.
        return f"{{{self.subject}}}{self.limit.counter}"


class Reading(NamedTuple):
    """One counter after a store call."""

    over: int  # 1 if this counter refused the charge
    remaining: int
    reset: int
    ready: int  # the first moment at which the same charge would pass (again)
    receipt: int  # what a refund needs to find this charge; 0 if none was made


def maker(cls: type[Row]) -> Callable[[tuple[Any, ...]], Row]:
    """Builds a named tuple from all its fields, in a third of its constructor's time."""
    return partial(tuple.__new__, cls)


make_charge, make_reading = maker(Charge), maker(Reading)

Answer = tuple[int, list[Reading]]  # the store's time, and a reading for each charge
