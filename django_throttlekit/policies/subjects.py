"""Subjects: who is counted, as text that is safe to store, log and show.

    ip:203.0.113.9   ip:2001:db8:a:b::/64   user:42   shop.order:7   global
    key:<digest>     an opaque value, which may be a secret
    field:<digest>   the same for a value that a person typed, folded first
    route:<pattern>  a URL pattern

A key with several parts joins theirs with "+". Inside a tenant, a last part names it: tenant:acme.
"""

import hashlib
import ipaddress
import unicodedata
from collections.abc import Iterable
from numbers import Number
from urllib.parse import quote, unquote
from uuid import UUID

from django.conf import settings
from django.db.models import Model

from django_throttlekit.errors import log_seldom
from django_throttlekit.policies.addresses import Addressing, network_subject

GLOBAL = "global"
MAX_LENGTH = 180
_SECRET_FIELDS = ("key", "api_key", "session_key", "token", "secret")
_MAX_FOLDED = 10_000  # NFKC is slow on long crafted text, and no name is this long
# Unkeyed, so that rotating SECRET_KEY does not wipe a monthly quota.
_BLAKE = hashlib.blake2b(digest_size=16, person=b"throttlekit")


def _digest(value: str | bytes) -> str:
    data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
    digest = _BLAKE.copy()
    digest.update(data)
    return digest.hexdigest()


def opaque(value: str | bytes | None) -> str | None:
    return f"key:{_digest(value)}" if value else None


def typed(value: str) -> str | None:
    folded = unicodedata.normalize("NFKC", value.strip()[:_MAX_FOLDED]).casefold().strip()
    return f"field:{_digest(unicodedata.normalize('NFKC', folded))}" if folded else None


def verbatim(value: str) -> str:
    """The subject of a typed value without folding. Equals `typed` for text that is folded."""
    return f"field:{_digest(value)}"


def _readable(kind: str, pk: object, safe: str = "@") -> str:
    text = str(pk) if isinstance(pk, int) else quote(str(pk), safe=safe, errors="surrogatepass")
    return f"{kind}:{text if len(text) <= 64 else _digest(text)}"


def of_user_id(pk: object) -> str:
    return _readable("user", pk)


def of_route(route: str) -> str:
    return _readable("route", route, safe="/:")


def of_tenant(name: str) -> str:
    return _readable("tenant", name)


def in_tenant(subject: str, tenant: str) -> str:
    """The subject inside a tenant. `tenant` is what `of_tenant` gives, or "" for none."""
    if not tenant:
        return subject
    return f"{subject if len(subject + tenant) < MAX_LENGTH else opaque(subject)}+{tenant}"


def of_user(user: object) -> str | None:
    if not getattr(user, "is_authenticated", False):
        return None
    # Token authentication may give users that are not models.
    for name in "pk", "id", "username":
        if (value := getattr(user, name, None)) is not None:
            return _readable("user", value)
    log_seldom(type(user), "A %s has no pk, id or username, so it counts by address.", type(user))
    return None


def user_id(subject: str) -> str:
    """The primary key of the user in a subject, or "". A tenant's users may be stored apart."""
    if "+tenant:" in subject:
        return ""
    return next((unquote(part[5:]) for part in subject.split("+") if part.startswith("user:")), "")


def has_secret_key(instance: Model) -> bool:
    """Whether its primary key is a credential, as that of DRF's Token and of a Session is."""
    return isinstance(instance.pk, str) and instance._meta.pk.name in _SECRET_FIELDS


def of_instance(instance: Model) -> str | None:
    label = (instance._meta.concrete_model or instance)._meta.label_lower
    kind = "user" if label == settings.AUTH_USER_MODEL.lower() else label
    return None if instance.pk is None else _readable(kind, instance.pk)


def of_value(value: object, addressing: Addressing) -> str | None:
    """The subject for a value given in code. None if the value stands for nobody."""
    if value is None or isinstance(value, str | bytes):
        return opaque(value)
    if isinstance(value, ipaddress.IPv4Address | ipaddress.IPv6Address):
        return addressing.at(value).subject
    if isinstance(value, ipaddress.IPv4Network | ipaddress.IPv6Network):
        return network_subject(value)
    if hasattr(value, "is_authenticated"):
        return of_user(value)
    if isinstance(value, Model):
        return opaque(value.pk) if has_secret_key(value) else of_instance(value)
    if isinstance(value, Number | UUID):
        return opaque(str(value))
    raise TypeError(
        f"A {type(value).__name__} cannot be counted. Give a string, a number, a UUID, "
        "an ipaddress object, a user or a model instance."
    )


def join(parts: Iterable[str]) -> str:
    parts = list(parts)
    subject = parts[0] if len(set(parts)) == 1 else "+".join(parts)
    return subject if len(subject) <= MAX_LENGTH else f"key:{_digest(subject)}"
