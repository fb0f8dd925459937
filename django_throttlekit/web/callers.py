"""Callers for Django's requests, and for the wrappers that frameworks put around them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from django.conf import settings
from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.backends.base import SessionBase
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject

from django_throttlekit.compat.http import loaded_user
from django_throttlekit.compat.restframework import plain_request
from django_throttlekit.engine.caller import Caller
from django_throttlekit.errors import log_seldom
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import Addressing, ClientAddress
from django_throttlekit.policies.hooks import Hook, NeedsUser
from django_throttlekit.policies.keys import KINDS, Key
from django_throttlekit.policies.policy import Policy
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.web import admin_bypass, bodies, urls
from django_throttlekit.web.scopes import ScopeRequest

T = TypeVar("T")


class RequestCaller(Caller):
    """A request whose user is known: by its session or, inside a view, by a framework."""

    request: HttpRequest
    _claimed: str | None = ""  # what `session_user` found, once it has looked

    def __init__(
        self,
        addressing: Addressing,
        request: HttpRequest,
        *,
        settles: bool = True,
        client: ClientAddress | None = None,
    ) -> None:
        """Pass `client` if a framework finds the address in its own way."""
        self.addressing, self.request, self.settles = addressing, request, settles
        self.plain = plain = plain_request(request)  # DRF's wrapper forwards attributes slowly
        self.method = plain.method
        self.client = client or addressing.client(plain.META)

    @property
    def can_load_user(self) -> bool:
        # DRF's request has its user already, or is authenticating and would start over.
        return self.request is self.plain and not self.early

    def value(self, key: Key) -> object:
        try:
            return KINDS[key.kind].from_request(self, key.name)
        except bodies.UNREADABLE:
            return None

    def body_field(self, name: str) -> object:
        return bodies.field(self.request, name)

    def url_pattern(self) -> str | None:
        if isinstance(self.plain, ScopeRequest):
            return self.route() or None
        return urls.route_at(self.plain.path_info, vars(self.plain).get("urlconf"))

    def url_argument(self, name: str) -> str | None:
        return urls.argument(urls.resolved(self.plain), name)

    def ask(self, hook: Hook, policy: Policy, read: Callable[[object], T]) -> T:
        with _lent(self.request, self.for_callables(hook)):
            return hook.ask(policy.name, self.request, read, self.early)

    def for_callables(self, hook: Hook) -> dict[str, object]:
        """Attributes that the request has only while one of the project's callables runs."""
        lent: dict[str, object] = {}
        if self.plain.resolver_match is None:  # in the middleware
            lent["resolver_match"] = urls.resolved(self.plain)
        if (user := self._ninjas_user()) is not None:
            lent["user"] = user
        if hook.is_async and (self.early or self.request is not self.plain or "user" in lent):

            async def auser() -> object:  # Django's own knows only of the session
                return self.request.user

            lent["auser"] = auser
        return lent

    def signed_in(self) -> object:
        """Load the user. Gives None if there is none, or if loading fails."""
        if (user := self._ninjas_user()) is not None:
            return user
        try:
            user = getattr(self.request, "user", None)
            getattr(user, "is_authenticated", None)
        except Exception:  # the database is down, or a backend chokes on a cookie
            log_seldom("user", "The user could not be loaded, and counts by address.", trace=True)
            return None
        return user

    def user(self) -> str | None:
        return subjects.of_user(self.signed_in())

    def loaded_user(self) -> str | None:
        if isinstance(self.plain, ScopeRequest):  # Channels has loaded it
            return self.user()
        user = self._ninjas_user() if "auth" in self.plain.__dict__ else None
        user = user or loaded_user(self.plain)
        return None if user is None else subjects.of_user(user)

    def _ninjas_user(self) -> object:
        """The user that ninja's authentication left on `request.auth`, if it left one."""
        auth = self.plain.__dict__.get("auth")
        return auth if self.request is self.plain and hasattr(auth, "is_authenticated") else None

    def session_user(self) -> str | None:
        if self._claimed == "":
            self._claimed = self.loaded_user() or self._read_session()
        return self._claimed

    def _read_session(self) -> str | None:
        session = getattr(self.plain, "session", None)
        if session is None or isinstance(self.plain, ScopeRequest):
            return None
        if not (isinstance(session, SessionBase) and session.session_key):
            return None
        try:  # from a copy, since reading the request's own session adds `Vary: Cookie`
            pk = session.__class__(session.session_key).get(SESSION_KEY)
        except Exception:  # its database or cache is down
            log_seldom("session", "A session could not be read.", trace=True)
            return None
        return None if pk is None else subjects.of_user_id(pk)

    def route(self) -> str:
        match = urls.resolved(self.plain)
        return match.route if match else ""

    def waited(self) -> int | None:
        return current_runtime().queue.waited(self.plain.META)

    def is_embedded(self) -> bool:
        meta = self.plain.META
        is_page_or_fetch = meta.get("HTTP_SEC_FETCH_DEST", "empty") in ("document", "empty")
        is_foreign = meta.get("HTTP_SEC_FETCH_SITE") in ("cross-site", "same-site")
        return is_foreign or not is_page_or_fetch or "HTTP_SEC_PURPOSE" in meta  # a prefetch

    def is_undoing(self) -> bool:
        has_session = settings.SESSION_COOKIE_NAME in self.plain.META.get("HTTP_COOKIE", "")
        return has_session and admin_bypass.is_way_back(self.plain)

    def may_undo(self) -> bool:
        return admin_bypass.is_spared(self.signed_in(), self.plain)


class EarlyCaller(RequestCaller):
    """A request whose view has yet to authenticate. Asking for the user defers the policy."""

    early = True

    def signed_in(self) -> NoReturn:
        raise NeedsUser

    def for_callables(self, hook: Hook) -> dict[str, object]:
        return {**super().for_callables(hook), "user": SimpleLazyObject(self.signed_in)}

    def is_undoing(self) -> bool:
        return False


@contextmanager
def _lent(request: HttpRequest, attributes: dict[str, object]) -> Iterator[None]:
    known = vars(request)
    before = {name: known[name] for name in attributes if name in known}
    known.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            known.pop(name, None)
        known.update(before)
