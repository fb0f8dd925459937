"""The answers that a project's code sees: a decision, and what has been used of a rate."""

from dataclasses import dataclass


@dataclass(frozen=True, init=False)
class Decision:
    """Whether a request may pass. It is true if so.

    Of several limits it reports the longest wait when denied, else the least remaining.
    `limit`, `remaining` and `reset_at` are None when no counter was consulted.
    """

    allowed: bool
    limit: int | None
    remaining: int | None
    reset_at: float | None  # epoch seconds
    retry_after: float | None  # seconds; None when no wait would help
    policy: str | None

    def __init__(
        self,
        allowed: bool,
        limit: int | None = None,
        remaining: int | None = None,
        reset_at: float | None = None,
        retry_after: float | None = 0,
        policy: str | None = None,
    ) -> None:
        # The constructor that a frozen dataclass generates takes three times as long.
        own = self.__dict__
        own["allowed"], own["limit"], own["remaining"] = allowed, limit, remaining
        own["reset_at"], own["retry_after"], own["policy"] = reset_at, retry_after, policy

    def __bool__(self) -> bool:
        return self.allowed


UNLIMITED = Decision(True)


@dataclass(frozen=True, slots=True)
class Usage:
    """Where a subject stands against one rate.

    `limit` and `remaining` include the period's credit, and not the overage that a plan allows.
    """

    rate: str
    limit: int
    used: int
    remaining: int
    reset_at: float  # epoch seconds
    credit: int = 0  # what is unspent of the grants
    overage: int = 0  # the part of `used` that went past the plan and the credit
