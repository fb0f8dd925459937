"""Checks of the login guard's place and its policies."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import import_string

from django_throttlekit.errors import ConfigError, unknown
from django_throttlekit.logins.policies import DEFAULTS, FIXED, GUARD, is_guarded
from django_throttlekit.policies.policy import Policy

_SETTING = "AUTHENTICATION_BACKENDS"


def problems(policies: Mapping[str, Policy], has_middleware: bool) -> Iterator[ConfigError]:
    yield from _allauth()
    backends = list(settings.AUTHENTICATION_BACKENDS)
    for path in filter(_is_guard_by_another_name, backends):
        yield ConfigError("E021", _SETTING, path, f"Only {GUARD!r} brings the policies. List that.")
    if not is_guarded():
        for policy in (policies[name] for name in DEFAULTS if name in policies):
            if not (policy.paths or policy.views):
                reason = f"Only the guard applies it. Add {GUARD!r} to {_SETTING}."
                yield ConfigError("W023", policy.where, dict(policy.options), reason)
        return
    if not backends:
        reason = "It signs nobody in. Add 'django.contrib.auth.backends.ModelBackend' below it."
        yield ConfigError("E021", _SETTING, GUARD, reason)
    yield from _policies(policies)
    if not has_middleware:
        reason = (
            "Without our middleware, a lockout looks like a wrong password and no browser is "
            "remembered. Add RateLimitMiddleware to the end of MIDDLEWARE."
        )
        yield ConfigError("W022", _SETTING, GUARD, reason)


def _is_guard_by_another_name(path: str) -> bool:
    if not path.startswith("django."):  # Django's may need an app that is absent
        with suppress(ImportError, TypeError):
            return issubclass(import_string(path), import_string(GUARD))
    return False


def _allauth() -> Iterator[ConfigError]:
    """allauth has one limit, `login_failed`, for both passwords and second factors."""
    if not apps.is_installed("allauth.account"):
        return
    theirs = import_module("allauth.account.app_settings")
    limit, where = theirs.RATE_LIMITS.get("login_failed"), "ACCOUNT_RATE_LIMITS['login_failed']"
    by_key = "/key" in (limit or "")
    if not by_key and apps.is_installed("allauth.mfa"):
        reason = (
            "With no limit by key, whoever has a password can guess second-factor codes without "
            "end. Remove this entry, or the setting if it is False, to get allauth's limit back."
        )
        yield ConfigError("W024", where, limit, reason)
    stock = import_module("allauth.account.adapter").DefaultAccountAdapter.pre_authenticate
    if by_key and is_guarded() and import_string(theirs.ADAPTER).pre_authenticate is stock:
        reason = (
            "allauth applies it to passwords before the guard, so any stranger can lock an "
            "account's owner out. Keep it, since it also limits second factors, and put "
            "django_throttlekit.auth.AllauthAdapterMixin first among the bases of ACCOUNT_ADAPTER."
        )
        yield ConfigError("W024", where, limit, reason)


def _policies(policies: Mapping[str, Policy]) -> Iterator[ConfigError]:
    for name, policy in policies.items():
        if name in DEFAULTS:
            for option in FIXED:
                if (value := policy.options.get(option)) != DEFAULTS[name].get(option):
                    reason = "The guard decides what is counted, and by whom. Remove this option."
                    yield ConfigError("E022", f"{policy.where}[{option!r}]", value, reason)
        elif name.lower().startswith("login:") and not (policy.paths or policy.views):
            reason = f"The guard does not apply it. {unknown(name, DEFAULTS)}"
            yield ConfigError("W023", "THROTTLEKIT['POLICIES']", name, reason)
