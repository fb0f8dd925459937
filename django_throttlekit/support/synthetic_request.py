"""A request that nobody sent, made from what an operator knows, for the engine to work on."""

import io
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from django.apps import apps
from django.core.handlers.wsgi import WSGIRequest
from django.utils.functional import SimpleLazyObject

from django_throttlekit.engine.caller import T
from django_throttlekit.policies import subjects
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy
from django_throttlekit.web.callers import EarlyCaller, RequestCaller

SCHEMES = ("Token", "Bearer")  # what may stand before a token in an Authorization header
_USER = "_described_user"


class DescribedCaller(RequestCaller):
    """It has one value for whatever a key reads."""

    given = ""
    account = ""  # the user's name, as it would be typed at a login

    def value(self, key: Key) -> object:
        if (value := super().value(key)) or not key.spec.takes_typed_value:
            return value or None
        is_typed_name = key.spec.subject_prefix == "field:"
        return self.given or (is_typed_name and self.account) or None

    def ask(self, hook: Hook, policy: Policy, read: Callable[[object], T]) -> T:
        if self.given and not self.request_has_token and any(k.hook is hook for k in policy.keys):
            return read(self.given)
        return super().ask(hook, policy, read)

    @property
    def request_has_token(self) -> bool:
        return getattr(self.request, "auth", None) is not None

    def session_user(self) -> str | None:
        return self.loaded_user() or subjects.of_user(vars(self.plain)[_USER])


class EarlyDescribedCaller(EarlyCaller, DescribedCaller):
    """The same request in the middleware, before its view has authenticated."""

    def loaded_user(self) -> str | None:
        return None

    def ask(self, hook: Hook, policy: Policy, read: Callable[[object], T]) -> T:
        if not self.request_has_token:
            return super().ask(hook, policy, read)
        auth = vars(self.request).pop("auth")  # a real request has none yet
        try:
            return RequestCaller.ask(self, hook, policy, read)
        finally:
            vars(self.request)["auth"] = auth


def anonymous() -> Any:
    if not apps.is_installed("django.contrib.auth"):
        return None
    from django.contrib.auth.models import AnonymousUser

    return AnonymousUser()


def request_for(method: str, url: str, ip: str, user: Any) -> Any:
    parts = urlsplit(url.strip())
    request: Any = WSGIRequest(
        {
            "REQUEST_METHOD": method.strip().upper(),
            "PATH_INFO": unquote_to_bytes("/" + parts.path.lstrip("/")).decode("latin-1"),
            "QUERY_STRING": parts.query.encode().decode("latin-1"),
            "REMOTE_ADDR": ip,
            "wsgi.input": io.BytesIO(),
        }
    )
    # Lazy, as Django's is, because an override for a user applies only once it is loaded.
    request.user = SimpleLazyObject(
        lambda: vars(request).setdefault("_cached_user", user or anonymous())
    )
    request.auth, vars(request)[_USER] = None, user
    return request
