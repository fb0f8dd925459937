import asyncio
import random
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from asgiref.sync import async_to_sync
from django.test import Client

from django_throttlekit import Policy, limiter, ratelimit
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.policies.options import ALGORITHM_NAMES
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores.failover import breaker
from django_throttlekit.stores.memory import MemoryStore
from tests.project.views import ok
from tests.support import left
from tests.support.programs import need
from tests.support.relay import Relay
from tests.support.servers import Redis, free_port, wait_for

POLICY = Policy("p", "10/h")
both_ways = pytest.mark.parametrize(
    "hit", [limiter.hit, async_to_sync(limiter.ahit)], ids=["sync", "async"]
)


@pytest.mark.parametrize("seed", range(12))
def test_lua_and_python_agree_while_limits_change_and_the_clock_jumps(use_store, clock, seed):
    lua, python, dice = use_store("django-redis"), MemoryStore(), random.Random(seed)
    scale = dice.choice([1, 1, 10**7])
    window = dice.choice([1000, 60_000] if scale > 1 else [1000, 60 * 86_400_000])
    refundable = []
    for _ in range(400):
        clock.ms += dice.choice([0, 0, 1, window // 20, window // 3, -window // 4])
        charges = []
        for group, algorithm in enumerate(
            dice.sample(sorted(ALGORITHM_NAMES.keys() - {"calendar"}), 2)
        ):
            buckets = (
                {"buckets": dice.choice([2, 10, 100])} if algorithm == "sliding_counter" else {}
            )
            rate = f"{dice.choice([0, 3, 9, 9, 9, 40]) * scale}/{window}ms"
            penalty = dice.choice([None, f"{window // 7}ms"])
            cost, soft = dice.choice([0, 1, 1, 1, 4]) * scale, dice.random() < 0.3
            limits = Policy("p", rate, algorithm=algorithm, penalty=penalty, **buckets).limits
            subject = f"{dice.choice('ab')}{algorithm}"
            charges += [Charge(subject, limit, cost, group, soft) for limit in limits]
        op = dice.choice(
            [Op.HIT] * 20 + [Op.PEEK, Op.LOOK, Op.REFUSE, Op.SETTLE, Op.SETTLE, Op.SETTLE, Op.RESET]
        )
        if op == Op.SETTLE:
            charges = (
                [refundable.pop(dice.randrange(len(refundable)))] if refundable else charges[:1]
            )
        readings = lua.run(op, charges)[1]
        assert readings == python.run(op, charges)[1]
        pairs = zip(charges, readings, strict=False)
        refundable = refundable[-8:] + [
            c._replace(receipt=r.receipt) for c, r in pairs if r.receipt
        ]


@pytest.mark.parametrize("algorithm", ALGORITHM_NAMES)
def test_every_key_expires_and_a_denial_changes_nothing(settings, redis_server, algorithm):
    settings.CACHES = {"default": redis_server.cache(KEY_PREFIX="shop")}
    policy = Policy("p", "2/day, 50/week", algorithm=algorithm, penalty="1h")
    assert [limiter.hit(policy, "a").allowed for _ in range(3)] == [True, True, False]
    before = {key: redis_server.call("DUMP", key) for key in redis_server.stored()}
    assert not limiter.hit(policy, "a")
    assert {key: redis_server.call("DUMP", key) for key in redis_server.stored()} == before
    assert len(before) == 3
    for key in before:
        assert key.startswith(b"shop:")
        assert 0 < redis_server.call("PTTL", key) <= 8 * 86_400_000


def test_three_limits_on_a_view_cost_one_round_trip(on_redis, mount):
    mount(a=ratelimit("5/s")(ratelimit("50/min")(ratelimit("500/h", key="global")(ok))))
    client = Client()
    client.get("/a/")
    with (
        closing(socket.create_connection(("127.0.0.1", on_redis.port))) as monitor,
        monitor.makefile("rb") as lines,
    ):
        monitor.sendall(b"MONITOR\r\n")
        lines.readline()
        assert left(client.get("/a/")) == 3
        on_redis.call("ECHO", "end")
        seen = []
        while b'"ECHO"' not in (line := lines.readline()):
            seen += [] if b"lua]" in line or b'"CLIENT"' in line else [line.split()[3]]
    assert seen == [b'"EVALSHA"']


@both_ways
def test_losing_the_script_or_an_idle_connection_loses_no_hit(on_redis, hit):
    assert hit(POLICY, "a").remaining == 9
    on_redis.call("SCRIPT", "FLUSH")
    assert hit(POLICY, "a").remaining == 8
    on_redis.call("CLIENT", "KILL", "TYPE", "normal")
    assert hit(POLICY, "a").remaining == 7
    assert not current_runtime().stores.primary.changes


@both_ways
def test_a_lost_reply_is_charged_once(settings, monkeypatch, redis_server, hit):
    monkeypatch.setattr(breaker, "COOL_DOWN", 0)
    with Relay(redis_server.port) as relay:
        location = f"redis://127.0.0.1:{relay.port}?retry_on_timeout=1"
        settings.CACHES = {"default": redis_server.cache(LOCATION=location)}
        assert hit(POLICY, "a").remaining == 9
        relay.lose_next_reply()
        assert hit(POLICY, "a").remaining == 8
        assert hit(POLICY, "a").remaining == 7
    settings.CACHES = {"default": redis_server.cache()}
    assert hit(POLICY, "a").remaining == 6


@both_ways
def test_a_slow_reply_is_no_outage_while_the_server_gives_others(use_store, redis_server, hit):
    with Relay(redis_server.port) as relay, ThreadPoolExecutor(1) as pool:
        primary = use_store("django-redis", timeout=0.5, LOCATION=f"redis://127.0.0.1:{relay.port}")
        hit(POLICY, "a")
        with relay.next_reply_held() as holding:
            slow = pool.submit(hit, POLICY, "a")
            wait_for(holding)
            until = time.monotonic() + 0.7
            wait_for(lambda: limiter.peek(POLICY, "b") and time.monotonic() > until)
        assert (slow.result().remaining, list(primary.changes)) == (8, [])


def test_a_slow_handshake_is_no_outage_while_another_connection_is_open(use_store, redis_server):
    with Relay(redis_server.port) as relay, ThreadPoolExecutor(1) as pool:
        primary = use_store("django-redis", timeout=0.5, LOCATION=f"redis://127.0.0.1:{relay.port}")
        limiter.hit(POLICY, "a")
        in_use = primary.store._topology.only.idle()
        with relay.next_reply_held() as holding:
            slow = pool.submit(limiter.hit, POLICY, "a")
            wait_for(holding)
            time.sleep(0.7)
            primary.store._topology.only.keep(in_use)
            wait_for(slow.done)
        assert (slow.result().remaining, list(primary.changes)) == (8, [])


def test_a_host_that_stalls_with_its_server_has_no_outage(use_store, redis_server):
    primary = use_store("django-redis", timeout=0.5)
    limiter.hit(POLICY, "a")

    async def stall():
        with redis_server.frozen():
            call = asyncio.ensure_future(primary.acall(Op.HIT, [Charge("b", POLICY.limits[0])]))
            await asyncio.sleep(0.01)
            time.sleep(1)
            await asyncio.sleep(0.01)  # the worker is the first to wake
        return await call

    assert (asyncio.run(stall())[1][0].remaining, list(primary.changes)) == (9, [])


@pytest.mark.parametrize("algorithm", ALGORITHM_NAMES)
def test_damaged_state_affects_only_its_own_counter(on_redis, algorithm):
    policy, dice = Policy("p", "10/day", algorithm=algorithm), random.Random(0)
    limiter.hit(policy, "a")
    [key] = on_redis.stored()
    good = on_redis.call("GET", key)
    limiter.hit(policy, "b")
    for damage in ["SET", b"junk"], ["SET", b"\2" + good[1:]], ["SET", good[:-1]], ["LPUSH", "x"]:
        on_redis.call("DEL", key)
        on_redis.call(damage[0], key, damage[1])
        assert limiter.hit(policy, "a").remaining == 9
        assert on_redis.call("PTTL", key) > 0
    for size in range(1, 120):
        on_redis.call("SET", key, good[:9] + dice.randbytes(size))
        limiter.hit(policy, "a")
    assert limiter.hit(policy, "b").remaining == 8
    assert not current_runtime().stores.primary.changes


@pytest.mark.parametrize(
    "backend", ["django_redis.cache.RedisCache", "django.core.cache.backends.redis.RedisCache"]
)
@both_ways
def test_tls_passwords_and_unix_sockets_come_from_the_cache(
    settings, configure, tmp_path, backend, hit
):
    key, cert, port, unix = (
        tmp_path / "key",
        tmp_path / "cert",
        free_port(),
        f"{tempfile.gettempdir()}/{free_port()}.sock",
    )
    make = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(
        [need("openssl"), *make, "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        cert,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    configure(STORE_TIMEOUT=5)
    with Redis(*tls, "--unixsocket", unix, "--requirepass", "s3cret") as server:
        urls = [
            f"rediss://:s3cret@127.0.0.1:{port}/2?ssl_ca_certs={cert}",
            f"unix://:s3cret@{unix}?db=2",
        ]
        remaining = []
        for url in urls:
            settings.CACHES = {"default": server.cache(backend, LOCATION=url)}
            remaining += [hit(POLICY, "a").remaining for _ in range(2)]
            assert not current_runtime().stores.primary.changes
    assert remaining == [9, 8, 7, 6]


@pytest.mark.parametrize("name", ["cluster", "shards"])
def test_subjects_spread_over_the_nodes_and_each_is_one_call(request, use_store, name):
    use_store(name)
    fixture = request.getfixturevalue
    nodes = (
        fixture("cluster").nodes
        if name == "cluster"
        else [fixture("redis_server"), fixture("second_redis")]
    )
    policy = Policy("p", "5/min, 50/h, 500/day")
    for subject in range(40):
        limiter.hit(policy, subject)
    before = [node.script_calls() for node in nodes]
    assert all(limiter.hit(policy, subject).remaining == 3 for subject in range(40))
    calls = [node.script_calls() - was for node, was in zip(nodes, before, strict=True)]
    assert sum(calls) == 40
    assert all(calls)


@pytest.fixture(params=["ip", "unknown-endpoint"])
def named_by(request, cluster):
    """With an unknown endpoint, a node redirects to a port and an empty host."""
    for node in cluster.nodes:
        node.call("CONFIG", "SET", "cluster-preferred-endpoint-type", request.param)
    yield
    for node in cluster.nodes:
        node.call("CONFIG", "SET", "cluster-preferred-endpoint-type", "ip")


def test_a_counter_follows_its_slot_to_another_node(use_store, cluster, named_by):
    primary = use_store("cluster")
    for node in cluster.nodes:
        node.call("FLUSHALL")
    assert limiter.hit(POLICY, "a").remaining == 9
    source, target, third = sorted(cluster.nodes, key=lambda node: not node.stored())
    [key] = source.stored()
    slot, target_id = source.call("CLUSTER", "KEYSLOT", key), target.call("CLUSTER", "MYID")
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    source.call("MIGRATE", "127.0.0.1", target.port, key, 0, 5000)
    assert limiter.hit(POLICY, "a").remaining == 8  # by ASK
    for node in target, source, third:
        node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert limiter.hit(POLICY, "a").remaining == 7  # by MOVED
    assert not primary.changes
