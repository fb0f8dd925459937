"""A policy as one entry point applies it."""

from typing import NamedTuple

from django_throttlekit.policies.policy import Policy


class Changes(dict[str, object]):
    """Options that differ from a named policy's. A binding is hashed, and a value may be a list."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


class Binding(NamedTuple):
    policy: Policy | str  # a name is looked up in each snapshot
    block: bool = True  # if False, going over only flags the request
    changes: Changes | None = None
    by_decorator: bool = False  # so DENIED_VIEW answers its denials, also inside DRF
    counts: bool = True  # if False, only the policy's blocks apply

    @property
    def name(self) -> str:
        return self.policy if isinstance(self.policy, str) else self.policy.name
