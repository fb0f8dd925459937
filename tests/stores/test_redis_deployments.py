"""Redis as it is bought and set up, and what real failures of it keep."""

import asyncio
import inspect
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import fakeredis
import pytest
import redis
from django.core.cache import caches

from django_throttlekit import Policy, limiter
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.stores.failover import breaker
from django_throttlekit.stores.failover.failover import Failover
from django_throttlekit.stores.memory import MemoryStore
from django_throttlekit.stores.redis import diagnosis, protocol
from django_throttlekit.stores.redis.store import RedisStore
from tests.stores.test_outage import SLOT, Worker, admitted, rate
from tests.support.relay import Relay
from tests.support.servers import Redis, Twemproxy, free_port, wait_for

DJANGO, DJANGO_REDIS = (
    "django.core.cache.backends.redis.RedisCache",
    "django_redis.cache.RedisCache",
)
COMMANDS = sorted(set(re.findall(r"(?:call|read)\('(\w+)'", protocol.SCRIPT.decode())))


class RealWorker(Worker):
    def __init__(self, store):
        Failover.__init__(self, [store, MemoryStore()], "local", cache_denials=True)

    def recovers(self):
        wait_for(lambda: not self._recovery.pending)


@pytest.fixture
def worker_on(settings, monkeypatch):
    monkeypatch.setattr(breaker, "COOL_DOWN", 0.02)
    with ExitStack() as stack:

        def build(cache, timeout=5):
            settings.CACHES = {"default": cache}
            worker = RealWorker(RedisStore(caches.create_connection("default"), "tk:", timeout))
            stack.callback(worker.close)
            return worker

        yield build


@contextmanager
def account(server, *rules):
    """The address of a user who may do only what the rules say."""
    server.call("ACL", "SETUSER", "limited", "reset", "on", ">secret", "~tk:*", *rules)
    yield f"redis://limited:secret@127.0.0.1:{server.port}/0"
    server.call("ACL", "DELUSER", "limited")


def allowing(*commands):
    return [f"+{command}" for command in ("EVAL", "EVALSHA", *commands)]


def test_the_manual_and_the_probe_name_every_command_of_the_script():
    manual = (Path(__file__).parents[2] / "docs/stores.md").read_text()
    assert sorted(re.findall(r"\{'(\w+)'", diagnosis._TRY_COMMANDS)) == COMMANDS
    assert " ".join(allowing(*COMMANDS)).lower() in manual


def test_the_listed_commands_are_enough(worker_on, redis_server):
    with account(redis_server, *allowing(*COMMANDS)) as url:
        worker = worker_on(redis_server.cache(LOCATION=url))
        assert worker.passes(301, rate(300)) == 300
        assert worker.reset([Charge("a", rate(300))])
        assert (worker.primary.store.diagnose(), list(worker.primary.changes)) == ([], [])


@pytest.mark.parametrize("missing", COMMANDS)
def test_a_forbidden_command_is_named_and_switches_no_limit_off(worker_on, redis_server, missing):
    with account(redis_server, *allowing(*COMMANDS), f"-{missing}") as url:
        worker = worker_on(redis_server.cache(LOCATION=url))
        [fault] = worker.primary.store.diagnose()
        assert f"refuses {missing} " in fault
        assert worker.passes(320, rate(300)) == 300
        if missing not in ("GET", "DEL"):  # which plain hits do not need
            assert f"refuses {missing} " in worker.primary.error
            assert len(worker.primary.changes) == 1
            redis_server.call("ACL", "SETUSER", "limited", f"+{missing}")
            worker.recovers()
            assert 300 <= worker.used(rate(300)) <= 301


@pytest.fixture(scope="module")
def one_endpoint():
    with Redis("--cluster-enabled", "yes", "--cluster-port", free_port()) as server:
        server.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_for(lambda: b"cluster_state:ok" in server.call("CLUSTER", "INFO"))
        yield server


@pytest.mark.parametrize("backend", [DJANGO, DJANGO_REDIS])
@pytest.mark.parametrize("on_loop", [False, True], ids=["sync", "async"])
def test_one_endpoint_in_cluster_mode_is_exact(worker_on, one_endpoint, backend, on_loop):
    one_endpoint.call("FLUSHALL")
    worker = worker_on(one_endpoint.cache(backend))
    worker.used(rate(5))
    charges = [Charge("a", rate(5)), Charge("b", rate(3), group=1)]
    results = [
        asyncio.run(worker.arun(Op.HIT, charges)) if on_loop else worker.run(Op.HIT, charges)
        for _ in range(5)
    ]
    assert [*map(admitted, results)] == [True] * 3 + [False] * 2
    worker.finish(results[0])
    assert worker.used(rate(5)) == 2
    assert (worker.primary.store.diagnose(), list(worker.primary.changes)) == ([], [])


def test_a_cluster_client_from_a_connection_factory(worker_on, cluster):
    for node in cluster.nodes:
        node.call("FLUSHALL")
    options = {"CONNECTION_FACTORY": "tests.support.factories.ClusterFactory"}
    worker = worker_on(cluster.nodes[0].cache(OPTIONS=options))
    assert [worker.passes(3, rate(2), subject=str(n)) for n in range(20)] == [2] * 20
    assert all(node.stored() for node in cluster.nodes)
    assert (worker.primary.store.diagnose(), list(worker.primary.changes)) == ([], [])


@pytest.mark.parametrize("backend", [DJANGO, DJANGO_REDIS])
def test_fakeredis_counts_as_redis_does(worker_on, backend):
    fake = {"connection_class": fakeredis.FakeRedisConnection}
    options = fake if backend == DJANGO else {"CONNECTION_POOL_KWARGS": fake}
    worker = worker_on({"BACKEND": backend, "LOCATION": "redis://127.0.0.1:1", "OPTIONS": options})
    caches["default"].clear()
    assert worker.passes(1, rate(2))
    charges = [Charge("a", rate(2))]
    assert [admitted(asyncio.run(worker.arun(Op.PEEK, charges))), worker.passes(1, rate(2))] == [
        1,
        1,
    ]
    assert worker.used(rate(2)) == 2
    caches["default"].clear()
    assert (worker.used(rate(2)), list(worker.primary.changes)) == (0, [])


def test_a_distant_server_with_a_password_and_a_database_is_healthy(worker_on, redis_server):
    with account(redis_server, "+@all") as url, Relay(redis_server.port, 0.12) as relay:
        distant = url.replace(f":{redis_server.port}/0", f":{relay.port}/3")
        worker = worker_on(redis_server.cache(LOCATION=distant), timeout=0.45)
        assert (worker.passes(2, rate(1)), list(worker.primary.changes)) == (1, [])


def test_a_proxy_that_spreads_one_scripts_keys_is_named(worker_on, redis_server, second_redis):
    # It knows no CLIENT SETINFO, which older clients are told to leave out in another way.
    is_new = "driver_info" in inspect.signature(redis.Redis).parameters
    unnamed = dict.fromkeys(["driver_info"] if is_new else ["lib_name", "lib_version"])
    options = {"CONNECTION_POOL_KWARGS": unnamed}
    with Twemproxy(redis_server, second_redis) as proxy:
        [fault] = worker_on(proxy.cache(OPTIONS=options)).primary.store.diagnose()
    assert "Twemproxy" in fault


def test_an_eviction_policy_and_a_dead_server_are_named(worker_on):
    with Redis("--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru") as server:
        store = worker_on(server.cache()).primary.store
        [fault] = store.diagnose()
    assert "volatile-lru" in fault
    assert "cannot be used" in store.diagnose()[0]


@pytest.mark.parametrize("kind", ["shards", "cluster"])
def test_only_the_subjects_of_a_node_that_is_down_are_affected(request, worker_on, kind):
    fixture = request.getfixturevalue
    if kind == "cluster":
        nodes, cache = fixture("cluster").nodes, fixture("cluster").cache()
    else:
        nodes = [fixture("redis_server"), fixture("second_redis")]
        options = {"CLIENT_CLASS": "django_redis.client.ShardClient"}
        cache = nodes[0].cache(LOCATION=[node.url for node in nodes], OPTIONS=options)
    for node in nodes:
        node.call("FLUSHALL")
    worker, subjects = worker_on(cache, timeout=0.5), [str(number) for number in range(24)]
    for subject in subjects:
        worker.hit(rate(3), subject=subject)
    lost = {key.decode()[4:].partition("}")[0] for key in nodes[0].stored()}
    with nodes[0].frozen():
        assert {s for s in subjects if worker.hit(rate(3), subject=s).source.degraded} == lost
        both = [Charge(min(set(subjects) - lost), rate(3)), Charge(min(lost), rate(3), group=1)]
        mixed = worker.run(Op.HIT, both)
        assert admitted(mixed)
        assert not admitted(worker.run(Op.HIT, both))
    worker.finish(mixed)
    worker.recovers()
    assert [worker.passes(3, rate(3), subject=subject) for subject in subjects] == [1] * 24
    assert len(worker.primary.changes) == 2


@contextmanager
def paused(server):
    """Unlike a frozen server, this one forgets the calls of clients that hang up."""
    server.call("CLIENT", "PAUSE", 60_000, "WRITE")
    try:
        yield
    finally:
        server.call("CLIENT", "UNPAUSE")


@pytest.mark.parametrize("fault", [Redis.frozen, paused, Redis.read_only])
def test_what_ends_or_starts_in_a_pause_is_given_back_with_no_further_traffic(
    worker_on, redis_server, fault
):
    worker, other = worker_on(redis_server.cache(), timeout=0.3), worker_on(redis_server.cache())
    limits = replace(SLOT, capacity=8), rate(8, refundable=True)
    with ThreadPoolExecutor(8) as pool:
        ending = list(pool.map(lambda _: worker.hit(*limits), range(5)))
        with fault(redis_server):
            starting = [pool.submit(worker.hit, *limits) for _ in range(3)]
            list(pool.map(worker.finish, ending))
            for each in starting:
                worker.finish(each.result())
    wait_for(lambda: [other.used(limit) for limit in limits] == [0, 0])


def test_a_worker_that_owes_nothing_probes_only_for_traffic(worker_on, redis_server):
    worker, before = worker_on(redis_server.cache()), set(threading.enumerate())
    worker.hit(rate(1))
    with redis_server.read_only():
        held = worker.hit(SLOT)
        worker.finish(held)
        wait_for(lambda: set(threading.enumerate()) <= before)
    assert worker.primary.error


def test_a_request_after_a_quiet_spell_finds_the_store_back(worker_on, redis_server, monkeypatch):
    monkeypatch.setattr(breaker, "_STALE", 0)
    monkeypatch.setattr(breaker, "_STALE_WAIT", 20)
    monkeypatch.setattr(breaker, "COOL_DOWN", 0)
    worker = worker_on(redis_server.cache())
    worker._outage._on_error = "deny"
    with redis_server.read_only():
        assert worker.hit(rate(1)).unavailable
    assert not worker.hit(rate(1)).unavailable


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"rate": "5/h"}], ids=["slot", "rate"])
def test_a_cancelled_call_loses_no_slot_and_no_later_call_gets_its_reply(
    use_store, redis_server, options
):
    policy, other = Policy("p", **options), Policy("other", "100/h")

    async def reserve():
        await limiter.areserve(policy, "a")

    async def hang_up(relay):
        with relay.stalled():
            call = asyncio.ensure_future(reserve())
            for _ in range(5):
                await asyncio.sleep(0)
            call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        return await limiter.ahit(other, "b")

    with Relay(redis_server.port) as relay:
        primary = use_store("django-redis", LOCATION=f"redis://127.0.0.1:{relay.port}")
        limiter.peek(other, "b")
        left = [asyncio.run(hang_up(relay)).remaining for _ in range(20)]
        assert left == list(range(99, 79, -1))
        if "concurrency" in options:
            with limiter.reserve(policy, "a"):  # which raises if the slot is still taken
                pass
        assert not primary.changes


@pytest.mark.parametrize("on_loop", [False, True], ids=["sync", "async"])
def test_a_healthy_shard_does_not_wait_for_the_fallback(
    worker_on, redis_server, second_redis, monkeypatch, on_loop
):
    options = {"CLIENT_CLASS": "django_redis.client.ShardClient"}
    urls = [redis_server.url, second_redis.url]
    worker = worker_on(redis_server.cache(LOCATION=urls, OPTIONS=options))
    second_redis.call("FLUSHALL")
    worker.used(rate(3))
    subject_on = {worker.primary.store.node(str(n)): str(n) for n in range(50)}
    healthy = [Charge(subject_on["shard 2"], rate(3))]
    worker.run(Op.LOOK, healthy)
    fallback, waiting, unlocked = worker.all[1].store, threading.Event(), threading.Event()
    run = fallback.run

    def on_a_locked_file(op, charges):
        waiting.set()
        unlocked.wait()
        return run(op, charges)

    async def beside_calls_that_take_every_thread():
        down = [Charge(subject_on["shard 1"], rate(3))]
        stuck = [asyncio.ensure_future(worker.arun(Op.PEEK, down)) for _ in range(20)]
        await asyncio.sleep(0)
        result = await worker.arun(Op.HIT, healthy)
        assert not any(call.done() for call in stuck)
        return result

    monkeypatch.setattr(fallback, "run", on_a_locked_file)
    with redis_server.read_only(), ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(worker.hit, rate(3), subject=subject_on["shard 1"])
            assert waiting.wait(20)
            if on_loop:
                result = asyncio.run(beside_calls_that_take_every_thread())
            else:
                result = worker.run(Op.HIT, healthy)
        finally:
            unlocked.set()
    assert (admitted(result), result.source.degraded) == (True, False)


def test_a_settlement_ends_a_remembered_denial(worker_on, redis_server):
    worker = worker_on(redis_server.cache())
    limit = rate(1)
    reserved = worker.hit(limit)
    assert (worker.passes(1, limit), len(worker.denial_cache.entries)) == (0, 1)
    worker.finish(reserved)
    assert worker.passes(1, limit)


GREENLETS = """
import sys
import gevent.monkey; gevent.monkey.patch_all()
from django_throttlekit import Policy, limiter
from django_throttlekit.runtime.lifetime import current_runtime
import django, gevent
from django.conf import settings
cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": sys.argv[1]}
ours = {"STATE_DIR": sys.argv[2], "STORE_TIMEOUT": 1}
settings.configure(CACHES={"default": cache}, THROTTLEKIT=ours)
django.setup()
policy = Policy("p", "50/h")
jobs = [gevent.spawn(limiter.hit, policy, "a") for _ in range(100)]
passed = sum(job.get().allowed for job in jobs)
waiting = gevent.spawn(limiter.hit, policy, "b")
gevent.sleep(0)
gevent.monkey.get_original("time", "sleep")(1.2)  # as a view that computes would
print(passed, waiting.get().remaining, len(current_runtime().stores.primary.changes))
"""


def test_greenlets_share_the_connections_and_a_busy_hub_is_no_outage(redis_server, tmp_path):
    with Relay(redis_server.port, 0.01) as relay:
        command = [sys.executable, "-c", GREENLETS, f"redis://127.0.0.1:{relay.port}", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["50", "49", "0"], done.stderr
