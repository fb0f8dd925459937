"""The policies that decorators and throttle classes declare, while their views exist."""

import gc
import itertools
import threading
import weakref

from django_throttlekit.errors import ConfigError
from django_throttlekit.policies.policy import Policy

_by_name: dict[str, weakref.WeakSet[Policy]] = {}
_lock = threading.RLock()


def declared(name: str | None = None) -> list[Policy]:
    with _lock:
        sets = _by_name.values() if name is None else [_by_name.get(name, weakref.WeakSet())]
        return [policy for same in sets for policy in sorted(same, key=repr)]


def declare(policy: Policy) -> Policy:
    with _lock:
        _by_name.setdefault(policy.name, weakref.WeakSet()).add(policy)
    return policy


def free_name(stem: str) -> str:
    """`stem`, or if that is taken, stem#2, stem#3..."""
    names = itertools.chain([stem], (f"{stem}#{n}" for n in itertools.count(2)))
    return next(name for name in names if not declared(name))


def declare_shared(policy: Policy) -> Policy:
    """Declare a policy whose counters others of its name may share."""
    for last_try in False, True:
        try:
            for other in declared(policy.name):
                check_agree(policy, other)
            break
        except ConfigError:
            if last_try:
                raise
        other = policy
        gc.collect()  # the other view may be gone, as one that a finished test defined is
    return declare(policy)


def check_agree(policy: Policy, other: Policy) -> None:
    theirs = {limit.counter: limit for limit in other.limits}
    for limit in policy.limits:
        their = theirs.get(limit.counter, limit)
        if (limit.quota, limit.capacity, limit.buckets) != (
            their.quota,
            their.capacity,
            their.buckets,
        ):
            reason = (
                f"{other.where} gives the same counter another limit "
                f"({other.options.get('rate')!r}). Give them one limit, or different groups."
            )
            raise ConfigError("E008", f"{policy.where}['rate']", policy.options.get("rate"), reason)
