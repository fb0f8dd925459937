"""What the guard learns when a user is saved or signed in, by whichever view or command."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.signals import user_logged_in
from django.db.models.signals import post_save, pre_save
from django.http import HttpRequest

from django_throttlekit import runtime
from django_throttlekit.compat.auth import filter_backends, is_rehash
from django_throttlekit.compat.http import loaded_user, user_on_arrival
from django_throttlekit.logins import accounts, attempts, guard, names
from django_throttlekit.policies import subjects
from django_throttlekit.policies.logins import is_guarded
from django_throttlekit.web import serving

_CHANGE = "_throttlekit_change"  # on a user, while it is being saved


@cache
def install() -> None:
    filter_backends(guard.with_guard)
    pre_save.connect(_before_save)  # from every model, since a proxy of the user's sends as itself
    post_save.connect(_after_save)
    user_logged_in.connect(_on_login)


def _is_active() -> bool:
    return is_guarded() and runtime.current().config.enabled


def _before_save(
    instance: Any, raw: bool, using: str, update_fields: Collection[str] | None, **kwargs: object
) -> None:
    """Find the names that get a new password or a new user. The save may yet fail."""
    # During a login, a backend only copies from its directory, or hashes the same password anew.
    if raw or not isinstance(instance, get_user_model()) or guard.checking.get():
        return
    fields = [field for field in ("password", *names.user_fields()) if field in vars(instance)]
    written = [field for field in fields if update_fields is None or field in update_fields]
    if not (written and _is_active()):
        return
    rows = get_user_model()._base_manager.using(using).filter(pk=instance.pk)
    old = None if instance._state.adding else rows.values(*fields).first()
    new = {**(old or {}), **{field: vars(instance)[field] for field in written}}
    if old is None:
        change = names.own_in(new), True
    elif old.get("password") == new.get("password"):
        change = names.own_in(new) - names.own_in(old), True
    elif is_rehash(instance, old["password"], update_fields):
        return
    else:
        change = set(names.own_names(instance)), False
    vars(instance)[_CHANGE] = change


def _after_save(instance: Any, **kwargs: object) -> None:
    changed, is_new = vars(instance).pop(_CHANGE, ((), False))
    for name in changed:
        accounts.start_afresh(runtime.current(), name, is_new=is_new)
    # So that an attack that goes on cannot lock the owner out again.
    if changed and (request := serving.current.get()):
        _trust(request, instance, changed)


def _on_login(user: Any, **kwargs: object) -> None:
    """Trust a login that had no password, as after a sign-up."""
    request = serving.current.get()
    if not (request and _is_active()) or attempts.has_attempted(request):
        return
    # `login()` flushes a session that was another user's, which leaves it with no key.
    if getattr(getattr(request, "session", None), "session_key", "") is not None:
        _trust(request, user, names.own_names(user))


def _trust(request: HttpRequest, user: Any, own: Iterable[str]) -> None:
    """Make the request's client known to these names, unless it is somebody else's."""
    signed_in = {subjects.of_user(each(request)) for each in (user_on_arrival, loaded_user)}
    if signed_in <= {None, subjects.of_user(user)}:
        live = runtime.current()
        client = live.addressing.client(request.META)
        for name in own:
            accounts.trust(live, accounts.look_up(live, name, client, ""), client, request)
