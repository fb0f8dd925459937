"""Names of the policies on views: automatic ones are unique, and shared ones must agree."""

import itertools
import re
import weakref
from collections.abc import Iterable

from django_throttlekit.core.forks import ForkSafeLock
from django_throttlekit.errors import ConfigError
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.policy import MAX_NAME, Policy, Registry, in_code


class Claim(str):
    """An automatic name. It stays taken for as long as this object is alive."""


_claims: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()
_shared = Registry()
_lock = ForkSafeLock()


def claim(path: str) -> Claim:
    """A view's dotted path or, if that is taken, path#2, path#3 and so on.

    The name is part of a counter's identity, so how it is chosen must not change.
    """
    stem = path[-(MAX_NAME - 8) :]
    names = itertools.chain([stem], (f"{stem}#{n}" for n in itertools.count(2)))
    with _lock:
        name = next(name for name in names if name not in _claims and not _shared.named(name))
        claimed = _claims[name] = Claim(name)
    return claimed


def share(policy: Policy) -> Policy:
    """Declare a policy whose counters other views, which give the same name, may share."""
    for other in _shared.named(policy.name):
        check_agree(policy, other)
    for registry in _shared, in_code:
        registry.add(policy.name, policy)
    return policy


def bindings_for(policies: Iterable[Policy | str], where: str) -> tuple[Binding, ...]:
    """The bindings of an entry point that is given policies, or their names, as arguments."""
    bindings = []
    for policy in policies:
        if not isinstance(policy, Policy | str):
            reason = "Give each policy, or its name, as an argument of its own."
            raise ConfigError("E004", where, policy, reason)
        if isinstance(policy, str) and re.match(r"\s*\d[\d,]*\s*/", policy):
            reason = f'That is a rate. Give the name of a policy, or Policy("name", {policy!r}).'
            raise ConfigError("E004", where, policy, reason)
        bindings.append(Binding(policy.strip() if isinstance(policy, str) else share(policy)))
    return tuple(bindings)


def forget_shared() -> None:
    """Let later policies disagree with those so far. A test's views may outlive it as garbage."""
    _shared.clear()


def check_agree(policy: Policy, other: Policy) -> None:
    """Raise ConfigError if the two policies give one counter different limits."""
    theirs = {x.counter: (x.quota, x.capacity, x.buckets) for x in other.limits}
    for limit in policy.limits:
        own = limit.quota, limit.capacity, limit.buckets
        if theirs.get(limit.counter, own) != own:
            reason = (
                f"{other.where} gives the same counter another limit "
                f"({other.options.get('rate')!r}). Give them one limit, or different groups."
            )
            raise ConfigError("E008", f"{policy.where}['rate']", policy.options.get("rate"), reason)
