"""Resetting a client's counters, from the admin or the command."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain, permutations, product

from django.utils.translation import gettext_lazy

from django_throttlekit.audit import denial_search
from django_throttlekit.core.rates import parse_rates
from django_throttlekit.core.types import Algorithm, Charge, Limit
from django_throttlekit.engine.counters import read
from django_throttlekit.engine.outcome import LimitStatus
from django_throttlekit.logins import operations as logins
from django_throttlekit.models import Denial, Override
from django_throttlekit.policies import inventory, subjects
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.stores.base import PROBE, batches
from django_throttlekit.support.targets import Target, widening

STORE_DOWN = gettext_lazy(
    "The store is down, so only this host's count was reset. Do it again later."
)
_FEW = 20  # for more subjects than this, only the quotas that are in the ledger are reset


def reset(pairs: Iterable[tuple[str, str]], policy: str | None = None) -> list[str] | None:
    """Forget counters. Each pair is a subject, and the counters that a denial of it names.

    Gives the subjects that had anything to forget, or None if the store is down.
    """
    runtime, named = current_runtime(), defaultdict[str, set[str]](set)
    for subject, counters in pairs:
        named[subject].update(counters.split())
    limits = _known_limits(runtime, policy)
    windows = [limit for limit in limits.values() if not limit.is_quota]
    done, spent = True, set()
    # Asking the store about a quota is slow, and adds only the last seconds to the ledger.
    with_quotas = set(named)
    if len(named) > _FEW:
        with_quotas &= set(quotas.present(named).values_list("subject", flat=True))
    for subject, its_counters in named.items():
        had_quota = subject in with_quotas and quotas.reset(subject, policy or "")
        done &= had_quota is not None
        charges = [Charge(subject, limit) for limit in windows]
        # A callable gave these rates in another process, so only the denial knows of them.
        unknown = [Charge(subject, replace(PROBE, counter=c)) for c in its_counters - limits.keys()]
        statuses = chain.from_iterable(read(runtime, ([each] for each in charges)))
        if had_quota or unknown or any(map(_in_use, statuses)):
            spent.add(subject)
        for batch in batches(charges):
            done &= runtime.stores.reset(batch)
        if unknown:
            done &= runtime.stores.reset(unknown)
    done &= logins.free(named, policy)
    return sorted(spent) if done else None


def reset_clients(
    clients: list[list[Target]], policy: str | None = None, also: Iterable[str] = ()
) -> list[str] | None:
    """Reset subjects, their combinations, and the longer or narrower ones that were denied."""
    names = [{name for target in client for name in target if name} for client in clients]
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
    return reset([*((subject, "") for subject in (*combined, *also)), *theirs], policy)


def _known_limits(runtime: Runtime, policy: str | None) -> dict[str, Limit]:
    """The limits of every tier, and of every rate that an override gives, by counter."""
    limits: dict[str, Limit] = {}
    rates = set(Override.objects.live().filter(action="rate").values_list("rate", flat=True))
    for known in inventory.in_force(runtime.loader.load()):
        if policy in (None, known.name):
            for rate in rates:
                with suppress(ValueError):
                    known.limits_for(parse_rates(rate))
            limits.update((limit.counter, limit) for limit in known.known_limits())
    return limits


def _in_use(status: LimitStatus) -> bool:
    if status.charge.limit.algorithm is Algorithm.PENALTY:
        return bool(status.reading.over)
    return status.reading.used > 0
