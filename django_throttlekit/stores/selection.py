"""Picks the store by the cache's backend, and imports only the stores that are used."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS, caches
from django.core.cache.backends.base import BaseCache
from django.db import connections, router
from django.utils.module_loading import import_string

from django_throttlekit.core.lazy import Lazy
from django_throttlekit.core.types import Answer, Charge, Op
from django_throttlekit.stores.base import Store, StoreError
from django_throttlekit.stores.memory import MemoryStore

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

# The memory store outlives a change of settings, as the counters on a server would.
_memory = MemoryStore()


class LazyEmbeddedStore(Store):
    """The embedded store as a fallback, which is loaded when an outage first needs it."""

    name, reach = "embedded", "host"

    def __init__(self, build: Callable[[], Store]) -> None:
        self._store = Lazy(build)

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        try:
            store = self._store.get()
        except (ImportError, OSError) as error:  # as when the process can open no more files
            raise StoreError(repr(error)) from error
        return store.run(op, charges)

    def diagnose(self) -> list[str]:
        return self._store.get().diagnose()

    def close(self) -> None:
        if store := self._store.built:
            store.close()

    @contextmanager
    def closed_for_fork(self) -> Iterator[None]:
        with self._store.lock:
            store = self._store.built
            with store.closed_for_fork() if store else nullcontext():
                yield


def _embedded(state_dir: Path, filename: str) -> Store:
    from django_throttlekit.stores.embedded.store import EmbeddedStore

    return EmbeddedStore(state_dir, filename)


def _params(alias: str | None) -> dict[str, Any]:
    return dict(settings.CACHES[alias or DEFAULT_CACHE_ALIAS])


def backend(alias: str | None) -> type[BaseCache]:
    return import_string(_params(alias)["BACKEND"])  # type: ignore[no-any-return]


def family(alias: str | None) -> str:
    """The kind of the alias's backend. A subclass is of its parent's kind."""
    modules = [cls.__module__ for cls in backend(alias).__mro__]
    return next((_FAMILIES[module] for module in modules if module in _FAMILIES), "unknown")


def _prefix(alias: str | None, namespace: str) -> str:
    return ":".join(filter(None, [_params(alias).get("KEY_PREFIX"), namespace]))


def cache_server(alias: str | None, timeout: float, namespace: str = "") -> Store | None:
    """The store on the cache's own server, if it has one. `namespace` prefixes its keys."""
    kind, prefix = family(alias), _prefix(alias, namespace)
    if kind == "redis":
        from django_throttlekit.stores.redis.store import RedisStore

        cache = caches.create_connection(alias or DEFAULT_CACHE_ALIAS)
        return RedisStore(cache, f"{prefix}:tk:".lstrip(":"), timeout)
    if kind == "memcached" or (kind == "unknown" and alias):
        from django_throttlekit.stores.cache import CacheStore
        from django_throttlekit.stores.memcached import memcached

        build = memcached if kind == "memcached" else CacheStore
        return build(backend(alias), {**_params(alias), "KEY_PREFIX": prefix}, timeout)
    return None


def choose(alias: str | None, state_dir: Path, timeout: float, namespace: str = "") -> list[Store]:
    """The store to use, then its fallbacks on this host. None connects yet."""
    kind, prefix = family(alias), _prefix(alias, namespace)
    embedded = partial(_embedded, state_dir, _filename(prefix))
    local: list[Store] = [LazyEmbeddedStore(embedded), _memory]
    if server := cache_server(alias, timeout, namespace):
        return [server, *local]
    if kind == "database":
        cache: Any = caches.create_connection(alias or DEFAULT_CACHE_ALIAS)
        database = router.db_for_write(cache.cache_model_class)
        # SQLite has one writer, so a second connection would wait on the request's own transaction.
        if connections[database].vendor != "sqlite":
            from django_throttlekit.stores.database import DatabaseStore

            return [DatabaseStore(database, prefix, timeout), *local]
    return local[::-1] if kind == "locmem" and alias else [embedded(), _memory]


def _filename(prefix: str) -> str:
    """Name the embedded file for what survives a deploy, and differs between projects."""
    database = settings.DATABASES.get("default", {})
    name = str(database.get("NAME", ""))
    if "sqlite" in database.get("ENGINE", ""):
        name = os.path.realpath(name)
    module = settings.SETTINGS_MODULE or os.environ.get("DJANGO_SETTINGS_MODULE", "project")
    project = [module, name, database.get("HOST") or "", str(database.get("PORT") or ""), prefix]
    return f"{module}-{hashlib.sha256(repr(project).encode()).hexdigest()[:16]}.sqlite3"
