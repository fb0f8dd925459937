"""Reading what an operator types, such as an address or a name, as the subject that it means.

Text that cannot be read raises a ValueError, with a message for the operator.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import permutations
from typing import Any, NamedTuple

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import CharField, Q
from django.utils.translation import gettext as _

from django_throttlekit.errors import shown
from django_throttlekit.logins import operations as logins
from django_throttlekit.logins.names import name_fields
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import Network, network_subject, parse_network
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support.names import instances_of

_PERSONAL_NAMES = ("first_name", "last_name", "name", "full_name", "display_name")
_MOST_USERS = 20  # that a search offers


class Target(NamedTuple):
    """Whom an operator has named."""

    subject: str
    alias: str = ""  # of a key's value: its subject when it is typed into a form, and so folded


def subjects_in(found: Iterable[Target]) -> list[str]:
    """The subject of each target, and its alias if it has one."""
    return list(dict.fromkeys(name for target in found for name in target if name))


def network_in(subject: str) -> Network | None:
    """The address or network that a subject is, if it is one."""
    with suppress(ValueError):
        return parse_network(subject[3:]) if subject.startswith("ip:") else None
    return None


def widening(subject: str) -> list[str]:
    """A subject, and then every subject that covers it: its parts, and ever wider networks."""
    found = [subject]
    parts = subject.split("+")
    for part in sorted(parts, key=lambda part: (part.startswith("ip:"), part.startswith("user:"))):
        if network := network_in(part):
            lengths = range(network.prefixlen, -1, -1)
            found += [network_subject(network.supernet(new_prefix=n)) for n in lengths]
        elif not (part.startswith("user:") and parts[-1].startswith("tenant:")):
            found.append(part)  # within a tenant, the same ID is somebody else
    return list(dict.fromkeys(found))


def of_address(text: str) -> Target:
    try:
        return Target(network_subject(parse_network(text, current_runtime().config.ipv6_prefix)))
    except ValueError:
        reason = _("%s is not an address or a network, such as 203.0.113.9 or 203.0.113.0/24.")
        raise ValueError(reason % shown(text)) from None


def of_key(text: str) -> Target:
    if not text.strip():
        raise ValueError(_("The key's value is empty."))
    return Target(subjects.opaque(text.strip()) or "", subjects.typed(text) or "")


def of_digests(text: str) -> Target:
    """Read the two digests of a key's value, which stand for it in a URL."""
    if not re.fullmatch(r"key:[0-9a-f]{32} field:[0-9a-f]{32}", text):
        raise ValueError(text)
    return Target(*text.split())


def of_user(text: str) -> Target:
    return Target(subjects.of_user_id(one_user(text).pk))


def of_account(user: Any) -> list[Target]:
    """A user, and what they type to sign in, which is what a login policy counts."""
    typed = [user.get_username(), getattr(user, getattr(user, "EMAIL_FIELD", "email"), "")]
    names = [of_key(str(text)) for text in typed if str(text or "").strip()]
    known = {target.alias for target in names}
    names += [Target(subject) for subject in logins.subjects_of(user) if subject not in known]
    return [Target(subjects.of_user_id(user.pk)), *names]


def typed_by(accounts: Iterable[Any]) -> dict[str, str]:
    """A name for each digest of what these users type to sign in."""
    return {
        digest: _("%s as typed") % user
        for user in accounts
        for digest in subjects_in(of_account(user)[1:])
    }


def of_subject(text: str) -> Target:
    """Read a subject, written as a denial shows it."""
    kind, _colon, rest = (part.strip() for part in text.partition(":"))
    subject = f"{kind.lower()}:{rest}" if rest else kind.lower()
    if kind.lower() == "ip" and "+" not in rest:
        return of_address(rest)
    part = r"(global|(key|field):[0-9a-f]{32}|(ip|user|route|tenant|\w+\.\w+):[\w.:/%@~-]+)"
    if len(subject) > subjects.MAX_LENGTH or not re.fullmatch(
        rf"{part}(\+{part})*", subject, re.ASCII
    ):
        reason = _("%s is not a subject that can be singled out. Copy one from a denial.")
        raise ValueError(reason % shown(text))
    model = _user_model()
    if model and "+" not in subject and kind.lower() in ("user", model._meta.label_lower):
        if _as_pk(model, subjects.user_id(f"user:{rest}")) is None:
            return of_user(rest)  # a name, where the subject has the primary key
        subject = f"user:{rest}"
    instance = instances_of([subject]).get(subject)  # "shop.org:007" is counted as "shop.org:7"
    return Target((instance and subjects.of_instance(instance)) or subject)


def meanings(text: str) -> list[Target]:
    """Everything that a search could mean: users, an address, a key's value or a subject."""
    found = [target for user in users(text) or users_called(text) for target in of_account(user)]
    for read in of_address, of_key, of_digests, of_subject:
        with suppress(ValueError):
            found.append(read(text))
    return found


READERS = {"ip": of_address, "user": of_user, "key": of_key, "subject": of_subject}


def _user_model() -> Any:
    try:
        return apps.get_model(settings.AUTH_USER_MODEL)
    except LookupError:
        return None


def _as_pk(model: Any, text: str) -> Any:
    with suppress(ValidationError, ValueError):
        return model._meta.pk.to_python(text)
    return None


def users(text: str) -> list[Any]:
    """The users with this primary key, name or email. "user:42" means the primary key only."""
    model, text = _user_model(), text.strip()
    if model is None or not text or "\0" in text:
        return []
    by_pk = text.lower().startswith("user:")
    pk = _as_pk(model, subjects.user_id(f"user:{text[5:].strip()}") if by_pk else text)
    named = Q(pk__in=[]) if pk is None else Q(pk=pk)
    rows = model._default_manager.using(router.db_for_write(model))  # a replica may lag
    if by_pk:
        return list(rows.filter(named))
    fields = {"username", *name_fields(model)}
    for field in model._meta.fields:
        if field.name in fields:
            named |= Q(**{f"{field.name}__iexact": text})
    return list(rows.filter(named).order_by("pk")[:_MOST_USERS])


def users_called(text: str) -> list[Any]:
    """The users with this personal name, such as "Ada Lovelace" or "Lovelace, Ada"."""
    model, words = _user_model(), text.replace(",", " ").split()
    if model is None or not 0 < len(words) < 10 or "\0" in text:
        return []
    fields = {field.name for field in model._meta.fields if isinstance(field, CharField)}
    named = Q(pk__in=[])
    for field in fields.intersection(_PERSONAL_NAMES):
        named |= Q(**{f"{field}__iexact": " ".join(words)})
    for cut in range(1, len(words)) if {"first_name", "last_name"} <= fields else ():
        for first, last in permutations([" ".join(words[:cut]), " ".join(words[cut:])]):
            named |= Q(first_name__iexact=first, last_name__iexact=last)
    return list(model._default_manager.filter(named).order_by("pk")[:_MOST_USERS])


def one_user(text: str) -> Any:
    found = users(text)
    if not found:
        raise ValueError(_("No user has the name, email or ID %s.") % shown(text))
    if len(found) > 1:
        choices = ", ".join(
            f"{subjects.of_user_id(user.pk)} ({shown(str(user))})" for user in found
        )
        raise ValueError(_("That fits several users. Write one of: %s.") % choices)
    return found[0]
