"""The admin's pages that undo a policy or an override. Whoever may use them is never refused."""

from django.http import HttpRequest

from django_throttlekit.web.urls import resolve, resolved

_APP = "django_throttlekit"
_UNDOING = [
    f"{_APP}.{action}_{model}"
    for model in ("storedpolicy", "override")
    for action in ("add", "change", "delete")
]
_ON_THE_WAY = ("index", "app_list", "jsi18n", "logout")


def is_way_back(request: HttpRequest) -> bool:
    name = _admin_page(request)
    return name in _ON_THE_WAY or name.startswith(f"{_APP}_")


def is_spared(user: object, request: HttpRequest) -> bool:
    """Whether the user may undo anything. Any member of staff may log out."""
    has_perm = getattr(user, "has_perm", None)
    if not (has_perm and getattr(user, "is_staff", False)):
        return False
    return _admin_page(request) == "logout" or any(map(has_perm, _UNDOING))


def _admin_page(request: HttpRequest) -> str:
    """The URL name of the admin's page that is asked for, with or without its last slash, or ""."""
    match = resolved(request)
    is_unknown = not match or (match.app_names[-1:] == ["admin"] and not match.url_name)
    if is_unknown and not request.path_info.endswith("/"):
        match = resolve(f"{request.path_info}/", vars(request).get("urlconf"))
    return (match.url_name or "") if match and match.app_names[-1:] == ["admin"] else ""
