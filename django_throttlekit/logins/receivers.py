"""What the guard learns when a user is saved or signed in, by whichever view or command."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.contrib.auth.signals import user_logged_in
from django.db.models.signals import post_save, pre_save
from django.http import HttpRequest

from django_throttlekit.compat.auth import filter_backends, is_rehash
from django_throttlekit.compat.http import loaded_user, user_on_arrival
from django_throttlekit.logins import accounts, attempts, guard, names
from django_throttlekit.logins.policies import is_guarded
from django_throttlekit.policies import subjects
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.web import current_request

_CHANGES = "_throttlekit_changes"  # on a user: one for each save that has begun and not ended


@cache
def install() -> None:
    filter_backends(guard.with_guard)
    pre_save.connect(_before_save)  # from every model, since a proxy of the user's sends as itself
    post_save.connect(_after_save)
    user_logged_in.connect(_on_login)


def _is_active() -> bool:
    return is_guarded() and current_runtime().config.enabled


class _Change(NamedTuple):
    """What a save does to a user's names."""

    own: Collection[str] = ()  # those that get a new password or a new user
    borrowed: Collection[str] = ()  # the same, of those that may be somebody else's email
    is_new: bool = False


def _before_save(
    instance: Any, raw: bool, using: str, update_fields: Collection[str] | None, **kwargs: object
) -> None:
    """Only note the change, since the save may yet fail. Saves of one user can be nested."""
    if isinstance(instance, get_user_model()):
        # During a login, a backend only copies from its directory, or hashes a password anew.
        counts = not (raw or guard.checking.get()) and _is_active()
        change = _change_by(instance, using, update_fields) if counts else _Change()
        vars(instance).setdefault(_CHANGES, []).append(change)


def _change_by(user: Any, using: str, update_fields: Collection[str] | None) -> _Change:
    fields = [field for field in ("password", *names.user_fields()) if field in vars(user)]
    if not (written := [each for each in fields if update_fields is None or each in update_fields]):
        return _Change()
    rows = get_user_model()._base_manager.using(using).filter(pk=user.pk)
    old = {} if user._state.adding else rows.values(*fields).first() or {}
    new = {**old, **{field: vars(user)[field] for field in written}}
    if not old or old.get("password") == new.get("password"):
        borrowed = names.borrowed_in(new) - names.borrowed_in(old)
        return _Change(names.own_in(new) - names.own_in(old), borrowed, is_new=True)
    if is_rehash(user, old["password"], update_fields):
        return _Change()
    return _Change(set(names.own_names(user)), names.borrowed_in(new))


def _after_save(instance: Any, **kwargs: object) -> None:
    if not (changes := vars(instance).get(_CHANGES)):
        return
    change = changes.pop()
    for name in change.borrowed:
        accounts.count_guess(current_runtime(), name)
    own = [name for name in change.own if not names.is_anothers_username(name, instance)]
    for name in own:
        accounts.start_afresh(current_runtime(), name, is_new=change.is_new)
    # So that an attack that goes on cannot lock the owner out again.
    if own and (request := current_request.current.get()):
        _trust(request, instance, own)


def _on_login(user: Any, **kwargs: object) -> None:
    """Trust a login that had no password, as after a sign-up."""
    request = current_request.current.get()
    if not (request and _is_active()) or attempts.has_attempted(request):
        return
    # `login()` flushes a session that was another user's, which leaves it with no key.
    if getattr(getattr(request, "session", None), "session_key", "") is not None:
        own = (name for name in names.own_names(user) if not names.is_anothers_username(name, user))
        _trust(request, user, own)


def _trust(request: HttpRequest, user: Any, own: Iterable[str]) -> None:
    """Make the request's client known to these names, unless it is somebody else's."""
    signed_in = {subjects.of_user(each(request)) for each in (user_on_arrival, loaded_user)}
    if signed_in <= {None, subjects.of_user(user)}:
        runtime = current_runtime()
        client = runtime.addressing.client(request.META)
        for name in own:
            accounts.trust(runtime, accounts.look_up(runtime, name, client, ""), client, request)
