"""Subjects as people know them: a user's name, an address, an instance's own words."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from urllib.parse import unquote

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.utils.translation import gettext as _

from django_throttlekit.policies.subjects import GLOBAL

_SHOWN_OF_DIGEST = 6


def names(subjects: Iterable[str], typed: Mapping[str, str] | None = None) -> dict[str, str]:
    """A name for each subject, at one query for each model that they stand for.

    `typed` has names for the digests whose text is known.
    """
    parts = {subject: subject.split("+") for subject in subjects}
    # A tenant's rows are in its own schema, where the same ID is somebody else.
    ours = {subject for subject in parts if "+tenant:" not in subject}
    found = {**instances_of(part for subject in ours for part in parts[subject]), **(typed or {})}
    return {
        subject: " + ".join(
            str(found[part]) if subject in ours and part in found else _plainly(part)
            for part in its_parts
        )
        for subject, its_parts in parts.items()
    }


def with_typed_names(subjects: Iterable[str], typed: Mapping[str, str]) -> dict[str, str]:
    """Each subject as it is or, if it holds a digest whose text is known, by its name."""
    plain = {subject: subject for subject in subjects}
    return plain | names((s for s in plain if typed.keys() & s.split("+")), typed)


def _plainly(part: str) -> str:
    kind, _colon, rest = part.partition(":")
    if kind in ("key", "field"):
        words = _("key %s") if kind == "key" else _("typed value %s")
        return words % f"{rest[:_SHOWN_OF_DIGEST]}\N{HORIZONTAL ELLIPSIS}"
    if part == GLOBAL:
        return _("everybody")
    return rest if kind == "ip" else unquote(part)


def instances_of(subjects: Iterable[str]) -> dict[str, Model]:
    """The rows that subjects such as `user:42` stand for, in one query for each model."""
    wanted: dict[type[Model], dict[object, str]] = {}
    for subject in subjects:
        kind, _, pk = subject.partition(":")
        if "+" not in subject:
            with suppress(LookupError, ValueError, ValidationError):  # it names no model, or no key
                model = apps.get_model(settings.AUTH_USER_MODEL if kind == "user" else kind)
                key = model._meta.pk.to_python(unquote(pk))
                model._meta.pk.run_validators(key)  # SQLite raises on a number that is too large
                wanted.setdefault(model, {})[key] = subject
    return {
        by_key[key]: instance
        for model, by_key in wanted.items()
        for key, instance in model._base_manager.in_bulk(list(by_key)).items()
        if key in by_key
    }


def unknown_models(subject: str) -> list[str]:
    """The labels in a subject that look like a model's, and are not."""
    labels = {model._meta.label_lower for model in apps.get_models()}
    kinds = [part.partition(":")[0] for part in subject.split("+")]
    return [kind for kind in kinds if "." in kind and kind not in labels]
