"""What operators do with quotas: list, grant, revoke, reset and erase.

Subjects are given as text, as the ledger shows them. What cannot be done raises a ValueError.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from django.db.models import Q, QuerySet
from django.utils.translation import gettext as _

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.types import Charge
from django_throttlekit.engine import counters
from django_throttlekit.engine.caller import Identity
from django_throttlekit.engine.outcome import Applied
from django_throttlekit.engine.plan import charge
from django_throttlekit.errors import unknown
from django_throttlekit.models.ledger import QuotaGrant, QuotaNotice, QuotaUsage
from django_throttlekit.policies import inventory, subjects, tenants
from django_throttlekit.policies.addresses import parse_network
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.policies.policy import Policy
from django_throttlekit.quotas import rows
from django_throttlekit.runtime.lifetime import ready_runtime
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.support import client_usage, targets
from django_throttlekit.support.names import instances_of
from django_throttlekit.support.synthetic_request import SyntheticCaller

FIELDS = (
    *("starts_at", "ends_at", "policy", "subject", "name"),
    *("rate", "limit", "granted", "used", "remaining", "overage"),
)
_NAMES_AT_ONCE = 500


class GrantStatus(NamedTuple):
    grant: QuotaGrant  # with `amount`, `reference`, `lasting`, `revoked` and `ends_at`
    left: int  # what is neither spent, revoked nor lapsed


def periods(subject: str | Iterable[str] | None = None, policy: str = "") -> QuerySet[QuotaUsage]:
    """The present and past periods of a subject, of several or of all, the newest first."""
    found = QuotaUsage.objects.filter(_whose(subject, policy))
    return found.order_by("-starts_at", "policy", "subject", "pk")


def _whose(subject: str | Iterable[str] | None, policy: str) -> Q:
    wanted = Q(policy=policy) if policy else Q()
    if subject is not None:
        wanted &= Q(subject__in=[subject] if isinstance(subject, str) else subject)
    return wanted


def present(subject: str | Iterable[str] | None = None, policy: str = "") -> QuerySet[QuotaUsage]:
    now = moment(clock.now())
    return periods(subject, policy).filter(starts_at__lte=now, ends_at__gt=now)


def nearest(count: int) -> list[QuotaUsage]:
    """The present periods with the largest share used, each with its limit as it is now.

    A row has the limit of its latest charge, which an upgrade may have changed since.
    """
    runtime, found = ready_runtime(), []
    fullest = list(present().filter(share__gt=0).order_by("-share")[: 2 * count])
    in_force = inventory.in_force(runtime.loader.snapshot)
    instances = instances_of(row.subject for row in fullest)
    for row in fullest:
        named = [policy for policy in in_force if policy.name == row.policy]
        # With no TIER setting, code may have passed the tier, and then only the row knows it.
        if len(named) == 1 and (runtime.config.tier or not named[0].tiers):
            limits = _present_limits(runtime, named[0], row, instances.get(row.subject))
            if not limits:
                continue
            row.limit = limits.get(rows.charge_of(row).limit.counter, row.limit)
            row.share = rows.share_of(row)
        found.append(row)
    return sorted(found, key=lambda row: -row.share)[:count]


def _present_limits(
    runtime: Runtime, policy: Policy, row: QuotaUsage, instance: object
) -> dict[str, int]:
    """The size of each quota that the policy now gives the row's subject, by counter."""
    user = instance if row.subject.startswith("user:") else None
    lookup = client_usage.Lookup(policy, row.subject, user, instance, periods=[row])
    limits = [counter.charge.limit for counter in client_usage.counters_of(runtime, lookup)]
    return {limit.counter: limit.capacity for limit in limits if limit.is_quota}


def records(found: QuerySet[QuotaUsage]) -> Iterator[dict[str, object]]:
    """The `FIELDS` of each row. `name` is that of the subject's user or model instance."""
    coming = found.iterator()
    while batch := list(islice(coming, _NAMES_AT_ONCE)):
        named = instances_of(row.subject for row in batch)
        # A period that a new billing date has replaced does not know what was spent since.
        if with_credit := [row for row in batch if row.granted and row.takes_credit]:
            accounts = rows.accounts_at(found, [*map(rows.row_key_of, with_credit)])
            for row in with_credit:
                rows.offered(row, accounts)
        for row in batch:
            name = str(named.get(row.subject, ""))
            yield {field: name if field == "name" else getattr(row, field) for field in FIELDS}


def subjects_of(user: object, policy: str = "") -> set[str]:
    """The subjects that the callable keys of policies with quotas make of a user."""
    runtime = ready_runtime()
    return {
        who.subject
        for found in inventory.in_force(runtime.loader.snapshot)
        if policy in ("", found.name) and any(key.hook for key in found.keys)
        if periods(policy=found.name).exists() and (who := _counted_as(runtime, found, user))
    }


def grant(
    subject: str,
    policy: str,
    amount: int,
    reference: str | None = None,
    *,
    lasting: bool = False,
    value: object = None,
    exact: bool = False,
) -> QuotaUsage | None:
    """Add to the policy's longest quota, and give its row as it will be. None for a repeat.

    `value` is the key's value, for a `plan` to be asked about a subject that is a digest. A user
    stands for whatever the policy's key makes of them, unless the subject is `exact`.
    """
    runtime, quotas = ready_runtime(), []
    for found in _policies(runtime, policy):
        who = _whom(runtime, found, subject, value, exact)
        _check_is_counted(found, who.subject, value)
        quotas += _quotas(runtime, found, who.subject, who.values)
    if not (longest := _longest(quotas)):
        reason = _("The policy %(policy)r has no quota that is known to apply to %(subject)s.")
        raise ValueError(reason % {"policy": policy, "subject": subject})
    return counters.add_to(runtime, longest, amount, reference, lasting)


def grants(subject: str | Iterable[str], policy: str = "") -> list[GrantStatus]:
    """The grants of a subject or of several, each with what is left of it, the newest first."""
    runtime, left = ready_runtime(), {}
    made = list(QuotaGrant.objects.filter(_whose(subject, policy)).order_by("-pk"))
    for name, whose in {(each.policy, each.subject) for each in made}:
        left.update(runtime.ledger.unspent(name, whose, _drawing_on(runtime, name, whose)))
    return [GrantStatus(each, left.get(each.pk, 0)) for each in made]


def unspent(subject: str | Iterable[str], policy: str = "") -> int:
    """The credit that a subject or several have left, under one policy or all."""
    return sum(status.left for status in grants(subject, policy))


def find_grant(
    subject: str, policy: str, reference: str, *, value: object = None, exact: bool = False
) -> QuotaGrant:
    """The grant that `grant` made with these arguments."""
    runtime = ready_runtime()
    who = _whom(runtime, _policies(runtime, policy)[0], subject, value, exact)
    return counters.find_grant(policy, who.subject, reference)


def revoke(made: QuotaGrant) -> int:
    """Take back what is unspent of a grant, and give that number."""
    runtime = ready_runtime()
    return runtime.ledger.revoke(made, _drawing_on(runtime, made.policy, made.subject))


def reset(subject: str, policy: str = "") -> bool | None:
    """Forget what counts against the subject's quotas, whatever its billing date. The bill stays.

    Says whether there was anything to forget, or gives None if the reset could not be made.
    """
    runtime = ready_runtime()
    used = present(subject, policy).filter(used_since_reset__gt=0)
    spent = [rows.charge_of(row) for row in used if not _keeps_overage(runtime, row, policy)]
    listed = {(quota.key, quota.ends.start) for quota in spent}
    for found in inventory.in_force(runtime.loader.snapshot):
        # The store may hold use that the ledger has yet to hear of. A plan is left alone, since
        # it may be meant for another kind of subject.
        if policy in ("", found.name) and not found.plan:
            for quota in _quotas(runtime, found, subject):
                if (quota.key, quota.ends.start) not in listed and _is_used(runtime, quota):
                    spent.append(quota)
    # One at a time, because a store call takes only one period of a counter.
    done = [runtime.ledger.reset([quota]) for quota in spent]
    return bool(spent) if all(done) else None


def including(subject: str) -> set[str]:
    """The subjects in the ledger that are this one, or have it as a part."""
    named = Q(subject__contains=subject)
    if "+tenant:" not in subject:
        named &= ~Q(subject__contains="+tenant:")  # a tenant's user:7 is somebody else
    # The query also lets through user:42 for user:4 and, on SQLite, another case.
    return {
        name
        for table in (QuotaUsage.objects, QuotaGrant.objects)
        for name in table.filter(named).values_list("subject", flat=True)
        if f"+{subject}+" in f"+{name}+"
    }


def erase(subject: str) -> int:
    """Delete the rows and grants of a subject, and of longer ones that it is a part of.

    The store forgets those quotas too. Gives the number of rows.
    """
    whole = including(subject)
    held = [rows.charge_of(row) for row in present(whole)]
    for table in QuotaGrant.objects, QuotaNotice.objects:
        table.filter(subject__in=whole).delete()
    deleted = periods(whole).delete()[0]
    ready_runtime().stores.reset(list({quota.key: quota for quota in held}.values()))
    return deleted


def _policies(runtime: Runtime, name: str) -> list[Policy]:
    in_force = inventory.in_force(runtime.loader.snapshot)
    if not (found := [policy for policy in in_force if policy.name == name]):
        raise ValueError(unknown(name, [policy.name for policy in in_force]))
    return found


def _whom(runtime: Runtime, policy: Policy, subject: str, value: object, exact: bool) -> Identity:
    """Whom the policy counts for a subject that an operator has named."""
    who = Identity(subject, [] if value is None else [value])
    if not exact and any(key.hook for key in policy.keys):
        return _as_member(runtime, policy, subject) or who
    if value is not None and len(policy.keys) == 1:  # as this key spells the value
        return who._replace(subject=policy.keys[0].subject_of(value, runtime.addressing) or subject)
    return who


def _longest(quotas: Iterable[Charge]) -> Charge | None:
    return max(quotas, key=lambda quota: quota.ends.end - quota.ends.start, default=None)


def _drawing_on(runtime: Runtime, policy: str, subject: str) -> Charge | None:
    """The quota that spends a subject's credit now, if the policy gives it one."""
    with suppress(ValueError):
        named = _policies(runtime, policy)
        return _longest(quota for found in named for quota in _quotas(runtime, found, subject))
    return None


def _keeps_overage(runtime: Runtime, row: QuotaUsage, policy: str) -> bool:
    """A reset forgives overage only in the period in force, and under a named policy."""
    if not row.overage:
        return False
    quota, own = _drawing_on(runtime, policy, row.subject) if policy else None, rows.charge_of(row)
    return not quota or (quota.key, quota.ends.start) != (own.key, own.ends.start)


def _check_is_counted(policy: Policy, subject: str, value: object) -> None:
    """Refuse a grant to a subject that no request has, since it would be paid for and lost."""
    kinds, is_user = {key.kind for key in policy.keys}, subject.startswith("user:")
    routed = policy.paths or policy.views
    if kinds == {"user"} and isinstance(value, str) and targets.users(value):
        reason = _("The policy %r counts by user. Name the user as one, and not as a key's value.")
    elif is_user and all(key.spec.counts_by_value and not key.hook for key in policy.keys):
        reason = _("The policy %r counts by a key's value, and not by user. Name that value.")
    elif is_user and routed and kinds != {"user"} and "callable" not in kinds:
        reason = _("The policy %r counts by something other than the user alone. Name that.")
    elif kinds == {"ip"} and routed and value is not None:
        reason = _("The policy %r counts by address. Name an address, and not a key's value.")
    else:
        return
    if not periods(subject, policy.name).exists():  # code may give any policy any subject
        raise ValueError(reason % policy.name)


def _counted_as(runtime: Runtime, policy: Policy, user: object) -> Identity | None:
    """Whom a callable key makes of a user, such as their team. None if it needs more than that."""
    who = SyntheticCaller(runtime.addressing, user).identify(policy)
    return None if who.missing else who


def _as_member(runtime: Runtime, policy: Policy, subject: str) -> Identity | None:
    """Whom a grant to a user goes to. None if the subject is to be taken as it is."""
    if not (subject.startswith("user:") and (user := instances_of([subject]).get(subject))):
        return None
    who = _counted_as(runtime, policy, user)
    if not (who or periods(subject, policy.name).exists()):
        reason = _(
            "The key of %(policy)r does not tell whom %(user)s is counted as. Name that subject, "
            "as `throttlekit usage` shows it, with --subject."
        )
        raise ValueError(reason % {"policy": policy.name, "user": user})
    return who


def _quotas(
    runtime: Runtime, policy: Policy, subject: str, values: Sequence[object] = ()
) -> list[Charge]:
    """The quotas that a policy gives the subject now, as far as that is known with no request."""
    plain = subject.removesuffix(f"+{tenants.current(runtime.config.cache)}")
    if not values and (policy.plan or policy.tiers):
        values = _values(policy, plain)
    needs_request = isinstance(policy.rate, Hook) or bool(policy.tiers and runtime.config.tier)
    if not (needs_request or (policy.plan and not values)):
        user = next(filter(subjects.of_user, values), None)
        caller = SyntheticCaller.counted_as(runtime.addressing, plain, user, values)
        caller.cost = 0
        return counters.quotas(runtime, caller, Binding(policy))
    # The latest charge did have a request. After a change of billing date, it made the last row.
    latest = {row.counter: row for row in present(subject, policy.name).order_by("pk")}
    if latest:
        return [rows.charge_of(row) for row in latest.values()]
    # A counter's name does not depend on its number, so any tier's limit finds it.
    limits = {x.counter: x for tier in (*policy.tiers.values(), policy.limits) for x in tier}
    applied = Applied(Binding(policy), policy, subject, (), 0)
    return [charge(applied, limit) for limit in limits.values() if limit.is_quota]


def _values(policy: Policy, subject: str) -> list[object]:
    """The values of a subject's key, or none if any part of it cannot be turned back."""
    parts = subject.split("+")
    known: dict[str, object] = {subjects.GLOBAL: None, **instances_of(parts)}
    for key, part in zip(policy.keys, parts, strict=False):
        if key.kind == "ip" and part.startswith("ip:"):  # else it stands in for a missing value
            with suppress(ValueError):
                known[part] = parse_network(part[3:]).network_address
    return [known[part] for part in parts] if known.keys() >= set(parts) else []


def _is_used(runtime: Runtime, quota: Charge) -> bool:
    [statuses] = counters.read(runtime, [[quota]])
    return any(status.reading.used for status in statuses)
