"""From a subject such as `user:42` or `shop.org:7` back to the row that it stands for."""

from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import Model


def find(subjects: Iterable[str]) -> dict[str, Model]:
    """The instances of those subjects that have one, in one query for each model."""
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
