"""A quota is never lost, on any store. These run with production's threads."""

import time
from threading import get_ident

import pytest
from django.core.cache import cache
from django.db import connection

from django_throttlekit import Plan, Policy, RateLimited, limiter, ratelimit
from django_throttlekit.models import QuotaUsage
from django_throttlekit.runtime import testparts
from django_throttlekit.runtime.lifetime import current_runtime, discard_runtime
from django_throttlekit.stores import selection
from django_throttlekit.stores.base import Busy
from django_throttlekit.stores.failover import breaker
from django_throttlekit.stores.host_lock import host_lock
from django_throttlekit.stores.memory import MemoryStore
from django_throttlekit.testing import manual_clock
from tests.project.views import ok
from tests.quotas.test_ledger import tables_missing
from tests.support import statuses
from tests.support.servers import Redis, wait_for
from tests.support.site import Site

MONTH = Policy("month", "20/month")
LOCMEM = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}


def served(times=25):
    current_runtime().stores.denial_cache.entries.clear()  # so that the store is asked
    return sum(limiter.hit(MONTH, "a").allowed for _ in range(times))


def billed():
    writer = current_runtime().writer
    wait_for(lambda: writer.thread.wake() or not writer.pending)
    return sum(row.used for row in QuotaUsage.objects.all())


@pytest.fixture
def own_redis(settings, production, monkeypatch):
    monkeypatch.setattr(breaker, "COOL_DOWN", 0.02)
    with Redis() as server:
        settings.CACHES = {"default": server.cache()}
        yield server
        discard_runtime()


def recovered():
    wait_for(lambda: limiter.usage(MONTH, "a") and not current_runtime().stores.primary.error)


def test_a_spent_quota_stays_spent_whatever_happens_to_redis(own_redis):
    assert served() == 20
    cache.clear()
    assert served() == 0
    own_redis.call("DEL", *own_redis.stored())  # as eviction does
    assert served() == 0
    with own_redis.stopped():
        assert served() == 0
        discard_runtime()  # a worker that has seen nothing
        assert served() == 0
    recovered()
    assert (served(), billed()) == (0, 20)


@pytest.mark.parametrize(("mode", "during"), [("local", 15), ("allow", 25), ("deny", 0)])
def test_what_is_served_during_an_outage_is_billed_and_counted(own_redis, configure, mode, during):
    configure(ON_STORE_ERROR=mode)
    assert served(5) == 5
    with own_redis.stopped():
        assert served() == during
        assert billed() == limiter.usage(MONTH, "a")[0].used == 5 + during
    recovered()
    assert served() == max(15 - during, 0)


@pytest.mark.parametrize("mode", ["local", "allow"])
@pytest.mark.parametrize("late", [False, True])
def test_settlements_grants_and_resets_cross_an_outage(own_redis, configure, mode, late):
    configure(ON_STORE_ERROR=mode)
    served(10)
    limiter.reset(MONTH, "a")
    before = limiter.reserve(MONTH, "a", 10)
    with own_redis.read_only():  # it keeps its data
        during, after = limiter.reserve(MONTH, "a", 4), limiter.reserve(MONTH, "a", 4)
        if late:
            for reservation in before, during, after:
                reservation.close()
            assert billed() == 28
        before.settle(1)
        during.settle(6)
        limiter.grant(MONTH, "a", 5)
    recovered()
    after.settle(2)
    assert billed() == 19
    wait_for(lambda: limiter.usage(MONTH, "a")[0].remaining == 16, 5)


@pytest.mark.parametrize("store", ["embedded", "memory", "memcached"])
def test_a_redeploy_onto_an_empty_store_grants_nothing(
    production, request, settings, configure, tmp_path, monkeypatch, store
):
    server = request.getfixturevalue(store) if store == "memcached" else None
    settings.CACHES = {"default": server.cache("PyMemcacheCache") if server else LOCMEM}
    for deploy, (times, passed) in enumerate([(12, 12), (25, 8), (25, 0)]):
        configure(STATE_DIR=tmp_path / str(deploy), CACHE="default" if store == "memory" else None)
        monkeypatch.setattr(selection, "_memory", MemoryStore())
        cache.clear()
        assert served(times) == passed
    assert billed() == 20
    cache.close()


def test_two_containers_with_no_cache_agree(tmp_path):
    def settings(name):
        policies = {"month": {"rate": "10/month", "paths": "/ok/"}}
        return {"POLICIES": policies, "STATE_DIR": str(tmp_path / name)}

    def left(site):
        return int(site.request("/ok/?status=429").headers["X-RateLimit-Remaining"])

    with Site(workers=1, THROTTLEKIT=settings("one")) as one:
        shared = {"DATABASES": one.settings["DATABASES"], "migrate": False}
        with Site(workers=1, THROTTLEKIT=settings("other"), **shared) as other:
            assert one.flood("/ok/", 3) == {200: 3}
            wait_for(lambda: left(other) == 7)
            assert other.flood("/ok/", 9) == {200: 7, 429: 2}
            wait_for(lambda: left(one) == 0)


def test_the_slot_of_a_dead_worker_lapses(on_redis, monkeypatch):
    monkeypatch.setattr(testparts, "scope", testparts.Scope())
    site = Site(CACHES={"default": on_redis.cache()})
    code = (
        "import os; from django_throttlekit import Policy, limiter\n"
        "held = limiter.reserve(Policy('one', concurrency=1), 'a')\n"
        "os.kill(os.getpid(), 9)"
    )
    assert site.manage("shell", "-c", code, check=False).returncode == -9
    site.__exit__()
    policy = Policy("one", concurrency=1)
    with manual_clock() as clock:
        with pytest.raises(RateLimited):
            limiter.reserve(policy, "a")
        clock.advance(60)
        limiter.reserve(policy, "a").close()


@pytest.mark.parametrize("mode", ["local", "allow"])
def test_a_quota_that_two_entry_points_name_is_billed_once_in_an_outage(
    own_redis, configure, mount, client, mode
):
    configure(ON_STORE_ERROR=mode, api={"rate": "20/month", "paths": "/a/"})
    mount(a=ratelimit(policy="api")(ok))
    assert statuses(client, "/a/", 1) == [200]
    with own_redis.stopped():
        assert (statuses(client, "/a/", 5), billed()) == ([200] * 5, 6)


def test_use_in_an_outage_reaches_the_store_though_its_worker_has_ended(own_redis):
    assert (served(1), billed()) == (1, 1)
    with own_redis.read_only():
        assert (served(), billed()) == (19, 20)
        discard_runtime()
    wait_for(lambda: limiter.usage(MONTH, "a")[0].used == 20)
    assert (served(), billed()) == (0, 20)


def test_use_that_a_store_counts_unaware_of_an_earlier_reset_is_not_taken_for_older(own_redis):
    served(1)
    older = limiter.reserve(MONTH, "a")
    limiter.reset(MONTH, "a")
    time.sleep(0.002)
    assert (served(2), billed()) == (2, 3)
    cache.clear()
    with tables_missing(connection):
        assert served(18) == 18
        older.close()
    assert billed() == 22
    assert (QuotaUsage.objects.get().used_since_reset, served()) == (20, 0)


def test_a_redis_that_restarts_from_a_snapshot_reopens_no_quota(own_redis):
    assert (served(2), billed()) == (2, 2)
    own_redis.call("SAVE")
    assert (served(), billed()) == (18, 20)
    with own_redis.stopped():
        assert served() == 0
    recovered()
    assert (limiter.usage(MONTH, "a")[0].used, served()) == (20, 0)


def test_credit_and_a_revocation_hold_in_an_outage_and_after_a_flush(own_redis):
    limiter.grant(MONTH, "a", 10, reference="a", lasting=True)
    assert served(22) == 22
    with own_redis.stopped():
        assert served(3) == 3
        assert limiter.revoke(MONTH, "a", "a") == 5
        assert served() == 0
    recovered()
    assert (served(), billed()) == (0, 25)


def test_usage_comes_from_the_ledger_while_the_store_is_too_contended(own_redis, monkeypatch):
    def busy(*args):
        raise Busy

    assert (served(5), billed()) == (5, 5)
    monkeypatch.setattr(current_runtime().stores.primary.store, "run", busy)
    [usage] = limiter.usage(MONTH, "a")
    assert (usage.used, usage.remaining, usage.limit) == (5, 15, 20)
    with pytest.raises(TimeoutError, match="too contended"):
        limiter.usage(Policy("window", "20/min"), "a")


def test_a_process_that_ends_goes_ahead_of_a_worker_that_is_frozen_with_the_host_lock(postgres):
    database = postgres.database()
    site = Site(DATABASES={"default": database})
    spend = (
        "import time; from django_throttlekit import Policy, limiter\n"
        "limiter.hit(Policy('m', '20/month'), 'a', 5); time.sleep(1)"
    )
    try:
        site.manage("migrate", "django_throttlekit")
        with host_lock(database, lambda: 1):
            site.shell(spend)
        assert site.shell("print([row.used for row in QuotaUsage.objects.all()])") == "[5]"
    finally:
        site.__exit__()


def test_a_warm_request_with_credit_makes_one_store_call_and_no_query(
    own_redis, django_assert_num_queries, monkeypatch
):
    policy = Policy("prepaid", plan=lambda subject: Plan("0/month", overage=5))
    limiter.grant(policy, "a", 5, lasting=True)
    assert limiter.hit(policy, "a")
    store, calls = current_runtime().stores.primary.store, []
    run = store.run
    monkeypatch.setattr(store, "run", lambda *call: calls.append(get_ident()) or run(*call))
    monkeypatch.setattr(current_runtime().ledger, "_read", None)
    with django_assert_num_queries(0):
        assert all(limiter.hit(policy, "a") for _ in range(9))
    assert calls.count(get_ident()) == 9
