"""Limits guesses at passwords, wherever `authenticate()` is called."""

import asyncio
import inspect
import time
from collections.abc import Mapping
from typing import final

from asgiref.sync import sync_to_async
from django.contrib.auth import get_backends
from django.contrib.auth.signals import user_logged_in
from django.db.models.signals import pre_save
from django.http import HttpRequest
from django.views.decorators.debug import sensitive_variables

from django_throttlekit import runtime
from django_throttlekit.compat.auth import watch_backend
from django_throttlekit.engine.outcome import Outcome, Violation
from django_throttlekit.engine.pipeline import adecide, decide
from django_throttlekit.engine.waiting import Patience
from django_throttlekit.logins import names, saves, watching
from django_throttlekit.logins.attempts import Attempt
from django_throttlekit.policies.logins import is_guarded

__all__ = ["AllauthAdapterMixin", "LoginGuard"]

_PATIENCE = 10  # the seconds for which a login waits for the verdicts on others

pre_save.connect(saves.on_save)
user_logged_in.connect(saves.on_login)


@final
class LoginGuard:
    """The first of AUTHENTICATION_BACKENDS. It signs nobody in, but can stop the others.

    It has no `get_user`, or the test client's `force_login` would choose it.
    """

    @sensitive_variables("credentials")
    def authenticate(self, request: HttpRequest | None = None, **credentials: object) -> None:
        if not (attempt := _begin(request, credentials)):
            return None
        patience = Patience(_PATIENCE)
        while True:
            outcome = decide(attempt.runtime, attempt.caller, attempt.bindings(patience.remains))
            if not (outcome.refusal and patience.remains):
                return _conclude(attempt, outcome)
            time.sleep(_pause(patience, outcome.refusal))

    @sensitive_variables("credentials")
    async def aauthenticate(
        self, request: HttpRequest | None = None, **credentials: object
    ) -> None:
        @sensitive_variables("credentials")  # on a thread, the one above does not reach this far
        def begin() -> Attempt | None:
            return _begin(request, credentials)

        if not (attempt := await sync_to_async(begin)()):
            return None
        patience = Patience(_PATIENCE)
        while True:
            bindings = attempt.bindings(patience.remains)
            outcome = await adecide(attempt.runtime, attempt.caller, bindings)
            if not (outcome.refusal and patience.remains):
                return _conclude(attempt, outcome)
            await asyncio.sleep(_pause(patience, outcome.refusal))


# Django works out each backend's signature at each login, unless it is written down.
vars(LoginGuard.authenticate)["__signature__"] = inspect.signature(LoginGuard.authenticate)


class AllauthAdapterMixin:
    """For allauth's account adapter: the guard limits passwords, and allauth still limits codes."""

    @sensitive_variables("credentials")
    def pre_authenticate(self, request: HttpRequest, **credentials: object) -> None:
        if not (is_guarded() and runtime.current().config.enabled):
            super().pre_authenticate(request, **credentials)  # type: ignore[misc]


def _begin(request: HttpRequest | None, credentials: Mapping[str, object]) -> Attempt | None:
    """None if there is nothing to judge."""
    watching.close_abandoned()
    live = runtime.ready()
    if not live.config.enabled or watching.is_checking():
        return None
    backends = [each for each in get_backends() if not isinstance(each, LoginGuard)]
    if (guessed := names.guessed_at(credentials, backends)) is None:
        return None
    attempt = Attempt(live, request, guessed)
    for backend in backends:
        attempt.sees_success &= watch_backend(type(backend), watching.watch, watching.awatch)
    return attempt


def _pause(patience: Patience, refusal: Violation) -> float:
    """Wait only while attempts that may yet succeed are all that fills a limit."""
    if refusal.over and all(status.reading.crowded for status in refusal.over):
        return patience.pause_after(refusal)
    patience.remains = False  # the last try is audited, and starts the penalty
    return 0


def _conclude(attempt: Attempt, outcome: Outcome) -> None:
    if outcome.refusal:
        watching.refuse(attempt, outcome)
    attempt.open(outcome)
    watching.latest.set(attempt)
