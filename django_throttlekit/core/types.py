"""The types of a store call and its answer. Times are milliseconds since the epoch."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from django_throttlekit.core.calendar import Ends
from django_throttlekit.core.rates import Rate
from django_throttlekit.core.records import Record

NEVER = 2**53  # later than any time, and still exact in Lua
CEILING = 2**52  # an overdraft stops growing here, so that sums stay exact too

State = tuple[int, bytes]  # a counter as it is stored: when it expires, and its body
EMPTY: State = (0, b"")
Taken = tuple[int, int, int, State | None]  # `algorithms.py` explains it
# How a sliding rate will empty, in a few points: a time, and the least that has left by then.
Outline = tuple[tuple[int, int], ...]
OUTLINE_POINTS = 8


class LazyBytes:
    """A long log that a store reads only in part. It has `len`, slices, `+` and `bytes`.

    A slice of up to 64 bytes is real bytes. So a log is read only by such slices, and a new body
    is joined from slices with `+`, in which form the store can tell what is unchanged.
    """

    __slots__ = ()


class Algorithm(IntEnum):
    """The numbers are part of the script's protocol, and the names part of a counter's identity."""

    SLIDING_WINDOW = 1
    SLIDING_COUNTER = 2
    FIXED_WINDOW = 3
    ANCHORED_WINDOW = 4
    TOKEN_BUCKET = 5
    CALENDAR = 6
    PENALTY = 7
    MARK = 8  # an anchored window that starts again at each hit, and so tells when the last was


class Op(IntEnum):
    """What a store call does. The numbers are part of the script's protocol."""

    PEEK = 0  # say what HIT would say
    HIT = 1  # charge all the counters, or none
    LOOK = 2  # say what each counter has left
    REFUSE = 3  # the request is denied elsewhere: spend nothing, but start the penalties due
    SETTLE = 4  # change what a HIT took to the charge's `final` cost
    RESET = 5  # forget the counters
    FORCE = 6  # charge each counter, even past its limit
    RESTORE = 7  # raise each quota to its charge's `balance`


@dataclass(frozen=True, slots=True, eq=False)
class Limit:
    """One counter of one policy, compiled."""

    algorithm: Algorithm
    quota: int
    window: int
    capacity: int  # the most that can be spent at once: the quota, or a bucket's burst
    buckets: int = 0
    counter: str = ""  # with a subject, this identifies the counter
    label: str = ""  # the name that clients see
    slots: bool = False  # it counts requests in flight, each as a hit that is given back
    pending: bool = False  # it counts the cost that the rates after it may yet give back
    steps: tuple[int, ...] = ()  # the lengths of a penalty that escalates; `window` is the first
    policy: str = ""  # the policy's name
    on_store_error: str | None = None  # the policy's own choice
    refundable: bool = False  # the policy gives charges back, so a denial can end at any moment
    thresholds: tuple[float, ...] = ()  # the shares of a quota at which a signal is sent
    takes_credit: bool = True  # False for a quota that is not its policy's longest
    overage: int = 0  # how far use may go past the quota and its credit
    raised_by: int = 0  # the part of a quota that an override adds, which covers no earlier use
    # These follow from the rest. Every request reads them several times.
    is_lease: bool = field(init=False)  # its charges are always given back, and renewed until then
    is_rate: bool = field(init=False)
    is_quota: bool = field(init=False)
    is_window: bool = field(init=False)  # a rate that is not a quota

    def __post_init__(self) -> None:
        lease, derive = self.slots or self.pending, object.__setattr__
        derive(self, "is_lease", lease)
        derive(self, "is_rate", not lease and self.algorithm is not Algorithm.PENALTY)
        derive(self, "is_quota", self.algorithm is Algorithm.CALENDAR)
        derive(self, "is_window", self.is_rate and not self.is_quota)

    @property
    def rate(self) -> str:
        """The limit as the audit and reports name it, such as "100/min"."""
        return f"{self.quota} at once" if self.slots else str(Rate(self.quota, self.window))


class Balance(NamedTuple):
    """Where a quota stands in one period."""

    used: int = 0
    granted: int = 0  # the period's credit, whether or not it is spent
    generation: int = 0  # how many times it has been reset
    returned: int = 0  # what was taken off `used` after it had gone on the bill
    withdrawn: int = 0  # what was taken off `granted`: revoked, or spent in other periods
    past_plan: int = 0  # the part of `used` that the plan did not cover

    @property
    def covered(self) -> int:
        """The use that a plan has covered, which stays covered under a lower plan."""
        return self.used - self.past_plan

    def under(self, limit: Limit) -> "Balance":
        """The balance as a limit sees it.

        A shorter quota ignores the credit that it holds for the day that it becomes the longest.
        """
        return self if limit.takes_credit else self._replace(granted=0, withdrawn=0)

    def left(self, capacity: int) -> int:
        """What a plan of this size and the credit have left. Negative in overage or overdraft."""
        return max(capacity - self.used, -self.past_plan) + self.granted

    def after(self, cost: int, limit: Limit) -> "Balance":
        """The balance once the limit has been charged, or with a negative cost repaid."""
        used, granted, generation, returned, withdrawn, past_plan = self
        covers = max(limit.capacity, used - past_plan)
        used = max(0, min(used + cost, CEILING))
        kept = min(past_plan, used - limit.capacity + limit.raised_by) if limit.raised_by else 0
        return Balance(used, granted, generation, returned, withdrawn, max(used - covers, kept, 0))


_NO_ENDS, _NOTHING_USED = Ends(), Balance()


@dataclass(slots=True, unsafe_hash=True)
class Charge(Record):
    """One counter's part in a store call."""

    subject: str
    limit: Limit
    cost: int = 1
    group: int = 0  # a policy's charges share a group, and are all made or none
    soft: bool = False  # when over, this holds back only its own group
    ends: Ends = _NO_ENDS  # for a quota: the periods around now
    receipt: int = 0  # for SETTLE: the reading's
    final: int = 0  # for SETTLE: the true cost
    # For a quota: what the ledger knows of the period from `ends.start`. With None, a store that
    # does not hold the quota answers `unknown`.
    balance: Balance | None = _NOTHING_USED

    @property
    def key(self) -> str:
        # Redis Cluster and the shard clients place a key by what stands between its braces.
        return f"{{{self.subject}}}{self.limit.counter}"


@dataclass(slots=True)
class Reading(Record):
    """One counter after a store call."""

    over: int  # 1 if this counter refused the charge
    remaining: int
    reset: int
    retry_at: int  # the first moment at which the same charge would pass (again)
    receipt: int  # what SETTLE needs to find this charge; 0 unless it was admitted and made
    refill_at: int = 0  # the first moment at which `remaining` grows
    only_pending: bool = False  # it is over only by charges that are pending
    used: int = 0  # of a rate; an overdraft takes it past the limit
    balance: Balance | None = None  # of a quota
    unknown: bool = False  # a quota that must be restored from the ledger before it is judged
    outline: Outline = ()  # of a sliding rate that is more than half used, before this charge


Answer = tuple[int, list[Reading]]  # the store's time, and a reading for each charge
