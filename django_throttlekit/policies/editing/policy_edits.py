"""Editing a policy: from typed text to a row that holds only what differs from its declaration."""

import operator
from collections.abc import Mapping
from difflib import get_close_matches

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import Max
from django.utils.translation import gettext as _

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import MINUTE, MONTH, Rate
from django_throttlekit.core.types import Algorithm, Charge, Limit, Op
from django_throttlekit.errors import ConfigError, shown
from django_throttlekit.models import Denial, Override, PolicySwitch, StoredPolicy
from django_throttlekit.policies.editing import lint, listing, policy_text
from django_throttlekit.policies.editing.policy_fields import Field, fields
from django_throttlekit.policies.editing.policy_text import same
from django_throttlekit.policies.options import LIMITS, MAX_STEPS, STORED
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Row, apply_row
from django_throttlekit.runtime.edit_lock import edit_lock
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores.base import batches

_MAX_CLIENTS = 10_000  # whose sentences one edit cuts short
_ANY_RATE = (Rate(1, MONTH),)  # a penalty's limit is the same beside every rate


def revise(row: Row, edits: Mapping[str, str], *, blank_removes: bool) -> Row:
    """The row after these edits of its fields. Raises ValidationError, with all that is wrong.

    A blank field removes a declared value only if whoever left it blank was shown that value.
    """
    bases, present = listing.bases(row.name), fields(row)
    options, errors = dict(row.options), {}
    for option, typed in edits.items():
        field, text = present[option], "" if _is_blank(typed) else typed
        try:
            value = policy_text.read(option, text, field.text) if text else None
            _check_names(option, value, field)
        except ValueError as error:
            errors[option] = str(error)
            continue
        if _as_declared(option, value, text, bases) or not (
            text or (blank_removes and _removable(field))
        ):
            options.pop(option, None)
        elif field.locked:
            errors[option] = field.locked
        elif option not in options or not same(option, value, options[option]):
            options[option] = value
    revised = row._replace(options=options)
    cleared = "rate" in edits and _is_blank(edits["rate"]) and "rate" not in errors
    if cleared and "rate" in options and not _has_limit(revised):
        errors["rate"] = _('Give a rate, such as 100/min. For no limit, write "unlimited".')
    if row.enabled:
        errors = _conflicts(revised, bases, errors)
    if errors:
        raise ValidationError(errors)
    return revised


def _is_blank(text: str) -> bool:
    return not text.strip(",; \n")


def _as_declared(option: str, value: object, text: str, bases: list[Policy]) -> bool:
    declarations = [base.options for base in bases] or [{}]
    if text and value is None:  # "unlimited" is not the same as no rate at all
        return all(options.get(option, "") is None for options in declarations)
    return all(same(option, value, options.get(option)) for options in declarations)


def _removable(field: Field) -> bool:
    """Whether a blank field removes the value. Otherwise it means "as declared"."""
    return len(field.declared) == 1 and not field.locked


def _has_limit(row: Row) -> bool:
    """Whether an option other than the rate limits something."""
    return any(field.text for option, field in fields(row).items() if option in LIMITS - {"rate"})


def _check_names(option: str, value: object, field: Field) -> None:
    """Refuse a URL name that was just typed, and that no URL has."""
    if option not in ("views", "exclude") or not isinstance(value, list):
        return
    if "throttlekit.E013" in settings.SILENCED_SYSTEM_CHECKS:  # E013 checks settings in this way
        return
    urls, present = lint.Urls(), field.text.splitlines()
    typed = [name for name in value if name not in present and name[0] not in "/*"]
    if wrong := [name for name in typed if not any(urls.matching("views", name))]:
        names = {route.name for route in urls.routes}
        raise ValueError(" ".join(_name_fix(option, name, names) for name in wrong))


def _name_fix(option: str, name: str, names: set[str]) -> str:
    fixes = [_("No URL has the name %s.") % shown(name)]
    if option == "exclude":
        fixes.append(_("If it is a path, start it with a slash: %s.") % shown(f"/{name}"))
    fixes += [_("Did you mean %r?") % close for close in get_close_matches(name, names, 1, 0.7)]
    return " ".join(fixes)


def _conflicts(row: Row, bases: list[Policy], errors: Mapping[str, str]) -> dict[str, str]:
    """`errors`, and each further option that does not go with the others."""
    found = dict(errors)
    for base in list[Policy | None](bases) or [None]:
        for _attempt in STORED:
            # Set the wrong options aside, so that they hide no other mistake.
            options = {o: value for o, value in row.options.items() if o not in found}
            if not base and found.keys() & LIMITS:
                options.setdefault("rate", "1/month" if "notify_at" in options else "1/day")
            try:
                if policy := apply_row(row._replace(options=options), base):
                    current_runtime().loader.check(policy)
                    break
                found["rate"] = _(
                    "No policy in settings or code has this name, so it needs a rate."
                )
            except ConfigError as error:
                if (error.option or "name") in found:
                    break
                found[error.option or "name"] = error.reason
    return found


def save(stored: StoredPolicy, before: Row, after: Row) -> int:
    """Save the policy, and move its overrides to its new name. Gives how many were moved."""
    cut_short(before, after)
    stored.hold(after)
    stored.save()
    if before.name == after.name or listing.bases(before.name):
        return 0
    PolicySwitch.objects.filter(policy=before.name).update(policy=after.name)
    followers = list(Override.objects.filter(policy=before.name))
    for override in followers:
        override.policy = after.name
        override.save(update_fields=["policy"])
    return len(followers)


def switch(name: str, enabled: bool) -> bool:
    """Switch a policy on or off, and keep its other stored values. False if it was so already."""
    with edit_lock():
        stored = StoredPolicy.objects.filter(name=name).first() or StoredPolicy(name=name)
        if stored.enabled == enabled:
            return False
        cut_short(stored.row(), stored.row()._replace(enabled=enabled))
        PolicySwitch.objects.create(policy=name, enabled=enabled)
        stored.enabled = enabled
        if enabled and not stored.row().options:
            stored.delete()
        else:
            stored.save()
    return True


def cut_short(before: Row, after: Row) -> None:
    """Keep served sentences from growing with a penalty. Call this before a policy's row changes.

    A store shortens a sentence only when its client next asks. So before a penalty is added or
    lengthened, the sentences of the clients in the audit are cut to what the present one leaves.
    """
    stores, present = current_runtime().stores, _penalties(before)
    for counter, new in _penalties(after).items():
        old = present.get(counter)
        if old and all(map(operator.le, _lengths(new), _lengths(old))):
            continue
        for batch in batches([Charge(subject, old or new) for subject in _lately_denied(new)]):
            if old:
                stores.run(Op.REFUSE, batch)  # it stores each shortened end, and starts no sentence
            else:
                stores.reset(batch)


def _penalties(row: Row) -> dict[str, Limit]:
    limits = [limit for policy in listing.made_by(row) for limit in policy.limits_for(_ANY_RATE)]
    return {limit.counter: limit for limit in limits if limit.algorithm is Algorithm.PENALTY}


def _lengths(penalty: Limit) -> list[int]:
    """The length of every step that a sentence can have. The last one repeats."""
    steps = penalty.steps or (penalty.window,)
    return [*steps, *steps[-1:] * (MAX_STEPS - len(steps))]


def _lately_denied(penalty: Limit) -> list[str]:
    """The subjects that were denied so lately that this penalty could still hold them."""
    since = moment(clock.now() - max(_lengths(penalty)) - MINUTE)
    denials = Denial.objects.filter(policy=penalty.policy, minute__gte=since)
    latest_first = denials.values("subject").annotate(last=Max("minute")).order_by("-last")
    return [row["subject"] for row in latest_first[:_MAX_CLIENTS]]
