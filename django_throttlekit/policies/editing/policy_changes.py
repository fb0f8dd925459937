"""What an edit of a policy changes, in plain words."""

from collections.abc import Iterator

from django.utils.translation import gettext as _

from django_throttlekit.policies.editing import listing
from django_throttlekit.policies.editing.policy_fields import Field, fields
from django_throttlekit.policies.options import STORED
from django_throttlekit.policies.snapshot import Row


def changes(before: Row, after: Row) -> list[str]:
    """A sentence for each difference between two rows."""
    found = [
        *difference("name", before.name, after.name),
        *difference("enabled", before.enabled, after.enabled),
    ]
    old, new = fields(before), fields(after)
    for option in STORED:
        found += difference(option, _said(old[option]), _said(new[option]))
    return found


def _said(field: Field) -> str:
    if len(field.declared) > 1 and field.source != "admin":
        return " | ".join(text or "-" for text in field.declared)
    return field.text


def difference(option: str, old: str | bool, new: str | bool) -> Iterator[str]:
    """Sentences that say how one field of the form has changed."""
    spec = STORED.get(option)  # None for the fields "name" and "enabled"
    label = spec.label if spec else _("Name")
    if old == new:
        return
    if isinstance(old, bool) or isinstance(new, bool):
        yield _("It is switched on.") if new else _("It is switched off.")
    elif option == "dry_run" and new in ("true", "false"):
        yield _("It is now a dry run.") if new == "true" else _("It is no longer a dry run.")
    elif old and new and not (spec and spec.one_a_line):
        words = {"label": label, "old": old, "new": new}
        yield _("%(label)s: changed from %(old)s to %(new)s.") % words
    else:
        for sentence, one, other in [
            (_("%(label)s: added %(what)s."), new, old),
            (_("%(label)s: removed %(what)s."), old, new),
        ]:
            others = set(other.splitlines())
            if what := "; ".join(line for line in one.splitlines() if line not in others):
                yield sentence % {"label": label, "what": what}


def counts_afresh(before: Row, after: Row) -> bool:
    """Whether something that was spent under the policy no longer counts."""

    def counters(row: Row) -> set[str]:
        made = listing.made_by(row._replace(enabled=True))
        limits = [x for p in made for limits in (p.limits, *p.tiers.values()) for x in limits]
        # A callable's rates are unknown here, so compare what its counters are named after.
        varying = {repr((p.compiler.identity, p.algorithm)) for p in made if not p.limits}
        return {limit.counter for limit in limits if limit.is_rate} | varying

    old, new = counters(before), counters(after)
    return bool(old - new and new - old)
