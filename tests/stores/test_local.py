"""The embedded store, local memory, and how the cache picks between the stores."""

import os
import sqlite3
import stat
import threading
import warnings
from contextlib import closing
from pathlib import Path

import pytest

from django_throttlekit import Policy, limiter
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores.embedded.store import EmbeddedStore
from django_throttlekit.stores.memory import MemoryStore
from django_throttlekit.stores.selection import choose

[LIMIT] = Policy("p", "5/min").limits
DJANGO = "django.core.cache.backends."


def remaining(store, subject="a"):
    return store.run(Op.HIT, [Charge(subject, LIMIT)])[1][0].remaining


@pytest.fixture
def workers(tmp_path):
    stores = [EmbeddedStore(tmp_path / "state", "counters") for _ in range(2)]
    yield stores
    for store in stores:
        store.close()


@pytest.mark.parametrize(
    ("backend", "alias", "name"),
    [
        (DJANGO + "locmem.LocMemCache", None, "embedded"),
        (DJANGO + "locmem.LocMemCache", "default", "memory"),
        (DJANGO + "dummy.DummyCache", "default", "embedded"),
        (DJANGO + "filebased.FileBasedCache", None, "embedded"),
        (DJANGO + "db.DatabaseCache", None, "embedded"),  # because the database is SQLite
        (DJANGO + "memcached.PyMemcacheCache", None, "memcached"),
        ("tests.support.backend.ForeignCache", None, "embedded"),
        ("tests.support.backend.ForeignCache", "default", "ForeignCache"),
    ],
)
def test_the_cache_picks_the_store(settings, tmp_path, backend, alias, name):
    settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": "unused"}}
    assert choose(alias, tmp_path, 1)[0].name == name


def test_the_file_is_private(workers):
    remaining(workers[0])
    path = Path(workers[0].path)
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("pattern", ["counters", "counters*"])
def test_workers_agree_again_after_the_file_is_deleted(workers, pattern):
    assert [remaining(store) for store in workers] == [4, 3]
    for file in Path(workers[0].path).parent.glob(pattern):
        file.unlink()
    assert [remaining(store) for store in workers * 2] == [4, 3, 2, 1]


def test_a_damaged_file_is_replaced(workers, caplog):
    remaining(workers[0])
    workers[0].close()
    Path(workers[0].path).write_bytes(b"not a database" * 1000)
    assert [remaining(store) for store in workers] == [4, 3]
    assert "damaged" in caplog.text


def test_an_unwritable_directory_gives_way_to_a_private_temporary_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with closing(EmbeddedStore(Path(os.devnull, "state"), "counters")) as store:
        assert remaining(store) == 4
    assert Path(store.path).parent.parent == tmp_path


def test_a_file_that_a_slow_worker_keeps_past_the_timeout_is_no_outage(use_store):
    breaker, policy = use_store("embedded", timeout=0.05), Policy("p", "2/h")
    limiter.hit(policy, "a")
    with closing(sqlite3.connect(breaker.store.path, check_same_thread=False)) as slow:
        slow.execute("BEGIN IMMEDIATE")
        release = threading.Timer(0.3, slow.rollback)
        release.start()
        decision = limiter.hit(policy, "a")
        release.join()
    assert (decision.allowed, decision.remaining, list(breaker.changes)) == (True, 0, [])


def test_memory_stands_in_for_a_file_that_stays_locked(use_store, monkeypatch):
    breaker, policy = use_store("embedded"), Policy("p", "2/h")
    monkeypatch.setattr("django_throttlekit.stores.embedded.store._STUCK", 0.05)
    limiter.hit(policy, "other")
    with closing(sqlite3.connect(breaker.store.path)) as intruder:
        intruder.execute("BEGIN IMMEDIATE")
        assert [limiter.hit(policy, "a").allowed for _ in range(3)] == [True, True, False]
    assert "locked" in breaker.error


def test_the_file_does_not_grow_once_its_counters_expire(workers, clock):
    store, sizes = workers[0], []
    for round_ in range(6):
        for subject in range(1500):
            remaining(store, f"{round_}-{subject}")
        clock.advance(61)
        store.close()
        sizes.append(os.path.getsize(store.path))
    assert sizes[-1] <= sizes[1] * 1.05


def test_memory_keeps_live_counters_and_drops_expired_ones(clock):
    store = MemoryStore()
    remaining(store)
    for subject in range(5000):
        remaining(store, str(subject))
    assert remaining(store) == 3
    clock.advance(61)
    for subject in range(5000):
        remaining(store, f"new{subject}")
    assert len(store.counters) == 5000


def test_memory_is_bounded_and_says_when_it_evicts(caplog):
    store = MemoryStore(bound=100)
    for subject in range(1000):
        remaining(store, str(subject))
    assert len(store.counters) <= 100
    assert "full" in caplog.text


def test_a_forked_child_shares_the_counters_and_not_the_connection(use_store):
    use_store("embedded")
    policy = Policy("p", "5/h")
    limiter.hit(policy, "a")
    parent = current_runtime()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        os._exit(limiter.hit(policy, "a").remaining if current_runtime() is not parent else 99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert limiter.hit(policy, "a").remaining == 2
