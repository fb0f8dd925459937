"""Finding, checking and saving overrides."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.utils.translation import gettext as _

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import parse_rates
from django_throttlekit.models import Denial, Override
from django_throttlekit.overrides.index import ANY_POLICY, RATE
from django_throttlekit.policies import inventory
from django_throttlekit.policies.addresses import Network
from django_throttlekit.policies.editing.listing import name_among, stored_snapshot
from django_throttlekit.runtime.edit_lock import edit_lock
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import targets
from django_throttlekit.support.names import instances_of
from django_throttlekit.support.targets import Target, network_in, subjects_in, widening


class Saved(NamedTuple):
    override: Override
    created: bool  # False if an equal override existed, which now has the later of the two ends


def naming(found: Iterable[Target]) -> Q:
    """The overrides whose subject or alias is that of one of these targets."""
    names = subjects_in(found)
    return Q(subject__in=names) | Q(alias__in=names)


def covering(found: Iterable[Target]) -> QuerySet[Override]:
    """The overrides, live or not, on these targets or on a network that holds one."""
    names = {wider for name in subjects_in(found) for wider in widening(name)}
    typed = [name for name in names if name.startswith("field:")]
    return Override.objects.filter(Q(subject__in=names) | Q(alias__in=typed))


def search(text: str) -> Q:
    """The overrides that touch whoever the text names."""
    found = targets.meanings(text)
    query, as_part = Q(pk__in=covering(found).values("pk")), Q(pk__in=[])
    for name in subjects_in(found):
        as_part |= Q(subject__startswith=f"{name}+") | Q(subject__endswith=f"+{name}")
        as_part |= Q(subject__contains=f"+{name}+")
        if (network := network_in(name)) and network.num_addresses > 1:
            query |= Q(subject__in=_within(network))
    # Few subjects have several parts, so one test spares most rows all the others.
    return query | Q(subject__contains="+") & as_part


def _within(network: Network) -> list[str]:
    """The subjects of overrides on addresses and narrower networks inside this one."""
    mark, bits = (".", 8) if network.version == 4 else (":", 16)
    # Groups from "::" on may be written in other ways, so they cannot narrow the query.
    groups = str(network.network_address).partition("::")[0].split(mark)
    start = "ip:" + mark.join(groups[: network.prefixlen // bits])
    rows = Override.objects.filter(subject__startswith=start).values_list("subject", flat=True)
    return [s for s in rows if (inner := network_in(s)) and inner.network_address in network]


def policy_name(text: str) -> str:
    """The name of a policy that exists, or has denied, however its letters were typed."""
    if not (text := text.strip()):
        return ""
    names = {*current_runtime().loader.load().named, *(p.name for p in inventory.in_code())}
    return text if Denial.objects.filter(policy=text).exists() else name_among(names, text)


def showable(end: datetime) -> datetime:
    """Bring an end on the last day of the year 9999 forward, so that every zone can show it."""
    if settings.USE_TZ:
        return min(end, datetime(9999, 12, 31, 9, 59, tzinfo=UTC))
    return min(end, datetime(9999, 12, 30))


def _is_nobody(subject: str) -> bool:
    """Whether a subject names a user or an instance that does not exist."""
    kind = subject.partition(":")[0]
    known = kind == "user" or kind in {model._meta.label_lower for model in apps.get_models()}
    if not known or "+" in subject or instances_of([subject]):
        return False
    return not Denial.objects.filter(subject=subject).exists()  # a token's user may have no row


def validate(override: Override, before: Override | None = None) -> None:
    """Tidy an override, or raise all that is wrong. Values kept from `before` are not checked."""
    errors, before = {}, before or Override()
    if override.subject != before.subject and _is_nobody(override.subject):
        errors["subject"] = _("%s does not exist. Check the ID.") % override.subject
    if override.expires_at and override.expires_at != before.expires_at:
        override.expires_at = showable(override.expires_at)
        if override.expires_at <= moment(clock.now() - 1000):
            errors["expires_at"] = _("That is in the past.")
    if override.policy.strip() == ANY_POLICY:  # as a denial has it
        override.policy = ""
    try:
        if override.policy != before.policy:
            override.policy = policy_name(override.policy)
    except ValueError as error:
        errors["policy"] = str(error)
    try:
        _check_rate(override)
    except ValueError as error:
        errors["rate"] = str(error)
    if errors:
        raise ValidationError(errors)


def _check_rate(override: Override) -> None:
    if override.action == RATE:
        rates = parse_rates(override.rate)
        for policy in inventory.in_force(stored_snapshot()):
            if policy.name == override.policy:
                policy.limits_for(rates)
    elif override.rate:
        raise ValueError(_('A rate goes with the action "Give another rate".'))


def put(target: Target, action: str, length: int | None, **fields: str) -> Saved:
    """Check and add an override for `length` ms, or for good. Raises ValidationError, by field."""
    end = moment(clock.now() + length) if length else None
    new = Override(**target._asdict(), action=action, expires_at=end, **fields)
    validate(new)
    return add(new)


def add(new: Override) -> Saved:
    """Save a valid override. If an equal one exists, it is extended and no row is added."""
    with edit_lock():
        rivals = Override.objects.live().filter(naming([Target(new.subject, new.alias)]))
        rows = list(rivals.filter(policy=new.policy).order_by("-pk"))
        twins = [row for row in rows if _says(row) == _says(new)]
        # The newest wins, so a twin that another row has overtaken cannot stand in for this one.
        kept = twins[0] if twins and twins[0] is rows[0] else new
        if _outlasts(new, kept):
            kept.expires_at = new.expires_at
        spent = [row for row in twins if row is not kept and not _outlasts(row, kept)]
        notes = [line for row in (*spent, kept, new) for line in row.note.splitlines()]
        if spent or kept is not new:
            kept.note = "\n".join(dict.fromkeys(notes))
        kept.save()
        for row in spent:
            row.delete()
    return Saved(kept, kept is new)


def _says(override: Override) -> tuple[str, ...]:
    return override.action, override.subject, override.alias, override.rate, override.banned_by


def _outlasts(one: Override, other: Override) -> bool:
    return bool(other.expires_at and (not one.expires_at or one.expires_at > other.expires_at))
