"""Limits guesses at passwords, wherever `authenticate()` is called."""

from django.http import HttpRequest
from django.views.decorators.debug import sensitive_variables

from django_throttlekit.logins.attempts import tries_left
from django_throttlekit.logins.guard import LoginGuard
from django_throttlekit.logins.policies import is_guarded
from django_throttlekit.runtime.lifetime import current_runtime

__all__ = ["AllauthAdapterMixin", "LoginGuard", "tries_left"]


class AllauthAdapterMixin:
    """For allauth's account adapter: the guard limits passwords, and allauth still limits codes."""

    @sensitive_variables("credentials")
    def pre_authenticate(self, request: HttpRequest, **credentials: object) -> None:
        if not (is_guarded() and current_runtime().config.enabled):
            super().pre_authenticate(request, **credentials)  # type: ignore[misc]
