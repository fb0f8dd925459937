"""The embedded store with long logs, with workers that race, and with several OS users."""

import os
import pwd
import random
import sqlite3
import tempfile
import traceback
import warnings
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.core.management import CommandError, call_command

from django_throttlekit import Policy
from django_throttlekit.core.step import step
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.stores.embedded import pages
from django_throttlekit.stores.embedded import store as module
from django_throttlekit.stores.embedded.store import EmbeddedStore
from django_throttlekit.stores.memory import MemoryStore
from tests.support.servers import AS_ROOT

[LIMIT] = Policy("p", "200000/h").limits
CHARGE = Charge("a", LIMIT)


@pytest.fixture
def store(tmp_path):
    with closing(EmbeddedStore(tmp_path, "counters")) as opened:
        yield opened


def used(store, op=Op.HIT):
    return LIMIT.capacity - store.run(op, [CHARGE])[1][0].remaining


def query(store, sql, *params):
    with closing(sqlite3.connect(store.path)) as db, db:
        return db.execute(sql, params).fetchall()


def plant_whole_log(store, now, hits):
    """A log in one row, which is how format 1 holds any."""
    expires = now + LIMIT.window
    head = b"\x01" + expires.to_bytes(8, "little") + b"\x04" + hits.to_bytes(8, "little")
    times = (((expires - age) % 2**32).to_bytes(4, "little") for age in reversed(range(hits)))
    used(store, Op.LOOK)
    query(
        store, "INSERT INTO counter VALUES (?, ?, ?)", CHARGE.key, expires, head + b"".join(times)
    )


@pytest.mark.parametrize("costs", [[1], [1, 1, 2, 9]], ids=["narrow", "wide"])
@pytest.mark.parametrize("seed", range(2))
def test_a_paged_log_answers_as_a_whole_one_does(store, clock, monkeypatch, costs, seed):
    monkeypatch.setattr(pages, "_PAGE", 100)
    monkeypatch.setattr(pages, "_LONG", 300)
    dice, whole, unsettled, most_pages = random.Random(seed), MemoryStore(), [], 0
    [limit] = Policy("p", f"{250 * costs[-1] // len(costs)}/s").limits
    for turn in range(2500):
        clock.ms += dice.choice([300, 900, 1100]) if turn % 800 == 799 else dice.choice([0, 1, 4])
        op, charge = Op.HIT, Charge("a", limit, dice.choice(costs))
        if unsettled and dice.random() < 0.2:
            final = dice.choice([0, *costs]) if len(costs) > 1 else 0
            place = dice.choice([-1, dice.randrange(len(unsettled))])
            op, charge = Op.SETTLE, unsettled.pop(place)._replace(final=final)
        answer = store.run(op, [charge])
        expected = whole.run(op, [charge])[1]
        assert [r._replace(outline=()) for r in answer[1]] == [
            r._replace(outline=()) for r in expected
        ]
        if op is Op.HIT and answer[1][0].receipt:
            unsettled = [*unsettled[-300:], charge._replace(receipt=answer[1][0].receipt)]
        if turn % 100 == 0:
            most_pages = max(most_pages, query(store, "SELECT count(*) FROM page")[0][0])
    assert 5 < most_pages < 100


@pytest.mark.parametrize("cost", [1, 5])
def test_a_hit_and_its_settlement_read_only_the_ends_of_a_long_log(store, clock, monkeypatch, cost):
    plant_whole_log(store, clock.ms, 100_000)
    charge = CHARGE._replace(cost=cost)
    assert store.run(Op.HIT, [charge])[1][0].remaining == 100_000 - cost
    read, sizes = pages.Pages.read, []
    monkeypatch.setattr(
        pages.Pages, "read", lambda self, a, b: sizes.append(b - a) or read(self, a, b)
    )
    clock.ms += LIMIT.window - 100_000  # from now on, the old hits leave
    for _ in range(300):
        clock.ms += 3
        store.run(Op.HIT, [charge])
        [reading] = store.run(Op.HIT, [charge])[1]
        store.run(Op.SETTLE, [charge._replace(receipt=reading.receipt, final=cost - 1)])
    assert used(store, Op.LOOK) == 100_000 - 900 + cost + 300 * (2 * cost - 1)
    assert sum(sizes) / 300 < 1000
    assert query(store, "SELECT length(state) < 2000 FROM counter") == [(1,)]


@pytest.mark.parametrize("end", ["reset", "expiry", "damage"])
def test_the_pages_of_a_log_end_with_it(store, clock, end):
    plant_whole_log(store, clock.ms, 5000)
    assert used(store) == 5001
    assert query(store, "SELECT 1 FROM page")
    if end == "reset":
        store.run(Op.RESET, [CHARGE])
    elif end == "expiry":
        clock.advance(2 * 3600)
        for n in range(20):
            store.run(Op.HIT, [Charge(str(n), LIMIT)])
    else:
        query(store, "DELETE FROM page")
        clock.advance(3599)
    assert (used(store), query(store, "SELECT 1 FROM page")) == (1, [])


def is_locked(path):
    with closing(sqlite3.connect(path, timeout=0)) as db:
        try:
            db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def test_a_worker_holds_no_lock_while_it_decides_and_wins_in_the_end(store, tmp_path, monkeypatch):
    """A rival writes each time that this worker has read, until this worker takes the lock."""
    locked = []

    def slow_step(*arguments):
        locked.append(is_locked(store.path))
        if not locked[-1]:
            with monkeypatch.context() as patch:
                patch.setattr(module, "step", step)
                used(rival)
        return step(*arguments)

    with closing(EmbeddedStore(tmp_path, "counters")) as rival:
        monkeypatch.setattr(module, "step", slow_step)
        assert used(store) == len(locked) == 4
    assert locked == [False, False, False, True]


@pytest.fixture
def machine(monkeypatch):
    """A directory that all can enter, with a temporary directory and the worker's home in it."""
    if not AS_ROOT:
        pytest.skip("Only root can act as another OS user.")
    with tempfile.TemporaryDirectory() as name:
        top, nobody = Path(name), pwd.getpwnam("nobody")
        for path, mode in (top, 0o755), (top / "tmp", 0o1777), (top / "home", 0o755):
            path.mkdir(exist_ok=True)
            path.chmod(mode)
        os.chown(top / "home", nobody.pw_uid, nobody.pw_gid)
        monkeypatch.setattr("tempfile.tempdir", str(top / "tmp"))
        monkeypatch.setattr(pwd, "getpwall", lambda: [SimpleNamespace(pw_dir=top / "home")])
        yield top


def hit_in(directory):
    with closing(EmbeddedStore(directory, "counters")) as store:
        return used(store)


def as_user(job, name="nobody"):
    """What `job` gives, a small number, in a process of that user."""
    user = pwd.getpwnam(name)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
            os._exit(job())
        finally:
            traceback.print_exc()
            os._exit(255)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("below", ["", "not/made/yet"])
def test_root_shares_the_workers_file_even_if_it_runs_first(machine, below):
    directory = machine / "home" / below
    with closing(EmbeddedStore(directory, "counters")) as ours:
        assert used(ours) == 1
        assert ours.diagnose() == []
    assert (as_user(lambda: hit_in(directory)), hit_in(directory)) == (2, 3)


@pytest.mark.parametrize("below", ["tmp", "tmp/state"])
def test_workers_that_root_has_shut_out_still_count_together_and_root_is_told(machine, below):
    assert hit_in(machine / below) == 1
    os.utime(machine / below / "counters", (0, 0))
    assert [as_user(lambda: hit_in(machine / below)) for _ in range(2)] == [1, 2]
    assert as_user(lambda: len(EmbeddedStore(machine / below, "counters").diagnose())) == 1
    assert "user nobody" in EmbeddedStore(machine / below, "counters").foreign_file()


def test_root_is_told_of_the_file_in_the_workers_home(machine, caplog):
    theirs = machine / "home/.local/state/django-throttlekit"
    ours = EmbeddedStore(machine / "root", "counters")
    assert ours.foreign_file() is None
    assert as_user(lambda: hit_in(theirs)) == 1
    [fault] = ours.diagnose()
    assert f"{theirs}/counters, which belongs to the OS user nobody" in fault
    hit_in(machine / "root")
    assert fault in caplog.text


def test_root_is_told_of_a_file_that_a_worker_has_open_anywhere(machine):
    with closing(EmbeddedStore(machine / "home/odd", "counters")) as worker:
        used(worker)
        assert "home/odd/counters" in EmbeddedStore(machine / "root", "counters").foreign_file()


@pytest.mark.parametrize("asked", ["home/.local/state/django-throttlekit", "a-home-of-their-own"])
def test_a_third_user_is_told_whose_the_directory_is(machine, asked):
    assert as_user(lambda: hit_in(machine / "home/.local/state/django-throttlekit")) == 1
    stranger = EmbeddedStore(machine / asked, "counters")
    assert as_user(lambda: "nobody" in stranger.foreign_file(), "daemon") == 1


@pytest.mark.parametrize("command", [["explain", "/ok/"], ["reset", "--ip", "203.0.113.9"]])
def test_a_command_that_would_miss_the_workers_file_says_so(machine, use_store, command):
    store = use_store("embedded").store
    used(store)
    theirs = machine / "home/.local/state/django-throttlekit"
    with closing(EmbeddedStore(theirs, Path(store.path).name)) as worker:
        used(worker)
        with pytest.raises(CommandError, match="OS user nobody"):
            call_command("throttlekit", *command)
