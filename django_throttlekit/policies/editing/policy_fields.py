"""What each field of a policy's form holds now, where that comes from, and if it can be edited."""

from collections.abc import Mapping
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_throttlekit.errors import ConfigError
from django_throttlekit.logins import policies as login_policies
from django_throttlekit.policies.editing import listing
from django_throttlekit.policies.editing.policy_text import (
    DEFAULTS,
    EDITABLE,
    names_code,
    same,
    written,
)
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Row

_CHOSEN = ("algorithm", "dry_run")  # a list to choose from shows its default


class Field(NamedTuple):
    text: str  # blank if nothing gives a value, or if its declarations differ
    source: str  # a key of `policies.SOURCES`, or blank
    declared: list[str]  # each text that settings or code give it
    locked: str  # why a stored policy may not set it


def fields(row: Row) -> dict[str, Field]:
    """A policy with no stored row has one with no options."""
    bases = listing.bases(row.name)
    merged = [_merged(row, base) for base in bases] or [row.options]
    found = {}
    for option in EDITABLE:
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
    """One text for each meaning that the option has among them."""
    texts, seen = [], list[object]()
    for options in declarations:
        value = options.get(option, DEFAULTS[option] if option in _CHOSEN else None)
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
        if base.plan and option in ("rate", "tiers", "burst"):
            plan = written("plan", base.options["plan"])
            return _("The function %s gives each subject's plan.") % plan
    return ""
