"""What each field of a policy's form holds now, where that comes from, and if it can be edited."""

from collections.abc import Mapping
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
