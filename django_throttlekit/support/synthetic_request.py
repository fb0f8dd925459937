"""A request that nobody sent, made from what an operator knows, for the engine to work on."""

import io
from collections.abc import Callable, Sequence
from typing import Any, Self
from urllib.parse import unquote_to_bytes, urlsplit

from django.apps import apps
from django.core.handlers.wsgi import WSGIRequest
from django.utils.functional import SimpleLazyObject

from django_throttlekit.engine.caller import Identity, T
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import NOBODY, Addressing, ClientAddress
from django_throttlekit.policies.hooks import Hook, HookFailed, NeedsUser
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy
from django_throttlekit.support.targets import network_in
from django_throttlekit.web.callers import RequestCaller

SCHEMES = ("Token", "Bearer")  # what may stand before a token in an Authorization header


class SyntheticCaller(RequestCaller):
    """The caller of a synthetic request. Set `early` for a view that has yet to authenticate."""

    request: Any
    typed_value = ""  # the value of every key that reads one, such as a header or a form's field
    wait: int | None = None  # the milliseconds that it has waited for a worker
    turned_away = 0  # the status with which a DRF view refuses its credentials, if one does
    _identity: Identity | None = None

    def __init__(
        self,
        addressing: Addressing,
        user: Any = None,
        client: ClientAddress = NOBODY,
        method: str | None = None,
        url: str = "/",
    ) -> None:
        """With no `method`, it stands for any request of this user at this address."""
        request = _request(method or "GET", url, client.text, user)
        super().__init__(addressing, request, client=client)
        self.method, self.given_user = method and request.method, user

    @classmethod
    def counted_as(
        cls, addressing: Addressing, subject: str, user: Any = None, values: Sequence[object] = ()
    ) -> Self:
        """A caller whom every policy counts as `subject`. A `plan` is asked about `values`."""
        networks = filter(None, map(network_in, subject.split("+")))
        client = next((addressing.at(network.network_address) for network in networks), NOBODY)
        caller = cls(addressing, user, client)
        caller.cost, caller._identity = 1, Identity(subject, values)
        return caller

    @property
    def has_token(self) -> bool:
        """Whether the view has accepted the typed value as a user's token."""
        return self.request.auth is not None

    @property
    def username(self) -> str:
        return str(self.given_user.get_username()) if self.given_user else ""

    def identify(self, policy: Policy) -> Identity:
        return self._identity or super().identify(policy)

    def value(self, key: Key) -> object:
        if (value := super().value(key)) or not key.spec.takes_typed_value:
            return value or None
        may_be_login = self.method and key.spec.subject_prefix == "field:"
        return self.typed_value or (may_be_login and self.username) or None

    def ask(self, hook: Hook, policy: Policy, read: Callable[[object], T]) -> T:
        if self.method is None:
            return self._ask_quietly(hook, policy, read)
        if self.typed_value and not self.has_token and any(k.hook is hook for k in policy.keys):
            return read(self.typed_value)
        if not (self.early and self.has_token):
            return super().ask(hook, policy, read)
        auth = vars(self.request).pop("auth")  # a real request has none yet
        try:
            return super().ask(hook, policy, read)
        finally:
            self.request.auth = auth

    def _ask_quietly(self, hook: Hook, policy: Policy, read: Callable[[object], T]) -> T:
        """A callable may need more of a request than its user, so a failure is not logged."""
        arguments = (self.request,) if hook.takes(1) else (policy.name, self.request)
        try:
            return read(hook.call(*arguments))
        except Exception as error:
            raise HookFailed from error

    def for_callables(self, hook: Hook) -> dict[str, object]:
        lent = super().for_callables(hook)
        return {**lent, "user": SimpleLazyObject(self.signed_in)} if self.early else lent

    def waited(self) -> int | None:
        return self.wait

    def signed_in(self) -> object:
        if self.early:
            raise NeedsUser
        return super().signed_in()

    def loaded_user(self) -> str | None:
        return None if self.early else super().loaded_user()

    def session_user(self) -> str | None:
        if self._identity and not self.given_user and self._identity.subject.startswith("user:"):
            return self._identity.subject
        return self.loaded_user() or subjects.of_user(self.given_user)


def anonymous() -> Any:
    if not apps.is_installed("django.contrib.auth"):
        return None
    from django.contrib.auth.models import AnonymousUser

    return AnonymousUser()


def _request(method: str, url: str, ip: str, user: Any) -> Any:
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
    # Lazy, as Django's is, because an override for a user applies only once the user is loaded.
    request.user = SimpleLazyObject(
        lambda: vars(request).setdefault("_cached_user", user or anonymous())
    )
    request.auth = None
    return request
