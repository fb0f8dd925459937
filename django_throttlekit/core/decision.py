"""The answer that users see."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decision:
    """Whether a request may pass. It is true if so.

    Of several limits it reports the longest wait when denied, else the least remaining.
    `limit`, `remaining` and `reset_at` are None when no counter was consulted.
    """

    allowed: bool
    limit: int | None = None
    remaining: int | None = None
    reset_at: float | None = None  # epoch seconds
    retry_after: float | None = 0  # seconds; None when no wait would help
    policy: str | None = None

    def __bool__(self) -> bool:
        return self.allowed


def decided(**fields: object) -> Decision:
    """`Decision(**fields)` with every field given, in a quarter of a frozen constructor's time."""
    decision = object.__new__(Decision)
    object.__setattr__(decision, "__dict__", fields)
    return decision


UNLIMITED = Decision(True)
