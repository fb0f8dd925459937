"""The admin's pages that undo a policy or an override. Whoever may use them is never refused."""

from collections.abc import Sequence

from django.http import HttpRequest

from django_throttlekit.web.urls import resolved

_APP = "django_throttlekit"
_UNDOING = [
    f"{_APP}.{action}_{model}"
    for model in ("storedpolicy", "override")
    for action in ("change", "delete")
]
_ON_THE_WAY = ("index", "app_list", "jsi18n")


def permissions_for(request: HttpRequest) -> Sequence[str]:
    """The permissions, of which any one spares this request. There are none for other pages."""
    match = resolved(request)
    if match and match.app_names[-1:] == ["admin"] and (name := match.url_name):
        return _UNDOING if name in _ON_THE_WAY or name.startswith(f"{_APP}_") else ()
    return ()


def has_any(user: object, permissions: Sequence[str]) -> bool:
    has_perm = getattr(user, "has_perm", None)
    return bool(has_perm and getattr(user, "is_staff", False) and any(map(has_perm, permissions)))
