"""Finds the current tenant from the cache's KEY_FUNCTION, so that tenants count apart."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import cache

from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS
from django.core.cache.backends.base import get_key_func
from django.core.signals import setting_changed
from django.dispatch import receiver

from django_throttlekit.errors import log_seldom
from django_throttlekit.policies import subjects


@cache
def finder(alias: str | None) -> Callable[[], str] | None:
    """A function that gives the present tenant's part of a subject, or "" outside any tenant.

    None if the cache has no KEY_FUNCTION. One that always makes the same key has no tenants.
    """
    params = settings.CACHES[alias or DEFAULT_CACHE_ALIAS]
    if not params.get("KEY_FUNCTION"):
        return None
    make_key = get_key_func(params["KEY_FUNCTION"])

    def probe() -> list[str]:
        try:
            return str(make_key("throttlekit", params.get("KEY_PREFIX", ""), 1)).split(":")
        except Exception:  # it may know of no key outside a tenant
            log_seldom("tenant", "The cache's KEY_FUNCTION failed.", every=3600, trace=True)
            return []

    with ThreadPoolExecutor(1) as thread:  # a new thread and context belong to no tenant
        outside = thread.submit(Context().run, probe).result()

    def find() -> str:
        words = probe()
        if words == outside or not words:
            return ""
        # The part of the key that differs is the tenant's name.
        own = [word for word, other in zip(words, outside, strict=False) if word != other]
        return subjects.of_tenant(
            own[0] if len(own) == 1 and len(words) == len(outside) else ":".join(words)
        )

    return find


def current(alias: str | None) -> str:
    find = finder(alias)
    return find() if find else ""


@receiver(setting_changed)
def _on_setting_changed(**kwargs: object) -> None:
    finder.cache_clear()
