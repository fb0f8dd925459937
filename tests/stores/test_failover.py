import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import fakeredis
import pytest
from asgiref.sync import async_to_sync

from django_throttlekit import Policy, limiter
from django_throttlekit.models import Denial
from django_throttlekit.runtime.lifetime import current_runtime, discard_runtime
from django_throttlekit.stores.failover import breaker, denial_cache
from django_throttlekit.testing import isolated, manual_clock
from tests.support import statuses
from tests.support.servers import Memcached, Redis, free_port, wait_for

POLICY = Policy("p", "2/h")


@pytest.fixture
def dead_redis(settings):
    settings.CACHES = {
        "default": {
            "BACKEND": "django_redis.cache.RedisCache",
            "LOCATION": f"redis://127.0.0.1:{free_port()}",
        }
    }


@pytest.mark.parametrize("path", ["/ok/", "/api/"])
@pytest.mark.parametrize(
    ("mode", "expected"), [("local", [200, 200, 429]), ("allow", [200] * 3), ("deny", [503] * 3)]
)
def test_a_store_error_takes_the_way_that_is_set(
    db, dead_redis, configure, web, path, mode, expected
):
    policy = {"rate": "2/h", "paths": "/*", "key": "user"}
    configure(site=policy, ON_STORE_ERROR=mode)
    assert statuses(web, path, 3) == expected
    configure(
        own={**policy, "on_store_error": mode}, ON_STORE_ERROR="allow" if mode == "deny" else "deny"
    )
    assert statuses(web, path, 3) == expected
    assert Denial.objects.filter(outcome="unavailable").exists() == (mode == "deny")


def test_a_dry_run_never_fails_closed(dead_redis):
    assert limiter.hit(Policy("p", "1/h", dry_run=True, on_store_error="deny"), "a")


def test_a_reset_says_when_the_store_is_down(dead_redis):
    assert limiter.reset(POLICY, "a") is False


@pytest.mark.parametrize("hit", [limiter.hit, async_to_sync(limiter.ahit)], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("server", "fault"),
    [
        *((Redis, f) for f in ("stopped", "frozen", "read_only", "out_of_memory")),
        (Memcached, "stopped"),
        (Memcached, "frozen"),
    ],
)
def test_an_outage_is_limited_locally_logged_once_and_recovered_from(
    production, settings, monkeypatch, caplog, server, fault, hit
):
    monkeypatch.setattr(breaker, "COOL_DOWN", 0.05)
    with server() as running:
        settings.CACHES = {"default": running.cache()}
        monkeypatch.setattr(type(current_runtime().loader), "stale", False)
        hit(POLICY, "warm")
        with getattr(running, fault)():
            assert [hit(POLICY, "a").allowed for _ in range(3)] == [True, True, False]
            time.sleep(0.06)
            assert not hit(POLICY, "a")  # a probe has failed
        wait_for(lambda: "is back" in caplog.text, 10)  # with no further traffic
        assert not hit(POLICY, "a")
        messages = [record.getMessage() for record in caplog.records]
        assert [("is down" in m, "is back" in m) for m in messages] == [
            (True, False),
            (False, True),
        ]
        discard_runtime()


def test_a_burst_past_the_pool_is_counted_exactly_on_few_connections(on_redis, configure):
    configure(STORE_TIMEOUT=5)
    policy, before = Policy("p", "300/h"), on_redis.call("INFO")["total_connections_received"]

    async def burst():
        return await asyncio.gather(*(limiter.ahit(policy, "a") for _ in range(400)))

    with ThreadPoolExecutor(100) as pool:
        threads = pool.map(lambda _: limiter.hit(policy, "a"), range(400))
        assert sum(map(bool, [*async_to_sync(burst)(), *threads])) == 300
    assert on_redis.call("INFO")["total_connections_received"] - before <= 16 + 1
    assert not current_runtime().stores.primary.changes


@pytest.mark.parametrize("name", ["django-redis", "sentinel", "cluster", "pymemcache", "database"])
def test_a_worker_whose_threads_are_busy_does_not_blame_its_store(use_store, name):
    primary, done = use_store(name, timeout=0.25), threading.Event()

    def compute():
        while not done.is_set():
            pass

    with ThreadPoolExecutor(3) as pool:
        try:
            for _ in range(3):
                pool.submit(compute)
            allowed = [limiter.hit(POLICY, "a").allowed for _ in range(3)]
        finally:
            done.set()
    assert (allowed, list(primary.changes)) == ([True, True, False], [])


def test_a_store_too_busy_to_answer_denies_and_is_no_outage(monkeypatch):
    monkeypatch.setattr(breaker, "PATIENCE", 0.01)
    primary = current_runtime().stores.primary
    permits = primary.circuit("a").permits
    permit = permits.get()
    decision = limiter.hit(POLICY, "a")
    permits.put(permit)
    assert (decision.allowed, decision.retry_after, primary.error) == (False, 1, None)
    assert limiter.hit(POLICY, "a").remaining == 1


@pytest.mark.usefixtures("production")
class TestMemoryOfDenials:
    @pytest.fixture
    def calls(self, on_redis, monkeypatch):
        """Redis's count of script calls. Denials are remembered for long, and nothing polls."""
        monkeypatch.setattr(denial_cache, "_TRUSTED_MS", 60_000)
        monkeypatch.setattr(type(current_runtime().loader), "stale", False)
        assert [limiter.hit(POLICY, "a").allowed for _ in range(3)] == [True, True, False]
        start = on_redis.script_calls()
        return lambda: on_redis.script_calls() - start

    def test_a_flood_stays_off_redis_and_its_wait_and_count_stay_true(self, calls):
        waits = [limiter.hit(POLICY, "a").retry_after for _ in range(10_000)]
        assert calls() == 0
        assert waits == sorted(waits, reverse=True)
        assert waits[0] > waits[-1] >= limiter.peek(POLICY, "a").retry_after - 0.001
        assert sum(tally.count for tally in current_runtime().audit.buffer.values()) == 10_001

    def test_it_answers_only_for_the_same_rate_and_cost(self, calls):
        assert limiter.hit(POLICY, "a", cost=0)
        assert limiter.hit(Policy("p", "3/h"), "a")

    def test_it_never_serves_a_peek_a_manual_clock_or_a_refundable_policy(self, calls):
        limiter.peek(POLICY, "a")
        with manual_clock():
            limiter.hit(POLICY, "a")
        refundable = Policy("q", "0/h", count_if=401)
        for _ in range(2):
            limiter.hit(refundable, "a")
        assert calls() == 4

    def test_a_local_reset_clears_it(self, calls):
        limiter.reset(POLICY, "a")
        assert limiter.hit(POLICY, "a")

    def test_it_ends_with_the_wait(self, calls):
        quick = Policy("quick", "1/200ms")
        limiter.hit(quick, "a")
        time.sleep(limiter.hit(quick, "a").retry_after)
        assert limiter.hit(quick, "a")

    def test_a_reset_elsewhere_is_seen_within_a_second(self, on_redis):
        assert [limiter.hit(POLICY, "a").allowed for _ in range(3)] == [True, True, False]
        on_redis.call("FLUSHALL")
        time.sleep(1)
        assert limiter.hit(POLICY, "a")

    def test_it_is_bounded(self, calls, monkeypatch):
        monkeypatch.setattr(denial_cache, "MAX_DENIALS", 50)
        for subject in range(200):
            limiter.hit(POLICY, subject, cost=3)
        assert len(current_runtime().stores.denial_cache.entries) <= 50


def test_a_pause_of_redis_loses_no_slot_no_refund_and_no_lockout(production, on_redis, monkeypatch):
    monkeypatch.setattr(type(current_runtime().loader), "stale", False)
    policy, strict = Policy("p", "5/h", concurrency=5), Policy("strict", "1/h", penalty="1day")
    assert [limiter.hit(strict, "b").allowed for _ in range(2)] == [True, False]
    with ExitStack() as requests:
        reservations = [requests.enter_context(limiter.reserve(policy, "a")) for _ in range(5)]
        with on_redis.frozen():
            for reservation in reservations:
                reservation.settle(0)
            requests.close()
            assert limiter.peek(strict, "b").retry_after > 86_000
    wait_for(lambda: not current_runtime().stores._recovery.pending)
    discard_runtime()  # so that only Redis knows
    with limiter.reserve(policy, "a", cost=5):
        assert not current_runtime().stores.primary.changes


def test_a_projects_tests_may_run_on_fakeredis(settings):
    options = {"CONNECTION_POOL_KWARGS": {"connection_class": fakeredis.FakeRedisConnection}}
    cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": "redis://127.0.0.1:1"}
    settings.CACHES = {"default": {**cache, "OPTIONS": options}}
    with isolated():
        assert [limiter.hit(POLICY, "a").allowed for _ in range(3)] == [True, True, False]
        assert not current_runtime().stores.primary.changes
