"""Whether the login guard is installed, and the policies that it brings."""

import re
from collections.abc import Mapping

from django.conf import settings

GUARD = "django_throttlekit.auth.LoginGuard"
CLIENT, ADDRESS, ACCOUNT = "login:client", "login:address", "login:account"

# The guard finds the subjects itself. These keys give the same ones to `limiter` and the admin.
_FAILURES = {"count_if": "login_failed", "headers": False}  # numbers would help a guesser
DEFAULTS: Mapping[str, Mapping[str, object]] = {
    CLIENT: {"rate": "5/15min", "key": ["ip", "post:username"], **_FAILURES},
    ADDRESS: {"rate": "50/h", "key": "ip", **_FAILURES},
    ACCOUNT: {"rate": "30/h", "key": "post:username", **_FAILURES},
}
FIXED = ("key", "count_if", "paths", "views", "exclude", "method", "plan", "ban", "max_wait")


# A subject under `login:client`: the client and account, then any generation, then any tenant.
_CLIENT_SUBJECT = re.compile(
    r"(ip:[^+]+\+field:\w+|field:\w+\+key:\w+)(?:\+key:\w+)?(\+tenant:.+)?"
)

_guarded = False


class _WithoutGuard(list[str]):
    """Backends that had the guard among them. `override_settings` puts such a list back."""


def take_guard_from_backends() -> None:
    """Note whether AUTHENTICATION_BACKENDS lists the guard, and leave only real backends there."""
    global _guarded
    listed = settings.AUTHENTICATION_BACKENDS
    _guarded = GUARD in listed or isinstance(listed, _WithoutGuard)
    if GUARD in listed:
        settings.AUTHENTICATION_BACKENDS = _WithoutGuard(path for path in listed if path != GUARD)


def is_guarded() -> bool:
    return _guarded or GUARD in settings.AUTHENTICATION_BACKENDS


def client_alias(subject: str) -> str | None:
    """A name for a subject under `login:client` that outlasts a new password, for overrides."""
    match = _CLIENT_SUBJECT.fullmatch(subject)
    return f"login {match[1]}{match[2] or ''}" if match else None


def with_defaults(given: Mapping[str, object]) -> Mapping[str, object]:
    """The policies of settings and, if it is installed, the guard's. Settings win by option."""
    merged = dict(given)
    for name, defaults in DEFAULTS.items() if is_guarded() else ():
        if isinstance(changes := given.get(name, {}), Mapping):
            merged[name] = {**defaults, **changes}
    return merged
