"""Real workers, under load, while their store fails."""

import itertools
import os
import signal
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.client import HTTPException

import pytest

from tests.support.servers import Memcached, Postgres, Redis, Sentinel, wait_for
from tests.support.site import Site

POLICIES = {
    "POLICIES": {
        "site": {"rate": "20/h", "paths": ["/ok/"]},
        "load": {"rate": "100000/s", "paths": ["/async/"], "algorithm": "fixed_window"},
    }
}
addresses = (f"198.51.{n // 250}.{n % 250}" for n in itertools.count())


@contextmanager
def load(site):
    seen, done = Counter(), threading.Event()

    def send():
        for _ in range(20_000):
            if done.wait(0.005):
                return
            seen[site.request("/async/").status] += 1

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()
    assert set(seen) == {200}


def survive(site, fault):
    """The host limits exactly while the store is away, and every worker then goes back to it."""
    site.everywhere("/async/", 200, 20)
    with load(site):
        with fault:
            site.everywhere("/async/", 200, 20)
            assert site.flood("/ok/", 100, ip=next(addresses)) == {200: 20, 429: 80}
            assert site.log().count("store is down") > site.log().count("back in use")
        wait_for(lambda: site.log().count("store is down") == site.log().count("back in use"))
    assert site.flood("/ok/", 100, ip=next(addresses)) == {200: 20, 429: 80}


@pytest.mark.parametrize("server", ["gunicorn", "uvicorn"])
def test_redis_is_killed_frozen_made_read_only_and_filled(server):
    with (
        Redis() as redis,
        Site(server, 2, THROTTLEKIT=POLICIES, CACHES={"default": redis.cache()}) as site,
    ):
        for fault in redis.stopped, redis.frozen, redis.read_only, redis.out_of_memory:
            survive(site, fault())
        assert site.log().count("store is down") == 4 * 2


def test_memcached_is_stopped_and_frozen():
    with (
        Memcached() as memcached,
        Site(workers=2, THROTTLEKIT=POLICIES, CACHES={"default": memcached.cache()}) as site,
    ):
        for fault in memcached.stopped, memcached.frozen:
            survive(site, fault())


def test_postgresql_is_stopped_and_frozen_and_no_denial_is_lost():
    cache = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "cache"}
    with Postgres() as postgres:
        database = postgres.database()
        with Site(
            workers=2,
            THROTTLEKIT=POLICIES,
            CACHES={"default": cache},
            DATABASES={"default": database},
        ) as site:
            site.manage("throttlekit", "block", "--ip", "203.0.113.9")
            for fault in postgres.stopped, postgres.frozen:
                survive(site, fault())
            with postgres.stopped():
                site.everywhere("/ok/", 403, 20, ip="203.0.113.9")  # by the last snapshot
        denied = "SELECT sum(count) FROM django_throttlekit_denial WHERE outcome = 'denied'"
        assert postgres.query(denied, database["NAME"]) == [(4 * 80,)]


def test_sentinel_fails_over_and_the_counts_go_along():
    with (
        Sentinel() as group,
        Site(workers=2, THROTTLEKIT=POLICIES, CACHES={"default": group.cache()}) as site,
    ):
        assert site.flood("/ok/", 15, ip="203.0.113.9") == {200: 15}
        wait_for(lambda: any(b"203.0.113.9" in key for key in group.replica.stored()))
        site.everywhere("/async/", 200, 20)
        with load(site):
            group.primary.stop()
            wait_for(lambda: site.log().count("back in use") == 2, 30)
        assert site.flood("/ok/", 15, ip="203.0.113.9") == {200: 5, 429: 10}


def test_a_worker_that_starts_while_redis_is_down_limits_and_then_goes_back():
    with Redis() as redis:
        redis.stop()
        with Site(workers=1, THROTTLEKIT=POLICIES, CACHES={"default": redis.cache()}) as site:
            assert site.flood("/ok/", 30) == {200: 20, 429: 10}
            redis.start()
            wait_for(lambda: "back in use" in site.log(), 5)
            assert site.request("/ok/", "203.0.113.9").status == 200
            assert any(b"203.0.113.9" in key for key in redis.stored())


@pytest.mark.parametrize("store", ["redis", "memcached", "embedded"])
def test_workers_killed_in_mid_request_leave_no_lock_and_no_key_without_expiry(
    request, redis_server, store
):
    server = redis_server if store == "redis" else request.getfixturevalue("memcached")
    cache = {} if store == "embedded" else {"CACHES": {"default": server.cache()}}
    with Site(workers=2, THROTTLEKIT=POLICIES, **cache) as site:

        def send():
            with suppress(OSError, HTTPException):
                site.flood("/async/", 400)

        sender = threading.Thread(target=send)
        site.everywhere("/async/", 200, 20)
        sender.start()
        site.request("/async/")
        for worker in site.pids()[1:]:
            os.kill(worker, signal.SIGKILL)
        sender.join()
        assert site.flood("/async/", 50) == {200: 50}
        assert "store is down" not in site.log()
    assert all(redis_server.call("PTTL", key) != -1 for key in redis_server.stored())
