"""The guard's place in `authenticate()`: before the backends, and around each of them."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NoReturn, final

from asgiref.sync import sync_to_async
from django.core.exceptions import BadRequest, ImproperlyConfigured, PermissionDenied
from django.db import InterfaceError, OperationalError
from django.views.decorators.debug import sensitive_variables

from django_throttlekit.compat.auth import Backends
from django_throttlekit.compat.restframework import plain_request
from django_throttlekit.core.cancellation import shielded
from django_throttlekit.engine.outcome import Outcome, RateLimited, Violation
from django_throttlekit.engine.pipeline import adecide, decide
from django_throttlekit.engine.waiting import Backoff
from django_throttlekit.logins import names
from django_throttlekit.logins.attempts import Attempt
from django_throttlekit.logins.policies import GUARD, is_guarded
from django_throttlekit.runtime.lifetime import ready_runtime
from django_throttlekit.web import frameworks
from django_throttlekit.web.state import open_state

_TIMEOUT = 10  # the seconds for which a login waits for the verdicts on others

# True while a backend checks a guess. What that backend does is part of the same attempt.
checking: ContextVar[bool] = ContextVar("throttlekit_checking", default=False)


def with_guard(backends: Backends) -> Iterator[tuple[Any, str]]:
    """The backends for one call of `authenticate()`: the guard, and then the others, watched."""
    backends = list(backends)
    guard = LoginGuard([backend for backend, _path in backends])
    if backends and is_guarded() and not checking.get():
        yield guard, GUARD
    for place, (backend, path) in enumerate(backends, 1):
        attempt, is_last = guard.attempt, place == len(backends)
        yield _Watched(backend, attempt, is_last) if attempt else backend, path


@final
class LoginGuard:
    """List this in AUTHENTICATION_BACKENDS. It signs nobody in, but can stop the others."""

    def __init__(self, backends: Sequence[Any] | None = None) -> None:
        if backends is None:  # Django found it in the setting, where our app does not leave it
            raise ImproperlyConfigured(
                f'List {GUARD!r} by that name, and add "django_throttlekit" to INSTALLED_APPS.'
            )
        self._backends = backends
        self.attempt: Attempt | None = None  # None if the credentials are no guess

    @sensitive_variables("credentials")
    def authenticate(self, request: object, /, **credentials: object) -> None:
        if not (attempt := self._begin(request, credentials)):
            return None
        backoff = Backoff(_TIMEOUT)
        while True:
            attempt.caller.waiting = backoff.remains
            outcome = decide(attempt.runtime, attempt.caller, attempt.bindings)
            if not (outcome.refusal and backoff.remains):
                return _admit(attempt, outcome)
            time.sleep(_pause(backoff, outcome.refusal))

    @sensitive_variables("credentials")
    async def aauthenticate(self, request: object, /, **credentials: object) -> None:
        @sensitive_variables("credentials")  # on a thread, the one above does not reach this far
        def begin() -> Attempt | None:
            return self._begin(request, credentials)

        if not (attempt := await sync_to_async(begin)()):
            return None
        backoff = Backoff(_TIMEOUT)
        while True:
            attempt.caller.waiting = backoff.remains
            outcome = await adecide(attempt.runtime, attempt.caller, attempt.bindings)
            if not (outcome.refusal and backoff.remains):
                return _admit(attempt, outcome)
            await asyncio.sleep(_pause(backoff, outcome.refusal))

    def _begin(self, request: object, credentials: Mapping[str, object]) -> Attempt | None:
        runtime = ready_runtime()
        guessed = names.guessed_at(credentials, self._backends) if runtime.config.enabled else None
        if guessed is not None:
            self.attempt = Attempt(runtime, request, guessed)
        return self.attempt


class _Watched:
    """Stands around one backend, and settles the attempt if that backend ends it."""

    def __init__(self, backend: Any, attempt: Attempt, is_last: bool) -> None:
        self._backend, self._attempt, self._is_last = backend, attempt, is_last

    @sensitive_variables("credentials")
    def authenticate(self, request: object, /, **credentials: object) -> Any:
        token = checking.set(True)
        try:
            user = self._backend.authenticate(request, **credentials)
        except BaseException as error:
            self._raised(error)
            raise
        finally:
            checking.reset(token)
        return self._answered(user)

    @sensitive_variables("credentials")
    async def aauthenticate(self, request: object, /, **credentials: object) -> Any:
        token = checking.set(True)
        try:
            user = await self._backend.aauthenticate(request, **credentials)
        except BaseException as error:  # also a client that hangs up: its wait told it enough
            await shielded(sync_to_async(self._raised)(error))
            raise
        finally:
            checking.reset(token)
        return await shielded(sync_to_async(self._answered)(user))

    def _raised(self, error: BaseException) -> None:
        """A database that is down has checked no password, unless an earlier backend has."""
        if isinstance(error, OperationalError | InterfaceError) and not self._attempt.missed:
            self._attempt.refund()
        else:
            self._attempt.fail()

    def _answered(self, user: Any) -> Any:
        if user is None:
            self._attempt.missed = True
            if self._is_last:
                self._attempt.fail()
        elif (outcome := self._attempt.succeed(user)).refusal:
            _refuse(self._attempt, outcome)
        return user


def _pause(backoff: Backoff, refusal: Violation) -> float:
    """Wait only while attempts that may yet succeed are all that fills a limit."""
    if refusal.over and all(status.reading.only_pending for status in refusal.over):
        return backoff.pause_after(refusal)
    backoff.remains = False  # the last try is audited, and starts the penalty
    return 0


def _admit(attempt: Attempt, outcome: Outcome) -> None:
    attempt.open(outcome)
    if outcome.refusal:
        attempt.fail()
        _refuse(attempt, outcome)


class LoginRefused(RateLimited, BadRequest):
    """Raised in a middleware, where nothing of ours can answer it, this is a 400 and not a 500."""


def _refuse(attempt: Attempt, outcome: Outcome) -> NoReturn:
    """Raise RateLimited if something will answer it, and otherwise make the login fail."""
    request, served = attempt.caller.request, attempt.caller.served
    frameworks.expect_rate_limited()
    if request and plain_request(request) is not request:
        raise _drf_error()(outcome.decision, outcome)
    if served:
        answered = served.resolver_match is not None  # only a view's exceptions reach middleware
    else:
        answered = bool(request and open_state(request))  # that of a decorator
    raise LoginRefused(outcome.decision, outcome) if answered else PermissionDenied


@cache
def _drf_error() -> type[RateLimited]:
    """After an exception that is not its own, DRF authenticates anew whenever it needs the user."""
    from rest_framework.exceptions import APIException

    return type("RateLimited", (RateLimited, APIException), {"status_code": 429})
