"""Warns of settings that have no effect: django-ratelimit's, and misspellings of ours."""

from collections.abc import Iterator

from django.conf import settings

from django_throttlekit.errors import ConfigError

_SETTINGS = {
    "RATELIMIT_ENABLE": "Use THROTTLEKIT['ENABLED'].",
    "RATELIMIT_USE_CACHE": "Use THROTTLEKIT['CACHE'].",
    "RATELIMIT_VIEW": "Use THROTTLEKIT['DENIED_VIEW'], which takes (request, decision).",
    "RATELIMIT_EXCEPTION_CLASS": "Raise it from THROTTLEKIT['DENIED_VIEW'].",
    "RATELIMIT_FAIL_OPEN": "Use THROTTLEKIT['ON_STORE_ERROR'].",
    "RATELIMIT_IP_META_KEY": "Use THROTTLEKIT['TRUSTED_PROXIES'], and its 'CLIENT_IP_HEADER'.",
    "RATELIMIT_IPV6_MASK": "Use THROTTLEKIT['IPV6_PREFIX'].",
    "RATELIMIT_IPV4_MASK": "Give the policy a key callable that returns the network.",
    "RATELIMIT_CACHE_PREFIX": "Use the KEY_PREFIX of the cache that THROTTLEKIT['CACHE'] names.",
    "RATELIMIT_HASH_ALGORITHM": "Remove it: THROTTLEKIT has no choice of digest.",
}


def problems() -> Iterator[ConfigError]:
    for name, fix in _SETTINGS.items():
        if hasattr(settings, name):
            yield ConfigError("W002", name, getattr(settings, name), f"We do not read it. {fix}")
    for name in dir(settings):
        if name != "THROTTLEKIT" and name.replace("_", "").startswith("THROTTLEKIT"):
            reason = "We read only the dict THROTTLEKIT."
            yield ConfigError("W002", name, getattr(settings, name), reason)
    for index, entry in enumerate(settings.MIDDLEWARE):
        # By name, since the package may be gone. Before version 4 it was called `ratelimit`.
        if entry.removeprefix("django_") == "ratelimit.middleware.RatelimitMiddleware":
            reason = "It never sees our denials. Remove it, and use THROTTLEKIT['DENIED_VIEW']."
            yield ConfigError("W007", f"MIDDLEWARE[{index}]", entry, reason)
