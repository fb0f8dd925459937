"""Each fails when a Redis client or a cache backend changes a private name that we use."""

import select

import pytest
import redis
import valkey
from django.core.cache import caches

from django_throttlekit.compat.redis import (
    cache_client,
    descriptor,
    forced_primary_host,
    server_urls,
)


@pytest.mark.parametrize("library", [redis, valkey])
def test_a_reply_makes_the_descriptor_readable(library, redis_server):
    connection = library.Connection(host="127.0.0.1", port=redis_server.port)
    connection.send_command("ECHO", "a")
    assert select.select([descriptor(connection)], [], [], 20)[0]
    assert connection.read_response() == b"a"
    connection.disconnect()


@pytest.mark.parametrize(
    "backend",
    [
        "django.core.cache.backends.redis.RedisCache",
        "django_redis.cache.RedisCache",
        "django_valkey.cache.ValkeyCache",
    ],
)
def test_a_cache_gives_the_pool_of_its_primary(settings, backend):
    # URLs that no other test uses, since django-redis keeps one pool for each.
    urls = ["redis://127.0.0.1:1/7", "redis://127.0.0.1:2/7"]
    settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": urls}}
    client = cache_client(caches.create_connection("default"))
    assert client.get_client(write=True).connection_pool.connection_kwargs["port"] == 1
    if backend.startswith("django_"):
        assert server_urls(client) == urls


@pytest.mark.skipif(redis.VERSION < (6,), reason="older clients have no such option")
def test_a_sentinel_manager_keeps_the_host_that_it_was_given():
    assert forced_primary_host(redis.Sentinel([], force_master_ip="127.0.0.2")) == "127.0.0.2"
