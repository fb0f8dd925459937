"""The fields of a policy's form: what each holds, where that comes from, and how it changed."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_throttlekit.errors import ConfigError
from django_throttlekit.logins import policies as login_policies
from django_throttlekit.policies.editing import listing
from django_throttlekit.policies.editing.policy_text import names_code, same, written
from django_throttlekit.policies.options import OPTIONS, STORED
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Row


class Field(NamedTuple):
    text: str  # blank if nothing gives a value, or if its declarations differ
    source: str  # a key of `listing.SOURCES`, or blank
    declared: list[str]  # each text that settings or code give it
    locked: str  # why a stored policy may not set it


def fields(row: Row) -> dict[str, Field]:
    """The form's fields, by option. For a policy that is not stored, pass a row with no options."""
    bases = listing.bases(row.name)
    merged = [_merged(row, base) for base in bases] or [row.options]
    found = {}
    for option in STORED:
        texts = _texts(option, merged)
        source = next((listing.source_of(b, option) for b in bases if option in b.options), "")
        found[option] = Field(
            text=texts[0] if len(texts) == 1 else "",
            source="admin" if option in row.options else source,
            declared=_texts(option, [base.options for base in bases]),
            locked=_locked(option, bases),
        )
    return found


def _merged(row: Row, base: Policy) -> Mapping[str, object]:
    try:
        return base.changed(row.options, "").options
    except ConfigError:  # the form must show an invalid row, so that it can be corrected
        return {**base.options, **row.options}


def _texts(option: str, declarations: list[Mapping[str, object]]) -> list[str]:
    """One text for each distinct value that the declarations give the option."""
    texts, seen = [], list[object]()
    default = OPTIONS[option].default if OPTIONS[option].choices else None  # a list shows it
    for options in declarations:
        value = options.get(option, default)
        if not any(same(option, value, other) for other in seen):
            seen.append(value)
            unset = value is None and not (option == "rate" and option in options)
            texts.append("" if unset else written(option, value))
    return texts


def _locked(option: str, bases: list[Policy]) -> str:
    for base in bases:
        if (
            login_policies.is_guarded()
            and base.name in login_policies.DEFAULTS
            and option in login_policies.FIXED
        ):
            return _("The login guard decides this.")
        if names_code(option, base.options.get(option)):
            return _("A function gives this, so only code can change it.")
        if base.plan and OPTIONS[option].given_by_plan:
            plan = written("plan", base.options["plan"])
            return _("The function %s gives each subject's plan.") % plan
    return ""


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
