"""The names that credentials guess at, and those that are a user's own. No secret is read."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.core.exceptions import FieldDoesNotExist, ValidationError
from django.db.models import CharField, TextField

from django_throttlekit.logins.folding import UNREADABLE, fold
from django_throttlekit.policies import subjects

USUAL_FIELDS = ("username", "email", "login", "phone", "phone_number")
_PASSWORD = re.compile(r"pass(wor[dt]|wd|phrase|code)?([\d_]|$)|pwd|(^|_)(pin|pw)$", re.I)
_SECRET = re.compile(rf"{_PASSWORD.pattern}|api|token|key|secret|signature|otp|code", re.I)


def subject_of(name: str) -> str:
    """The subject of a folded name. With no accents, a `post:` key gives the same."""
    return subjects.typed(fold(name) or UNREADABLE) or ""


def guessed_at(credentials: Mapping[str, object], backends: Iterable[Any]) -> list[str] | None:
    """Each name that a backend could look up, as typed, so that adding a field hides no other.

    None if this is no guess: it has no password, nor another secret beside a name.
    """
    model = get_user_model()
    fields = {*USUAL_FIELDS, *name_fields(model)}
    given = [field for field in credentials if credentials[field] is not None]
    found = [_text(model, field, credentials[field]) for field in given if field in fields]
    secret = _SECRET if found else _PASSWORD
    if not any(secret.search(field) for field in given if field not in fields):
        return None
    for backend in backends:
        declared = _parameters(getattr(backend.authenticate, "__func__", backend.authenticate))
        if fields.isdisjoint(declared):  # it knows accounts by something else, such as a badge
            found.append(" ".join(tidy(credentials[x]) for x in declared if x in given))
    return list({tidy(name): name for name in found if name.strip()}.values())


def own_names(user: Any) -> Iterator[str]:
    """The names that can earn a user trust. Those that take a query come last."""
    yield from own_in({field: getattr(user, field, None) for field in user_fields()})
    if apps.is_installed("allauth.account") and isinstance(user, get_user_model()):
        emails = apps.get_model("account.EmailAddress")._base_manager
        yield from map(
            tidy, emails.filter(user=user.pk, verified=True).values_list("email", flat=True)
        )


def own_in(values: Mapping[str, object]) -> set[str]:
    """The names among a user's fields that can earn trust."""
    return _names_in(values) - borrowed_in(values)


def borrowed_in(values: Mapping[str, object]) -> set[str]:
    """The names among a user's fields that may be somebody else's email."""
    email = tidy(values.get(getattr(get_user_model(), "EMAIL_FIELD", "email")) or "")
    return {name for name in _names_in(values) if email and "@" in name and name != email}


def is_anothers_username(name: str, user: Any) -> bool:
    """Whether a user who has this name as their email or phone has taken it from its owner.

    Only the username is unique, and so only that has an index to look it up by.
    """
    model = get_user_model()
    field = getattr(model, "USERNAME_FIELD", None)
    if not (field and isinstance(user, model)) or name == tidy(getattr(user, field)):
        return False
    try:
        others = model._base_manager.filter(**{field: name}).exclude(pk=user.pk)
    except (ValidationError, ValueError):  # usernames are not text
        return False
    return any(name in own_in(values) for values in others.values(*user_fields()))


def _names_in(values: Mapping[str, object]) -> set[str]:
    return {tidy(values[field]) for field in user_fields() if values.get(field) is not None} - {""}


def user_fields() -> list[str]:
    """The fields of the user model that hold a name."""
    model = get_user_model()
    wanted = {*USUAL_FIELDS, *name_fields(model)}
    return [field.attname for field in model._meta.fields if field.name in wanted]


def tidy(name: object) -> str:
    return str(name).strip().lower()


def name_fields(model: Any) -> Iterator[str]:
    yield getattr(model, "USERNAME_FIELD", "username")
    yield getattr(model, "EMAIL_FIELD", "email")


def _text(model: Any, field: str, value: object) -> str:
    """As the database will see it, where "007" may be the number 7."""
    with suppress(FieldDoesNotExist, ValidationError, TypeError, ValueError, ArithmeticError):
        column = model._meta.get_field(model.USERNAME_FIELD if field == "username" else field)
        if not isinstance(column, CharField | TextField) and column.concrete:
            value = column.to_python(value)
    return str(value)


@lru_cache(100)
def _parameters(authenticate: Any) -> tuple[str, ...]:
    """The credentials, other than secrets, that a backend asks for by name."""
    return tuple(
        name
        for name, parameter in inspect.signature(authenticate).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and name not in ("self", "request")
        and not _SECRET.search(name)
    )
