"""The values that pass from one stage to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from django_throttlekit.core.decision import UNLIMITED, Decision
from django_throttlekit.core.records import Record
from django_throttlekit.core.types import NEVER, Charge, Reading
from django_throttlekit.overrides.index import Rule
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.limits import Limits
from django_throttlekit.policies.policy import Policy
from django_throttlekit.quotas.plans import Plan
from django_throttlekit.stores.failover.failover import Result

# As the audit has them.
Kind = Literal["denied", "blocked", "shed", "invalid", "unavailable", "dry_run", "flagged"]


@dataclass(slots=True)
class Applied(Record):
    """A policy, worked out for one caller."""

    binding: Binding
    policy: Policy
    subject: str
    limits: Limits
    cost: int
    rule: Rule | None = None  # the override that applies
    plan: Plan | None = None  # what the policy's `plan` callable gave
    missing: bool = False  # its key had no value, so it counts by address
    untimed: bool = False  # it has `max_wait`, and nothing says how long the request has waited
    failed: bool = False  # the callable that gives its rates failed
    refused_as: Kind | None = None  # the request has waited too long, or its cost cannot be told
    ban: int = 0  # the length of its ban, if it has one and this subject may be banned

    def owns(self, charge: Charge) -> bool:
        return charge.limit in self.limits and charge.subject == self.subject

    @property
    def soft(self) -> bool:
        """Whether going over lets the request through all the same."""
        return self.policy.dry_run or not self.binding.block

    @property
    def let_through_as(self) -> Kind | None:
        """How a violation is recorded if the policy lets it through. None if it is enforced."""
        return "dry_run" if self.policy.dry_run else None if self.binding.block else "flagged"


@dataclass(slots=True)
class LimitStatus(Record):
    """A counter's part in a store call, and the store's answer."""

    charge: Charge
    reading: Reading
    now: int  # by the store's clock

    @property
    def wait(self) -> int:
        """The milliseconds until the same charge would pass, or NEVER."""
        retry_at = self.reading.retry_at
        return NEVER if retry_at >= NEVER else retry_at - self.now

    @property
    def capacity(self) -> int:
        """The limit that a client is told. A quota's includes its credit and its overage."""
        limit, balance = self.charge.limit, self.reading.balance
        return limit.capacity + balance.granted + limit.overage if balance else limit.capacity


@dataclass(slots=True)
class Violation(Record):
    """Why a request is refused or, under a dry run or `block=False`, would be."""

    kind: Kind
    subject: str
    decision: Decision
    applied: Applied | None = None  # None for a block where no policy applies
    rule: Rule | None = None  # the block
    over: tuple[LimitStatus, ...] = ()  # the limits, with the longest wait first
    banning: tuple[Applied, ...] = ()  # the policies that ban their subjects for it

    @property
    def refuses(self) -> bool:
        return self.kind not in ("dry_run", "flagged")

    @property
    def message(self) -> str:
        """The policy's own words for a client that is over its limit or is shed, if it has any."""
        if self.applied and self.kind in ("denied", "shed"):
            return str(self.applied.policy.parsed["message"] or "")
        return ""


@dataclass(slots=True)
class Planned(Record):
    """What one entry point is going to ask of the store."""

    applied: list[Applied]
    charges: list[Charge]
    violations: tuple[Violation, ...] = ()  # those that need no store to tell, such as blocks
    deferred: tuple[Binding, ...] = ()  # those that must wait until the view has authenticated
    needs_room: bool = False  # a charge of nothing is refused by a limit that is used up

    @property
    def refused(self) -> bool:
        return any(violation.refuses for violation in self.violations)


def uncounted(planned: Planned, result: Result) -> tuple[Charge, ...]:
    """The quota charges that passed unjudged because the store was down. They are still billed."""
    counted = {charge.key for charge in result.charges}
    return tuple(c for c in planned.charges if c.limit.is_quota and c.key not in counted)


@dataclass(slots=True)
class Outcome(Record):
    """How one entry point decided. The first six fields cover its request's earlier ones too."""

    decision: Decision
    applied: Sequence[Applied]
    statuses: Sequence[LimitStatus]  # as the store gave them
    shown: Sequence[LimitStatus]  # as people see them
    flagged: Decision | None  # a denial that `block=False` let through
    uncounted: tuple[Charge, ...]
    refusal: Violation | None
    violations: tuple[Violation, ...]  # the refusal or, with none, those that let it pass
    planned: Planned
    result: Result


NOTHING_PLANNED, NOT_ASKED = Planned([], []), Result(0)
NO_OUTCOME = Outcome(UNLIMITED, (), (), (), None, (), None, (), NOTHING_PLANNED, NOT_ASKED)


class RateLimited(Exception):
    """`limiter.reserve` was refused. Raised in a view, it becomes the usual 429."""

    def __init__(self, decision: Decision, outcome: Outcome | None = None) -> None:
        super().__init__(decision)
        self.decision = decision
        refusal = Violation("denied", "", decision)
        self.outcome = outcome or NO_OUTCOME._replace(decision=decision, refusal=refusal)

    def __str__(self) -> str:
        wait = self.decision.retry_after
        advice = "No wait would help." if wait is None else f"Retry in {wait:g} s."
        return f"The policy {self.decision.policy!r} refuses this. {advice}"

    def __reduce__(self) -> tuple[type, tuple[Decision]]:
        """Task queues pickle exceptions, and an outcome holds connections."""
        return type(self), (self.decision,)
