"""Our uses of the private parts of Django's authentication."""

from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any

from django.contrib import auth
from django.contrib.auth.hashers import get_hasher
from django.core.exceptions import ImproperlyConfigured
from django.views.decorators.debug import sensitive_variables

Backends = Iterable[tuple[Any, str]]  # each backend, with its dotted path


def filter_backends(change: Callable[[Backends], Backends]) -> None:
    """Make `authenticate()` and `aauthenticate()` try `change(backends)` in place of `backends`.

    Django signals no success and no exception, so the guard must stand around each backend. Nor
    can it be a backend in the setting: `login()` and other packages count those, or take the first.
    """
    original = getattr(auth, "_get_compatible_backends", None)
    if original is None:
        raise ImproperlyConfigured(
            "The login guard does not work with this version of Django. Upgrade django-throttlekit."
        )

    @sensitive_variables("credentials")
    def changed(request: object, /, **credentials: object) -> Backends:
        return change(list(original(request, **credentials)))

    vars(auth)["_get_compatible_backends"] = wraps(original)(changed)


def is_rehash(user: Any, old_hash: str, update_fields: Collection[str] | None) -> bool:
    """Whether this save comes from `check_password()`, which gives an old hash a stronger one.

    That calls `set_password()` and then clears `_password`, so that validators hear of no change.
    """
    if set(update_fields or ()) != {"password"} or vars(user).get("_password", "") is not None:
        return False
    hasher = get_hasher()
    return not old_hash.startswith(f"{hasher.algorithm}$") or hasher.must_update(old_hash)
