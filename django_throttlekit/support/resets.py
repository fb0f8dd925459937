"""Resetting a client's counters, from the admin or the command."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain, permutations, product

from django.utils.translation import gettext_lazy

from django_throttlekit.audit import denial_search
from django_throttlekit.core.rates import is_period, parse_rates
from django_throttlekit.core.types import Algorithm, Charge, Limit
from django_throttlekit.engine.counters import read
from django_throttlekit.engine.outcome import LimitStatus
from django_throttlekit.logins import operations as logins
from django_throttlekit.models import Denial, Override
from django_throttlekit.policies import inventory, subjects
from django_throttlekit.policies.policy import Policy
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores.base import PROBE, batches
from django_throttlekit.support.client_usage import limits_at
from django_throttlekit.support.targets import Target, subjects_in, widening

STORE_DOWN = gettext_lazy(
    "The store is down, so only this host's count was reset. Do it again later."
)
_FEW = 20  # for more subjects than this, only the quotas that are in the ledger are reset


def reset_clients(
    clients: list[list[Target]],
    policy: str | None = None,
    also: Iterable[str] = (),
    *,
    with_quotas: bool,
) -> list[str] | None:
    """Reset subjects, their combinations, and the longer or narrower ones that were denied.

    Gives the subjects that had anything to forget, or None if the store is down.
    """
    names = [subjects_in(client) for client in clients]
    combined = [
        subjects.join(parts)
        for length in range(1, len(names) + 1)
        for order in permutations(names, length)
        for parts in product(*order)
    ]
    every = set().union(*names)
    rows = Denial.objects.filter(denial_search.about_any(t for client in clients for t in client))
    rows = rows.filter(policy=policy) if policy else rows
    denied = rows.values_list("subject", "counters").distinct()
    theirs = [pair for pair in denied if every.intersection(widening(pair[0]))]
    named = _by_subject([*((subject, "") for subject in (*combined, *also)), *theirs])
    windows = _forget(named, policy, _known_limits(policy))
    given_back = reset_quotas(named, policy or "") if with_quotas else []
    return None if windows is None or given_back is None else sorted({*windows, *given_back})


def reset_limit(pairs: Iterable[tuple[str, str]], policy: str, rate: str) -> list[str] | None:
    """Reset the window or slots that `rate` names, with the policy's shorter windows and penalty.

    Each pair is a subject, and the counters that a denial of it names. The result is as above.
    """
    named, windows = _by_subject(pairs), [x.window for x in _limits_of(policy, rate) if x.is_rate]
    if not (limits := _known_limits(policy)):  # code makes the policy as it runs
        return _forget(named, policy, [])
    if windows:
        limits = [x for x in limits if not x.slots and (not x.is_rate or x.window <= max(windows))]
    else:
        limits = [x for x in limits if x.slots]
    return _forget({subject: set() for subject in named}, policy, limits)


def reset_quotas(named: Iterable[str], policy: str) -> list[str] | None:
    """Give back what subjects have used of their quotas. The result is as above."""
    # Asking the store about a quota is slow, and adds only the last seconds to the ledger.
    if len(named := set(named)) > _FEW:
        named = set(quotas.present(named).values_list("subject", flat=True))
    had_used = {subject: quotas.reset(subject, policy) for subject in sorted(named)}
    return None if None in had_used.values() else [s for s, used in had_used.items() if used]


def is_quota(policy: str, rate: str) -> bool:
    """Whether the limit that a denial names is a quota."""
    with suppress(ValueError):
        if is_period(parse_rates(rate)[0].window):
            return True
    return any(limit.is_quota for limit in _limits_of(policy, rate))


def _by_subject(pairs: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    named = defaultdict[str, set[str]](set)
    for subject, counters in pairs:
        named[subject].update(counters.split())
    return named


def _forget(
    named: dict[str, set[str]], policy: str | None, limits: list[Limit]
) -> list[str] | None:
    """Reset each subject under these limits and in its named counters, but in no quota."""
    runtime, done, spent = current_runtime(), True, []
    known = {limit.counter for limit in limits}
    known.update(quotas.present(named).values_list("counter", flat=True))
    for subject, its_counters in named.items():
        charges = [Charge(subject, limit) for limit in limits if not limit.is_quota]
        # A callable gave these rates in another process, so only the denial knows of them.
        unknown = [Charge(subject, replace(PROBE, counter=c)) for c in its_counters - known]
        statuses = chain.from_iterable(read(runtime, ([each] for each in charges)))
        if unknown or any(map(_in_use, statuses)):
            spent.append(subject)
        for batch in batches(charges):
            done &= runtime.stores.reset(batch)
        if unknown:
            done &= runtime.stores.reset(unknown)
    done &= logins.free(named, policy)
    return spent if done else None


def _policies(name: str | None) -> list[Policy]:
    in_force = inventory.in_force(current_runtime().loader.load())
    return [policy for policy in in_force if name in (None, policy.name)]


def _limits_of(policy: str, rate: str) -> list[Limit]:
    return [limit for each in _policies(policy) for limit in limits_at(each, rate)]


def _known_limits(policy: str | None) -> list[Limit]:
    """A limit for each counter of every tier, and of every rate that an override gives."""
    limits: dict[str, Limit] = {}
    rates = set(Override.objects.live().filter(action="rate").values_list("rate", flat=True))
    for known in _policies(policy):
        rerated = [limit for rate in rates for limit in limits_at(known, rate)]
        limits.update((limit.counter, limit) for limit in (*rerated, *known.known_limits()))
    return list(limits.values())


def _in_use(status: LimitStatus) -> bool:
    if status.charge.limit.algorithm is Algorithm.PENALTY:
        return bool(status.reading.over)
    return status.reading.used > 0
