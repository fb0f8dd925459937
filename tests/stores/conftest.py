import pytest
from django.db import connections

from django_throttlekit.models import LedgerMark, QuotaUsage
from django_throttlekit.runtime import testparts
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores import selection
from django_throttlekit.testing import isolated
from tests.support.mariadb import mariadb  # noqa: F401
from tests.support.site import Site

STORES = [
    *("memory", "embedded", "django-redis", "django", "valkey", "replicas", "sentinel", "shards"),
    *("cluster", "pymemcache", "pylibmc", "memcacheds", "third-party", "database", "mariadb"),
]
# The arithmetic exists twice, in Python and in Lua. The other stores only carry its bytes.
TWINS = ["memory", "django-redis"]


def on(*names):
    """Runs a test on these stores only."""
    return pytest.mark.parametrize("store", names, indirect=True)


def migrated(server):
    database = server.database()
    site = Site(DATABASES={"default": database})
    site.manage("migrate", "django_throttlekit")
    site.__exit__()
    return database


@pytest.fixture(scope="session")
def counters_database(postgres):
    return migrated(postgres)


@pytest.fixture(scope="session")
def counters_mariadb(mariadb):  # noqa: F811
    return migrated(mariadb)


class CacheRouter:
    def db_for_write(self, model, **hints):
        return "counters" if model._meta.app_label == "django_cache" else None


def cache_for(name, fixture):
    if name in ("memory", "embedded"):
        return {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
    if name in ("sentinel", "cluster"):
        return fixture(name).cache()
    if name in ("pymemcache", "pylibmc"):
        return fixture("memcached").cache(
            "PyLibMCCache" if name == "pylibmc" else "PyMemcacheCache"
        )
    if name == "memcacheds":  # one server, under two names
        cache = fixture("memcached").cache()
        return {**cache, "LOCATION": [cache["LOCATION"], f"localhost:{fixture('memcached').port}"]}
    if name in ("database", "mariadb"):
        return {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "cache"}
    first = fixture("redis_server")
    if name in ("replicas", "shards"):
        options = {"CLIENT_CLASS": "django_redis.client.ShardClient"} if name == "shards" else {}
        return first.cache(LOCATION=[first.url, fixture("second_redis").url], OPTIONS=options)
    backends = {
        "django-redis": "django_redis.cache.RedisCache",
        "django": "django.core.cache.backends.redis.RedisCache",
        "valkey": "django_valkey.cache.ValkeyCache",
        "third-party": "tests.support.backend.ForeignCache",
    }
    return first.cache(backends[name])


@pytest.fixture
def use_store(request, settings, monkeypatch, configure, django_db_setup, django_db_blocker):
    """Makes the named store the one in use, as it would be outside a test runner."""

    def use(name, timeout=5, **changes):
        """`changes` are to the settings of the database, or else to those of the cache."""
        in_database = name in ("database", "mariadb")
        cache = cache_for(name, request.getfixturevalue)
        settings.CACHES = {"default": cache if in_database else {**cache, **changes}}
        configure(CACHE=None if name == "embedded" else "default", STORE_TIMEOUT=timeout)
        if in_database:
            given = {"default": {**request.getfixturevalue(f"counters_{name}"), **changes}}
            monkeypatch.setitem(
                connections.settings, "counters", connections.configure_settings(given)["default"]
            )
            settings.DATABASE_ROUTERS = [CacheRouter()]
            connections["counters"] = connections.create_connection("counters")
        monkeypatch.setattr(selection, "_memory", testparts.scope.memory)
        monkeypatch.setattr(
            testparts,
            "_stores",
            lambda c: selection.choose(
                c.cache, c.state_dir, c.store_timeout, testparts.scope.namespace
            ),
        )
        runtime = current_runtime()
        # No stored policies, and no audit: these tests are of the stores alone.
        monkeypatch.setattr(type(runtime.loader), "stale", False)
        monkeypatch.setattr(runtime.audit, "record", lambda *args: None)
        return runtime.stores.primary

    with django_db_blocker.unblock():
        with isolated():  # inside the patches, which it needs to clear up
            yield use
        for ledger in QuotaUsage, LedgerMark:  # no transaction takes back what quotas have billed
            # With only these tests selected, pytest-django makes no tables.
            if ledger._meta.db_table in connections["default"].introspection.table_names():
                ledger.objects.all().delete()


@pytest.fixture(params=STORES)
def store(request, use_store):
    breaker = use_store(request.param)
    yield breaker
    assert not breaker.changes, "the test was served by a fallback"
