"""A binding is a policy as one entry point applies it. A snapshot compiles each set of them."""

from collections.abc import Iterable
from typing import NamedTuple

from django_throttlekit.overrides.index import OverrideIndex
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


class Bound:
    """One binding, with the policy that is in force for it."""

    def __init__(self, binding: Binding, policy: Policy, index: OverrideIndex | None) -> None:
        self.binding, self.policy, options = binding, policy, policy.parsed
        self.methods = policy.methods and {None, *policy.methods}  # None is a caller with no method
        self.cost = policy.cost if isinstance(policy.cost, int) else 0  # a callable is asked later
        # Whether its terms depend on the caller, even with no override.
        self.varies = bool(policy.hooks or policy.tiers or options["ban"] or options["max_wait"])
        self.names_user = bool(index and policy.name in index.policies_with_users)  # an override


class Compiled:
    """All that is known of an entry point's bindings before a request comes."""

    def __init__(
        self, found: Iterable[tuple[Binding, Policy | None]], index: OverrideIndex | None
    ) -> None:
        bound = [Bound(b, policy, index) for b, policy in found if policy and (b.counts or index)]
        if index and index.names_users:
            # A user's overrides apply once the user is loaded, so the policies that load them lead.
            bound.sort(
                key=lambda b: (not b.policy.needs_user, not b.names_user, not b.policy.hooks)
            )
        self.bound = bound
        self.shares_counters = len({b.policy.name for b in bound}) < len(bound)

        blocks_users = bool(index and index.blocks_users)
        self.has_work = bool(bound or blocks_users or (index and index.blocks_everywhere))
        # Whether planning may query the database or read a body: for a request, and for any caller.
        self.reads_request = blocks_users or any(
            b.policy.needs_thread or b.names_user for b in bound
        )
        self.always_queries = blocks_users or any(b.policy.plan for b in bound)
