"""Subjects as people know them: a user's name, an address, an instance's own words."""

from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from django.utils.translation import gettext as _

from django_throttlekit.policies.subjects import GLOBAL
from django_throttlekit.support import instances

_SHOWN_OF_DIGEST = 6


def names(subjects: Iterable[str], typed: Mapping[str, str] | None = None) -> dict[str, str]:
    """A name for each subject, at one query for each model that they stand for.

    `typed` has names for the digests whose text is known.
    """
    parts = {subject: subject.split("+") for subject in subjects}
    # A tenant's rows are in its own schema, where the same ID is somebody else.
    ours = {subject for subject in parts if "+tenant:" not in subject}
    found = {**instances.find(part for subject in ours for part in parts[subject]), **(typed or {})}
    return {
        subject: " + ".join(
            str(found[part]) if subject in ours and part in found else _plainly(part)
            for part in its_parts
        )
        for subject, its_parts in parts.items()
    }


def _plainly(part: str) -> str:
    kind, _colon, rest = part.partition(":")
    if kind in ("key", "field"):
        words = _("key %s") if kind == "key" else _("typed value %s")
        return words % f"{rest[:_SHOWN_OF_DIGEST]}\N{HORIZONTAL ELLIPSIS}"
    if part == GLOBAL:
        return _("everybody")
    return rest if kind == "ip" else unquote(part)
