"""Calls that share batches to memcached and the database, and what those stores may hold."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from django.core.cache.backends.memcached import PyMemcacheCache

from django_throttlekit import Policy
from django_throttlekit.core import background
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.runtime import testparts
from django_throttlekit.stores import database, deadline, selection
from django_throttlekit.stores.base import Busy, NotApplied, StoreError
from tests.support.relay import Relay
from tests.support.servers import wait_for

SERVERS = {
    "pymemcache": "memcached",
    "pylibmc": "memcached",
    "database": "postgres",
    "mariadb": "mariadb",
}
TABLE = "django_throttlekit_counter"
every_store = pytest.mark.parametrize("name", SERVERS)
every_database = pytest.mark.parametrize("name", ["database", "mariadb"])
[LIMIT] = Policy("p", "300/h").limits


@pytest.fixture
def server(request, name):
    return request.getfixturevalue(SERVERS[name])


@pytest.fixture
def relay(server):
    with Relay(server.port) as running:
        yield running


@pytest.fixture
def through_relay(use_store, name, relay):
    def use(**options):
        if SERVERS[name] == "memcached":
            return use_store(name, LOCATION=f"127.0.0.1:{relay.port}", **options)
        return use_store(name, PORT=relay.port, **options)

    return use


@pytest.fixture
def session(request, server, name):
    """`with session(*statements)` is another client of the database, which has run those."""
    ours = request.getfixturevalue(f"counters_{name}")["NAME"]

    @contextmanager
    def opened(*statements):
        with closing(server.connect(ours)) as connection, connection.cursor() as cursor:
            for sql in "BEGIN", *statements:
                cursor.execute(sql)
            yield cursor

    return opened


def remaining(store, subject="a", op=Op.HIT):
    return store.run(op, [Charge(subject, LIMIT)])[1][0].remaining


def lock_row(subject):
    key = testparts.scope.namespace + Charge(subject, LIMIT).key
    return f"SELECT 1 FROM {TABLE} WHERE name = '{key}' FOR UPDATE"


def our_threads():
    return [
        t for t in threading.enumerate() if t.name in ("throttlekit-store", "throttlekit-batch")
    ]


@every_store
def test_350_calls_of_two_workers_on_a_distant_counter_are_decided_one_by_one(
    through_relay, relay, tmp_path
):
    relay.delay = 0.01  # call by call, they would take half a minute
    ours = through_relay().store
    theirs = selection.choose("default", tmp_path, 5, testparts.scope.namespace)[0]

    async def crowd():
        calls = [store.start(Op.HIT, [Charge("a", LIMIT)]) for store in [ours, theirs] * 175]
        return [reading for _, [reading] in await asyncio.gather(*calls)]

    with closing(theirs):
        readings = asyncio.run(crowd())
    assert sorted(r.remaining for r in readings if not r.over) == list(range(300))


@every_store
def test_clients_that_share_one_counter_each_keep_their_own(through_relay, relay):
    relay.delay = 0.0005
    store, [own] = through_relay().store, Policy("own", "2/h").limits

    async def crowd():
        calls = [[Charge("global", LIMIT), Charge(f"user:{n % 100}", own)] for n in range(300)]
        return await asyncio.gather(*(store.start(Op.HIT, charges) for charges in calls))

    answers = asyncio.run(crowd())
    passed = Counter(n % 100 for n, (_, readings) in enumerate(answers) if readings[0].receipt)
    assert passed == dict.fromkeys(range(100), 2)
    assert remaining(store, "global", Op.LOOK) == 100


def test_batches_shrink_until_they_end_before_their_locks(use_store, monkeypatch):
    store, add = use_store("pymemcache").store, PyMemcacheCache.add
    monkeypatch.setattr(PyMemcacheCache, "add", lambda *args: time.sleep(0.06) or add(*args))

    async def crowd():
        calls = [[Charge("global", LIMIT), Charge(f"user:{n}", LIMIT)] for n in range(16)]
        return await asyncio.gather(*(store.start(Op.HIT, charges) for charges in calls))

    assert sorted(readings[0].remaining for _, readings in asyncio.run(crowd())) == [
        *range(284, 300)
    ]


def test_a_call_that_is_cancelled_does_not_fail_those_in_its_batch(use_store):
    store = use_store("pymemcache").store

    async def crowd():
        calls = [store.start(Op.HIT, [Charge("a", LIMIT)]) for _ in range(5)]
        calls.pop(2).cancel()
        return await asyncio.wait_for(asyncio.gather(*calls), 20)

    assert len(asyncio.run(crowd())) == 4


@every_store
def test_subjects_that_look_alike_or_are_very_long_stay_apart(use_store, name):
    store = use_store(name).store
    subjects = ["user:aB3", "user:Ab3", "user:ab3", "user:áb3", "x" * 300, "x" * 301]
    assert [remaining(store, subject) for subject in subjects] == [299] * 6


@every_database
def test_a_row_that_a_slow_worker_keeps_is_no_outage_and_delays_no_other(
    use_store, monkeypatch, name, session
):
    breaker = use_store(name, timeout=0.5)
    remaining(breaker)
    with ThreadPoolExecutor(20) as pool:
        with session(lock_row("a")):
            waiting = [pool.submit(remaining, breaker) for _ in range(20)]
            assert [remaining(breaker, "b") for _ in range(3)] == [299, 298, 297]
            assert not any(call.done() for call in waiting)
        assert sorted(call.result() for call in waiting) == list(range(279, 299))
    with session(lock_row("a")), monkeypatch.context() as impatient, pytest.raises(Busy):
        impatient.setattr("django_throttlekit.stores.base.PATIENCE", 0.1)
        remaining(breaker)
    assert (remaining(breaker), list(breaker.changes)) == (278, [])


@pytest.mark.parametrize("name", ["database"])
def test_a_long_queue_for_a_row_is_no_outage(use_store, server, session):
    breaker = use_store("database", timeout=0.4)
    remaining(breaker)

    def slow_worker():
        key = testparts.scope.namespace + Charge("a", LIMIT).key
        update = f"UPDATE {TABLE} SET expires = expires WHERE name = '{key}'"
        with session(update, "SELECT pg_sleep(0.3)", "COMMIT"):
            pass

    with ThreadPoolExecutor(5) as pool:
        ahead = [pool.submit(slow_worker) for _ in range(5)]
        wait_for(
            lambda: (
                len(server.query("SELECT 1 FROM pg_locks WHERE NOT granted")) >= 3
                or ahead[0].done()
            )
        )
        assert remaining(breaker) == 298
    assert ([worker.result() for worker in ahead], list(breaker.changes)) == ([None] * 5, [])


@pytest.mark.parametrize("name", ["mariadb"])
def test_a_deadlock_is_no_outage(use_store, server, session):
    breaker, both = use_store("mariadb"), [Charge("a", LIMIT), Charge("b", LIMIT)]
    breaker.run(Op.HIT, both)

    def status(variable):
        return int(server.query(f"SHOW GLOBAL STATUS LIKE 'Innodb_{variable}'")[0][1])

    # InnoDB ends the transaction that has written less.
    weight = f"INSERT INTO {TABLE} SELECT concat('weight', seq), 0, '' FROM seq_1_to_20"
    before = status("deadlocks")
    with ThreadPoolExecutor(1) as pool:
        with session(weight, lock_row("b")) as cursor:
            call = pool.submit(breaker.run, Op.HIT, both)
            wait_for(lambda: status("row_lock_current_waits"))
            cursor.execute(lock_row("a"))
        assert [reading.remaining for reading in call.result()[1]] == [298, 298]
    assert (status("deadlocks") > before, list(breaker.changes)) == (True, [])


@pytest.mark.parametrize(
    ("name", "lock"),
    [
        ("database", f"LOCK TABLE {TABLE}"),
        ("database", f"LOCK TABLE {TABLE} IN SHARE MODE"),
        ("mariadb", f"LOCK TABLES {TABLE} READ"),
    ],
)
def test_a_locked_table_is_an_outage_that_leaves_no_connection_waiting(
    through_relay, relay, session, lock
):
    store = through_relay(timeout=0.2).store
    wait_for(lambda: remaining(store, "b"), errors=[StoreError])
    with session(lock), ThreadPoolExecutor(30) as pool:
        calls = [pool.submit(remaining, store, str(n)) for n in range(30)]
        assert {type(call.exception()) for call in calls} == {NotApplied}
        assert "cannot be" in store.diagnose()[0]
        wait_for(lambda: not relay.connections)
    assert wait_for(lambda: remaining(store, "0"), errors=[StoreError]) == 299


@every_store
def test_a_hung_server_keeps_few_threads_and_is_charged_nothing_late(
    through_relay, relay, monkeypatch
):
    monkeypatch.setattr(background, "IDLE", 0.1)
    monkeypatch.setattr(database, "_LOCK_PATIENCE", 0.01)
    store, others = through_relay(timeout=0.1).store, set(our_threads())
    with relay.stalled():
        for _ in range(3 * deadline.MAX_LATE):
            with pytest.raises(NotApplied):
                remaining(store)
        assert len(set(our_threads()) - others) <= deadline.MAX_LATE + 2
    wait_for(lambda: not relay.connections and set(our_threads()) <= others)
    assert wait_for(lambda: remaining(store, op=Op.LOOK), errors=[StoreError]) == 300


@pytest.mark.parametrize("name", ["pymemcache"])
def test_a_request_to_a_hung_server_is_not_made_again(through_relay, relay, monkeypatch):
    store, get_many = through_relay(timeout=0.5).store, PyMemcacheCache.get_many

    def as_in_a_calm_worker(cache, keys):
        """A deadline runs slow on a busy machine, so keep the client's timer from outrunning it."""
        [batch] = store._batches
        try:
            return get_many(cache, keys)
        except TimeoutError:
            wait_for(lambda: batch.deadline._left < 0.25)
            raise

    remaining(store)
    monkeypatch.setattr(PyMemcacheCache, "get_many", as_in_a_calm_worker)
    with relay.stalled():
        with pytest.raises(NotApplied):
            remaining(store)
        assert relay.accepted == 2  # one for counters, and one for locks


def test_a_timeout_that_passed_while_the_worker_was_stalled_is_no_outage(use_store, monkeypatch):
    breaker, get_many = use_store("pymemcache"), PyMemcacheCache.get_many

    def timed_out_once(cache, keys):
        monkeypatch.setattr(PyMemcacheCache, "get_many", get_many)
        raise TimeoutError

    monkeypatch.setattr(PyMemcacheCache, "get_many", timed_out_once)
    assert (remaining(breaker), list(breaker.changes)) == (299, [])


@every_store
def test_an_idle_worker_holds_no_connection_and_no_thread(through_relay, relay, monkeypatch):
    monkeypatch.setattr(background, "IDLE", 0.1)
    breaker, others = through_relay(), set(our_threads())
    assert remaining(breaker) == 299
    wait_for(lambda: not relay.connections and set(our_threads()) <= others)
    assert remaining(breaker) == 298


@every_store
def test_connections_that_were_cut_while_idle_lose_no_hit(through_relay, relay):
    breaker = through_relay()
    assert (remaining(breaker), remaining(breaker, op=Op.LOOK)) == (299, 299)
    relay.cut()
    assert (remaining(breaker), list(breaker.changes)) == (298, [])


@every_database
def test_a_user_with_one_connection_has_it_back_after_each_call(
    monkeypatch, use_store, server, name
):
    user = "frugal"
    if name == "mariadb":
        server.query(f"CREATE USER {user} WITH MAX_USER_CONNECTIONS 1")
        server.query(f"GRANT SELECT, INSERT, UPDATE, DELETE ON *.* TO {user}")
        connected = f"SELECT 1 FROM information_schema.processlist WHERE user = '{user}'"
    else:
        server.query(f"CREATE USER {user} CONNECTION LIMIT 1 IN ROLE pg_write_all_data")
        server.query(f"GRANT pg_read_all_data TO {user}")
        connected = f"SELECT 1 FROM pg_stat_activity WHERE usename = '{user}'"
    monkeypatch.setattr(background, "IDLE", 60)
    monkeypatch.setattr(database, "_FULL_FOR", 60)
    breaker = use_store(name, USER=user)
    with ThreadPoolExecutor(3) as pool:  # they must wait for each other's connection
        assert list(pool.map(lambda subject: remaining(breaker, subject), "abc")) == [299] * 3
    wait_for(lambda: not server.query(connected))
    assert not breaker.changes


@every_store
def test_a_sound_store_has_no_fault_to_report(use_store, name):
    assert use_store(name).store.diagnose() == []


@every_database
def test_a_missing_table_is_reported(use_store, server, name):
    [fault] = use_store(name, NAME=server.database()["NAME"]).store.diagnose()
    assert TABLE in fault


def test_a_table_that_cannot_lock_rows_is_reported(use_store, mariadb):
    name = mariadb.database()["NAME"]
    mariadb.query(f"CREATE TABLE {TABLE} (name char(9) COLLATE utf8mb4_bin) ENGINE MyISAM", name)
    assert "InnoDB" in use_store("mariadb", NAME=name).store.diagnose()[0]
