"""The cache's backend picks the store."""

import hashlib
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS, caches
from django.db import connections, router
from django.utils.module_loading import import_string

from django_throttlekit.stores.base import Store
from django_throttlekit.stores.cache import CacheStore
from django_throttlekit.stores.database import DatabaseStore
from django_throttlekit.stores.embedded import EmbeddedStore
from django_throttlekit.stores.memory import MemoryStore
from django_throttlekit.stores.redis.store import RedisStore

_FAMILIES = {
    "django_redis.cache": "redis",
    "django_valkey.cache": "redis",
    "django_valkey.cluster_cache.cache": "redis",
    "django.core.cache.backends.redis": "redis",
    "django.core.cache.backends.memcached": "memcached",
    "django.core.cache.backends.db": "database",
    "django.core.cache.backends.locmem": "locmem",
    "django.core.cache.backends.filebased": "local",
    "django.core.cache.backends.dummy": "local",
}

# These outlive a change of settings, as the counters on a server would.
memories: dict[str, MemoryStore] = {}


def family(alias: str | None) -> str:
    """The kind of the alias's backend. A subclass is of its parent's kind."""
    backend = import_string(settings.CACHES[alias or DEFAULT_CACHE_ALIAS]["BACKEND"])
    kinds = (_FAMILIES[cls.__module__] for cls in backend.__mro__ if cls.__module__ in _FAMILIES)
    return next(kinds, "unknown")


def choose(
    alias: str | None, state_dir: Path, timeout: float, *, testing: bool, namespace: str = ""
) -> list[Store]:
    """The store to use, then those that stand in for it on this host. None connects yet."""
    params = settings.CACHES[alias or DEFAULT_CACHE_ALIAS]
    backend, kind = import_string(params["BACKEND"]), family(alias)
    prefix = ":".join(filter(None, [params.get("KEY_PREFIX"), namespace]))
    local: list[Store] = [memories.setdefault(namespace, MemoryStore())]
    if not testing:
        local.insert(0, EmbeddedStore(state_dir, _filename(prefix)))

    if kind == "redis":
        cache = caches.create_connection(alias or DEFAULT_CACHE_ALIAS)
        return [RedisStore(cache, f"{prefix}:tk:".lstrip(":"), timeout), *local]
    if kind == "memcached" or (kind == "unknown" and alias):
        return [CacheStore(backend, {**params, "KEY_PREFIX": prefix}, timeout), *local]
    if testing:
        if not hasattr(backend.clear, "empties_counters"):
            backend.clear = _emptying_counters(backend.clear)
        return local
    if kind == "database":
        entry = backend(params["LOCATION"], params).cache_model_class
        database = router.db_for_write(entry)
        # SQLite has one writer, so a second connection would wait on the request's own transaction.
        if connections[database].vendor != "sqlite":
            return [DatabaseStore(database, prefix, timeout), *local]
    return local[::-1] if kind == "locmem" and alias else local


def _filename(prefix: str) -> str:
    """Named for what stays the same over a deploy, and differs between projects."""
    database = settings.DATABASES.get("default", {})
    name = str(database.get("NAME", ""))
    if "sqlite" in database.get("ENGINE", ""):
        name = os.path.realpath(name)
    module = settings.SETTINGS_MODULE or os.environ.get("DJANGO_SETTINGS_MODULE", "project")
    project = [module, name, database.get("HOST") or "", str(database.get("PORT") or ""), prefix]
    return f"{module}-{hashlib.sha256(repr(project).encode()).hexdigest()[:16]}.sqlite3"


def _emptying_counters(clear: Callable[..., Any]) -> Callable[..., Any]:
    """Test suites call `cache.clear()` to forget limits, and a cache sends no signal for that."""

    @wraps(clear)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for memory in memories.values():
            memory.clear()
        return clear(*args, **kwargs)

    vars(wrapper)["empties_counters"] = True
    return wrapper
