"""The ledger as the engine calls it, on each database."""

import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from unittest.mock import Mock

import pytest
from django.core.cache import cache
from django.db import OperationalError, connections, transaction

from django_throttlekit.core import clock as time_source
from django_throttlekit.core.calendar import period_ends
from django_throttlekit.core.decision import Usage
from django_throttlekit.core.rates import DAY, MONTH
from django_throttlekit.core.types import Algorithm, Balance, Charge, Limit, Op
from django_throttlekit.models.ledger import LedgerMark, QuotaGrant, QuotaNotice, QuotaUsage
from django_throttlekit.quotas import entries, reader, rows, sync
from django_throttlekit.quotas import ledger as ledger_module
from django_throttlekit.quotas.entries import ChargeRecord
from django_throttlekit.quotas.ledger import Ledger
from django_throttlekit.quotas.spool import Spool
from django_throttlekit.quotas.thresholds import Announcer
from django_throttlekit.runtime.database import writing
from django_throttlekit.runtime.lifetime import current_runtime, ready_runtime
from django_throttlekit.signals import threshold_reached
from django_throttlekit.stores.failover.failover import Failover
from django_throttlekit.stores.host_lock import host_lock
from django_throttlekit.stores.memory import MemoryStore
from django_throttlekit.testing import isolated
from tests.support.mariadb import mariadb  # noqa: F401 (a fixture)
from tests.support.servers import wait_for
from tests.support.site import Site

ALIAS = "ledger"
QUOTA = Limit(
    Algorithm.CALENDAR,
    10,
    MONTH,
    10,
    counter="c",
    policy="api",
    thresholds=(0.7, 1),
)


def charge(subject="user:1", cost=1, limit=QUOTA, renews=None):
    ends = period_ends(MONTH, "UTC", time_source.now(), renews)
    return Charge(subject, limit, cost, ends=ends, balance=None)


class Worker:
    """A ledger, and the engine's way of calling it."""

    def __init__(self, store=None, *, of=None, state_dir=None):
        self.stores = of.stores if of else Failover([store], "local")
        self.ledger = of.ledger if of else Ledger(self.stores, spool=state_dir and Spool(state_dir))

    def ask(self, op, asked):
        result = self.stores.run(op, [asked])
        if result.readings[0].unknown:
            result = self.ledger.complete(op, [asked], result)
        return result.readings[0]

    def spend(self, times=1, **fields):
        """How many of so many requests are served."""
        served = 0
        for _ in range(times):
            reading = self.ask(Op.HIT, asked := charge(**fields))
            if reading.receipt:
                self.ledger.add(ChargeRecord(asked, reading.receipt, reading.balance), asked.cost)
                served += 1
        return served

    def balance(self, **fields):
        return self.ask(Op.LOOK, charge(**fields)).balance

    def write(self):
        wait_for(lambda: self.ledger.flush() or not self.ledger.pending)


class Router:
    def db_for_write(self, model, **hints):
        return ALIAS


@pytest.fixture(scope="session", params=["sqlite", "postgres", "mariadb"])
def migrated(request, tmp_path_factory):
    if request.param == "sqlite":
        name = str(tmp_path_factory.mktemp("ledger") / "db")
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": name}
    else:
        database = request.getfixturevalue(request.param).database()
    site = Site(DATABASES={"default": database})
    site.manage("migrate", "django_throttlekit")
    site.__exit__()
    return database


@pytest.fixture
def database(migrated, settings, monkeypatch, django_db_blocker, clock):
    configured = connections.configure_settings({"default": dict(migrated)})["default"]
    monkeypatch.setitem(connections.settings, ALIAS, configured)
    settings.DATABASE_ROUTERS = [Router()]
    with django_db_blocker.unblock():
        for model in QuotaUsage, QuotaGrant, QuotaNotice, LedgerMark:
            model.objects.all().delete()
        connections[ALIAS].close()
        yield connections[ALIAS]
        connections[ALIAS].close()
        del connections[ALIAS]


@pytest.fixture
def memory():
    return MemoryStore()


@pytest.fixture
def one(database, memory):
    return Worker(memory)


@pytest.fixture
def other(database, memory):
    return Worker(memory)


@contextmanager
def tables_missing(database):
    table = QuotaUsage._meta.db_table
    with database.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {table} RENAME TO away")
    try:
        yield
    finally:
        with database.cursor() as cursor:
            cursor.execute(f"ALTER TABLE away RENAME TO {table}")


def bill(*fields):
    return list(QuotaUsage.objects.order_by("starts_at", "pk").values_list(*fields or ["used"]))


def test_a_quota_outlives_the_store_with_what_the_worker_has_not_written(one, other, memory):
    assert one.spend(4) == 4
    one.write()
    assert one.spend(3) == 3
    memory.clear()
    assert one.spend(9) == 3
    one.write()
    memory.clear()
    assert other.spend() == 0
    assert bill("policy", "subject", "used", "rate", "share") == [
        ("api", "user:1", 10, "10/month", 1)
    ]


def test_hosts_with_stores_of_their_own_agree_once_they_have_written(one):
    far = Worker(MemoryStore())
    assert (one.spend(6), far.spend(2)) == (6, 2)
    one.write()
    far.write()
    assert far.spend(9) == 2


def test_workers_that_write_at_once_bill_exactly_and_announce_once(database, memory, notices):
    limit = replace(QUOTA, quota=30, capacity=30)

    def work(_):
        worker = Worker(memory)
        for _ in range(10):
            for subject in "user:aB", "user:Ab":
                worker.spend(subject=subject, limit=limit)
            with suppress(OperationalError):  # the writer tries again, too
                worker.ledger.flush()
        return worker

    with ThreadPoolExecutor(4) as pool:
        for worker in list(pool.map(work, range(4))):
            worker.write()
    assert bill() == [(30,), (30,)]
    assert sorted(n[1:3] for n in notices) == [
        (s, t) for s in ("user:Ab", "user:aB") for t in (0.7, 1)
    ]


def test_a_threshold_is_announced_once_for_a_limit_whatever_a_receiver_does(one, notices):
    def fail(**kwargs):
        raise RuntimeError

    threshold_reached.connect(fail)
    for times in 6, 1, 1:
        one.spend(times)
        one.write()
    assert notices == [
        ("api", "user:1", 0.7, Usage("10/month", 10, 7, 3, charge().ends.end / 1000))
    ]
    one.ledger.grant(charge(), 10, None)
    one.spend(12)
    one.write()
    assert [(notice[2], notice[3].limit) for notice in notices[1:]] == [(0.7, 20), (1, 20)]


def test_a_look_at_another_rate_changes_no_row_and_announces_nothing(one, memory, notices):
    one.spend(3)
    one.write()
    memory.clear()
    one.balance(limit=replace(QUOTA, quota=2, capacity=2))
    one.balance(subject="user:2")
    one.write()
    assert (bill("limit"), notices) == ([(10,)], [])


def test_a_commit_whose_answer_is_lost_counts_once(one, memory, monkeypatch, notices):
    @contextmanager
    def losing(name):
        with writing(name) as usages:
            yield usages
        raise OperationalError("the connection was lost")

    one.spend(7)
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(ledger_module, "writing", losing)
        one.ledger.flush()
    memory.clear()
    assert one.balance().used == 7
    one.spend()
    one.write()
    assert (bill(), len(notices)) == ([(8,)], 1)


@pytest.mark.parametrize("migrated", ["mariadb"], indirect=True)
def test_a_row_that_the_writers_snapshot_hides_loses_no_charge(one, other, database, monkeypatch):
    def new_row_after_the_other(*args):
        monkeypatch.setattr(rows, "new_row", new_row)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(other.write).result()
        return new_row(*args)

    database.settings_dict["OPTIONS"] = {
        **database.settings_dict["OPTIONS"],
        "isolation_level": "repeatable read",
        "init_command": "/*M!101108 SET innodb_snapshot_isolation = OFF */",  # as on MySQL
    }
    assert (one.spend(3), other.spend(4)) == (3, 4)
    new_row = rows.new_row
    monkeypatch.setattr(rows, "new_row", new_row_after_the_other)
    with suppress(OperationalError):
        one.ledger.flush()
    one.write()
    assert bill() == [(7,)]


def test_a_cost_that_is_lowered_after_it_was_written_is_lowered_in_every_store(one, other, clock):
    far = Worker(MemoryStore())
    reading = one.ask(Op.HIT, asked := charge(cost=6))
    record = ChargeRecord(asked, reading.receipt, reading.balance)
    one.ledger.add(record, 6)
    one.write()
    clock.advance(1)
    assert far.balance().used == 6
    far.write()
    one.ledger.take_back(record, 4)
    assert other.spend() == 1
    other.write()  # its row does not know yet
    assert other.balance().used == 3
    one.write()
    far.ledger.poll()
    assert (bill(), one.balance().used, far.balance().used) == ([(3,)], 3, 3)


def test_a_cost_from_before_a_reset_comes_off_the_bill_alone(one):
    reading = one.ask(Op.HIT, asked := charge(cost=6))
    record = ChargeRecord(asked, reading.receipt, reading.balance)
    one.ledger.add(record, 6)
    one.ledger.reset([charge()])
    one.spend(5)
    one.ledger.take_back(record, 4)
    one.write()
    assert (bill(), one.balance().used) == ([(7,)], 5)


@pytest.mark.parametrize("occasion", ["poll", "wake"])
def test_a_host_learns_of_the_others_use_with_no_write_of_its_own(one, clock, occasion):
    one.spend(3)
    one.write()
    clock.advance(1)
    far = Worker(MemoryStore())
    assert far.spend(9) == 7
    far.write()
    getattr(one.ledger, occasion)()
    assert one.spend() == 0


def test_a_new_worker_brings_its_hosts_old_store_up_to_date(one, memory, clock):
    one.spend(3)
    one.write()
    clock.advance(60)
    far = Worker(MemoryStore())
    far.spend(4)
    far.write()
    clock.advance(3600)
    Worker(memory).ledger.poll()
    assert one.balance().used == 7


def test_a_host_that_is_alone_reads_none_of_its_own_writes_back(one, other, monkeypatch):
    one.spend(3)
    one.write()
    monkeypatch.setattr(other.stores, "restore", None)
    other.ledger.poll()
    assert other.balance().used == 3


def test_a_store_that_is_rolled_back_to_a_snapshot_is_raised_before_it_judges(one, memory, clock):
    one.ledger.wake()
    one.spend(1)
    one.write()
    snapshot = dict(memory.counters)
    one.spend(9)
    one.write()
    clock.advance(3600)
    one.ledger.poll()
    memory.counters = snapshot
    new = Worker(memory)
    new.ledger.wake()
    assert (new.balance().used, new.spend()) == (10, 0)


def test_a_new_worker_reads_none_of_the_rows_that_its_store_has_followed(one, memory, clock):
    one.spend(3)
    one.ledger.reset([charge()])
    one.write()
    for _ in range(2):
        clock.advance(3600)
        one.ledger.poll()
    clock.advance(2)
    for new in Worker(memory), Worker(MemoryStore()):
        new.stores.restore = None
        new.ledger.poll()


@contextmanager
def row_locked(subject):
    """Hold a row in a transaction on another connection."""
    locked, release = threading.Event(), threading.Event()

    def hold():
        with transaction.atomic(ALIAS):
            QuotaUsage.objects.select_for_update().get(pk=pk)
            locked.set()
            release.wait(20)
        connections[ALIAS].close()

    pk = QuotaUsage.objects.get(subject=subject).pk
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        assert locked.wait(20)
        try:
            yield
        finally:
            release.set()


@pytest.mark.parametrize("migrated", ["postgres", "mariadb"], indirect=True)
def test_a_locked_row_holds_up_no_other_and_no_grant_and_is_billed_once(database, memory, tmp_path):
    stopping, next_one = Worker(memory, state_dir=tmp_path), Worker(memory, state_dir=tmp_path)
    stopping.spend()
    stopping.write()
    with row_locked("user:1"):
        for _ in range(2):
            stopping.spend(2)
            stopping.spend(3, subject="user:2")
            stopping.ledger.flush()
        assert stopping.ledger.grant(charge(), 5, "a")
        assert stopping.ledger.revoke(QuotaGrant.objects.get(), charge()) == 5
        assert stopping.ledger.save()
        next_one.ledger.write_left_behind()
        assert bill() == [(1,), (6,)]
    next_one.ledger.write_left_behind()
    assert (bill(), list(tmp_path.iterdir())) == ([(5,), (6,)], [])
    stopping.write()
    assert bill() == [(5,), (6,)]


def test_what_a_stopping_worker_has_saved_is_billed_once_by_whoever_comes_first(
    database, memory, tmp_path, notices
):
    stopping, next_one = Worker(memory, state_dir=tmp_path), Worker(memory, state_dir=tmp_path)
    assert not stopping.ledger.save()
    for times in 4, 3:
        stopping.spend(times)
        assert stopping.ledger.save()
    files = {path: path.read_text() for path in tmp_path.iterdir()}
    for _ in range(2):
        for path, text in files.items():
            path.write_text(text)
        next_one.ledger.write_left_behind()
        next_one.write()
    stopping.write()
    assert (bill("used", "rate"), list(tmp_path.iterdir())) == ([(7, "10/month")], [])
    assert [notice[2] for notice in notices] == [0.7]


@pytest.mark.parametrize("migrated", ["sqlite"], indirect=True)
def test_files_that_are_older_than_marks_or_damaged_are_dropped_and_logged(
    database, memory, tmp_path, clock, caplog
):
    stopping = Worker(memory, state_dir=tmp_path)
    for _ in range(2):
        stopping.spend()
        stopping.ledger.save()
    next(tmp_path.iterdir()).write_text("{")
    clock.ms += rows.KEEP_MARK
    Worker(memory, state_dir=tmp_path).ledger.write_left_behind()
    assert (bill(), list(tmp_path.iterdir())) == ([], [])
    assert "too old" in caplog.text
    assert "damaged" in caplog.text


def test_a_row_keeps_the_latest_rate_whichever_worker_writes_last(one, other, clock):
    one.ledger.add(ChargeRecord(charge(), balance=Balance(1), at=clock.ms), 1)
    lower = charge(limit=replace(QUOTA, quota=1, capacity=1))
    other.ledger.add(ChargeRecord(lower, balance=Balance(2), at=clock.ms + 1), 1)
    other.write()
    one.write()
    assert bill("used", "rate") == [(2, "1/month")]


@pytest.mark.parametrize("migrated", ["postgres"], indirect=True)
def test_a_read_of_the_ledger_waits_for_the_hosts_connection(one, database):
    with ThreadPoolExecutor(1) as pool, host_lock(database.settings_dict, lambda: 1):
        answer = pool.submit(one.balance)
        with pytest.raises(TimeoutError):
            answer.result(reader.LOCK_WAIT / 3)
    assert answer.result() == Balance()


def test_notices_outlive_the_worker_that_made_them(one, other, notices, monkeypatch):
    monkeypatch.setattr(one.ledger, "_announce", lambda: None)
    one.spend(10)
    one.ledger.flush()
    other.ledger.poll()
    other.write()
    assert [notice[2] for notice in notices] == [0.7, 1]
    assert not QuotaNotice.objects.exists()


def test_a_charge_is_billed_in_the_period_of_the_stores_clock(one, clock):
    one.spend(10)
    late = charge()
    clock.ms = late.ends.end
    reading = one.ask(Op.HIT, late)
    one.ledger.add(ChargeRecord(late, reading.receipt, reading.balance), 1)
    one.write()
    assert bill() == [(10,), (1,)]


def test_a_new_billing_date_starts_a_new_count_and_the_old_one_comes_back(one):
    assert (one.spend(9), one.spend(2, renews=date(2020, 1, 7))) == (9, 2)
    one.write()
    assert one.spend(5) == 1


def test_a_count_of_format_1_is_adopted_once(one, other, memory):
    end = charge().ends.end
    old = {charge().key: (end, struct.pack("<BQQ", 1, end, 6))}
    one.ledger.grant(charge(), 1, None)
    for worker in one, other:
        memory.counters = dict(old)
        assert worker.spend() == 1
        worker.write()
    assert (bill(), one.balance()) == ([(8,)], Balance(8, 1))


def test_a_reset_keeps_the_bill_and_is_not_undone_by_unwritten_charges(one, other, memory, clock):
    other.spend(6)
    other.ledger.add(ChargeRecord(charge()), 2)
    clock.advance(1)
    assert one.ledger.reset([charge()])
    assert one.spend(1) == 1
    one.ledger.add(ChargeRecord(charge()), 3)
    other.write()
    one.write()
    assert one.balance().used == 4
    memory.clear()
    assert (one.balance().used, bill()) == (4, [(12,)])


def test_a_grant_counts_once_outlives_a_change_of_plan_and_lapses(one, memory, clock):
    one.spend(10)
    made = [one.ledger.grant(charge(), 5, ref) for ref in ("a", "a", "A", None, None)]
    assert [row and row.granted for row in made] == [5, None, 10, 15, 20]
    assert one.spend(99, limit=replace(QUOTA, quota=15, capacity=15)) == 25
    clock.advance(31 * 86400)
    assert not one.ledger.grant(charge(), 5, "a")
    assert one.balance() == Balance()


def test_a_grant_follows_its_transaction(one):
    with suppress(KeyError), transaction.atomic(ALIAS):
        assert one.ledger.grant(charge(), 5, "invoice")
        assert one.balance().granted == 0
        raise KeyError
    assert one.balance().granted == 0
    with transaction.atomic(ALIAS):
        assert one.ledger.grant(charge(), 5, "invoice")
        assert not one.ledger.grant(charge(), 5, "invoice")
    assert one.balance().granted == 5


@pytest.mark.parametrize("migrated", ["postgres"], indirect=True)
def test_the_writer_gives_way_before_postgres_ends_a_transaction_of_grants_as_deadlocked(database):
    with writing("QuotaUsage"), database.cursor() as cursor:
        cursor.execute("SELECT name, setting FROM pg_settings WHERE name LIKE '%lock_timeout'")
        ms = {name: int(setting) for name, setting in cursor.fetchall()}
    assert 0 < ms["lock_timeout"] <= ms["deadlock_timeout"] - 300


def test_a_grant_or_reset_that_missed_a_store_reaches_it_through_a_worker(one):
    one.spend(10)
    command = Worker(MemoryStore())
    command.ledger.grant(charge(), 5, None)
    command.write()
    command.ledger.reset([charge()])
    one.ledger.poll()
    assert one.balance() == Balance(0, 5, 1)


def test_without_the_database_limiting_goes_on_and_the_figures_wait(one, other, database, memory):
    other.spend(5)
    other.write()
    memory.clear()
    with tables_missing(database):
        assert one.spend(2) == 2
        assert one.spend(11, subject="user:2") == 10
        assert one.ledger.reset([charge("user:2")])
        assert one.spend(3, subject="user:2") == 3
        with pytest.raises(Ledger.refusals):
            one.ledger.flush()
    one.write()
    assert bill("used", "used_since_reset") == [(7, 7), (13, 3)]
    assert one.spend(9) == 3


def test_a_request_reads_the_ledger_while_its_own_transaction_locks_sqlite(one, database, memory):
    one.spend(4)
    one.write()
    if database.vendor == "sqlite":
        database.close()
        database.settings_dict["OPTIONS"] = {"transaction_mode": "exclusive"}
    memory.clear()
    with transaction.atomic(ALIAS):
        QuotaUsage.objects.update(rate="locked")
        assert one.balance().used == 4


def test_writes_grow_with_subjects_and_an_idle_ledger_makes_none(one, monkeypatch):
    saved, save, quiet = [], rows.save, replace(QUOTA, thresholds=())
    monkeypatch.setattr(rows, "save", lambda usages, some: save(usages, some) or saved.extend(some))
    for number in range(3000):
        one.ledger.add(
            ChargeRecord(charge(f"user:{number % 300}", limit=quiet), balance=Balance()), 1
        )
    one.ledger.flush()
    assert (len(saved), set(bill()), one.ledger.pending) == (300, {(10,)}, False)
    monkeypatch.setattr(ledger_module, "writing", None)
    one.ledger.flush()


def test_past_periods_stay_longest_for_accounts_and_not_at_all_for_addresses(one, clock):
    for subject in "user:1", "shop.org:2+tenant:a", "ip:192.0.2.1", "key:ab", "user:1+ip:192.0.2.1":
        one.spend(subject=subject)
    one.write()
    assert not rows.prune()
    clock.ms = charge().ends.end
    rows.prune()
    assert sorted(bill("subject")) == [("key:ab",), ("shop.org:2+tenant:a",), ("user:1",)]
    clock.ms += 90 * DAY
    rows.prune()
    assert sorted(bill("subject")) == [("shop.org:2+tenant:a",), ("user:1",)]
    clock.ms += 310 * DAY
    rows.prune()
    assert not bill()


def row_key_of(charge, start):
    return entries.RowKey(charge.subject, start, charge.limit.counter)


def test_waiting_figures_are_bounded_with_room_kept_for_accounts(monkeypatch, caplog):
    monkeypatch.setattr(entries, "MAX_ENTRIES", 10)
    unwritten = entries.Unwritten(row_key_of)
    for kind in "ip", "user":
        for number in range(2000):
            unwritten.add(ChargeRecord(charge(f"{kind}:{number}"), balance=Balance()), 1)
    unwritten.cut()
    [batch] = unwritten.batches
    assert [row_key.subject[:2] for row_key in batch.entries] == ["ip"] * 5 + ["us"] * 5
    assert "some is lost" in caplog.text


def test_a_finalizer_can_add_while_its_thread_holds_the_lock():
    unwritten = entries.Unwritten(row_key_of)
    with unwritten._lock:
        unwritten.add(ChargeRecord(charge()), 3)
    row_key = row_key_of(charge(), charge().ends.start)
    assert unwritten.at([row_key])[row_key][0].uncounted == 3


def test_requests_that_wait_share_one_query():
    queries, release = [], threading.Event()
    shared = reader.Reader(lambda row_keys: queries.append(row_keys) or (release.wait() and {}))
    with ThreadPoolExecutor(9) as pool:
        answers = [pool.submit(shared.read, [0])]
        wait_for(lambda: queries)
        answers += [pool.submit(shared.read, [number]) for number in range(1, 9)]
        wait_for(lambda: len(shared._row_keys) == 8)
        release.set()
    assert ([answer.result() for answer in answers], len(queries)) == ([{}] * 9, 2)


def test_after_one_request_has_waited_for_a_hung_database_no_other_does(monkeypatch):
    monkeypatch.setattr(reader, "DEADLINE", 0.05)
    release = threading.Event()
    hung = reader.Reader(lambda row_keys: release.wait())
    assert hung.read([1]) is None
    time.sleep(0.06)
    assert hung.read([2]) is None
    assert 2 not in hung._row_keys
    release.set()


def test_a_process_that_can_start_no_thread_waits_for_the_notice_that_it_sends(monkeypatch):
    announcer, pending = Announcer(), []
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError))
    monkeypatch.setattr(
        ledger_module.thresholds, "send_next", lambda: pending.append(announcer.pending)
    )
    announcer.due = True
    announcer.start()
    assert (pending, announcer.pending) == ([True], False)


def in_a_test():
    return Worker(of=ready_runtime())


@pytest.mark.django_db
def test_under_a_test_runner_clearing_the_cache_forgets_quotas_too():
    in_a_test().spend(10)
    current_runtime().writer.write_now(in_request=False)
    assert bill() == [(10,)]
    with isolated():
        assert in_a_test().spend(2) == 2
    cache.clear()
    assert in_a_test().spend(11) == 10


@pytest.mark.django_db
def test_under_a_test_runner_a_grant_shows_at_once_unless_it_is_rolled_back():
    in_a_test().spend()
    with suppress(KeyError), transaction.atomic():
        in_a_test().ledger.grant(charge(), 5, "invoice")
        raise KeyError
    assert in_a_test().balance().granted == 0
    assert in_a_test().ledger.grant(charge(), 5, "invoice")
    assert in_a_test().balance().granted == 5


def test_a_test_without_the_database_has_quotas_and_leaves_no_figures_behind():
    worker = in_a_test()
    assert worker.spend(11) == 10
    assert worker.ledger.reset([charge()])
    assert worker.spend(11) == 10
    current_runtime().writer.write_now(in_request=False)
    assert not worker.ledger.pending


@pytest.mark.parametrize("migrated", ["sqlite"], indirect=True)
def test_a_request_waits_for_a_look_at_other_hosts_that_is_under_way(one, clock, monkeypatch):
    one.spend(1)
    one.write()
    clock.advance(1)
    far = Worker(MemoryStore())
    far.spend(9)
    far.write()
    clock.advance(3600)
    session, looking = sync.session, threading.Event()

    def slow_session(name):
        looking.set()
        time.sleep(0.1)
        return session(name)

    monkeypatch.setattr(sync, "HURRY", 20)
    monkeypatch.setattr(sync, "session", slow_session)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(one.ledger.wake)
        looking.wait(20)
        assert one.ledger.must_wake
        one.ledger.wake()
        assert one.spend(9) == 0
    assert not one.ledger.must_wake


def test_a_top_up_that_comes_while_a_worker_writes_pays_for_the_overage(
    database, one, other, monkeypatch
):
    if database.vendor == "sqlite":
        pytest.skip("SQLite has one writer at a time")
    limit, lock = replace(QUOTA, overage=100, thresholds=()), rows.lock
    one.ledger.grant(charge(limit=limit), 5, "a", True)
    one.spend(limit=limit, cost=65)
    one.write()

    def top_up():
        other.ledger.grant(charge(limit=limit), 100, "b", True)
        other.write()
        connections.close_all()

    def lock_after_a_top_up(*args, **kwargs):
        monkeypatch.setattr(rows, "lock", lock)
        with ThreadPoolExecutor() as pool:
            pool.submit(top_up).result()
        return lock(*args, **kwargs)

    one.spend(limit=limit)
    monkeypatch.setattr(rows, "lock", lock_after_a_top_up)
    one.write()
    assert bill("lasting_spent", "overage") == [(56, 0)]


def test_a_quota_on_credit_is_not_reset_while_the_database_is_down(one, monkeypatch):
    def refuse(*args):
        raise OperationalError

    one.ledger.grant(charge(), 100, "a", True)
    one.spend(cost=110)
    one.write()
    monkeypatch.setattr(ledger_module, "writing", refuse)
    assert not one.ledger.reset([charge()])
    assert one.balance().used == 110


def test_lasting_credit_that_another_worker_has_not_written_stays_spent_at_a_reset(
    one, other, memory
):
    one.ledger.grant(charge(), 100, "a", True)
    one.write()
    other.spend(cost=40)
    assert one.ledger.reset([charge()])
    assert one.balance().granted == 70
    other.write()
    one.write()
    memory.clear()
    assert (one.balance().granted, bill("used", "lasting_spent")) == (70, [(40, 30)])


@pytest.mark.parametrize("migrated", ["sqlite"], indirect=True)
def test_a_refund_gives_credit_back_once_on_whichever_side_of_a_reset(one, memory, clock, tmp_path):
    def settle(reading, final):
        settled = asked._replace(receipt=reading.receipt, final=final)
        stopping.stores.run(Op.SETTLE, [settled])
        stopping.ledger.add(ChargeRecord(asked, reading.receipt, reading.balance, began), final)
        clock.advance(1)

    stopping, asked, began = Worker(memory, state_dir=tmp_path), charge(cost=30), clock.ms
    one.ledger.grant(charge(), 100, "a", True)
    one.spend(10)
    one.write()
    first, second = stopping.ask(Op.HIT, asked), stopping.ask(Op.HIT, asked)
    settle(first, 20)
    assert one.ledger.reset([charge()])
    settle(second, 5)
    assert stopping.ledger.save()
    Worker(memory, state_dir=tmp_path).ledger.write_left_behind()
    assert (one.balance().granted, bill("used", "lasting_spent")) == (75, [(35, 25)])


@pytest.mark.parametrize("asker", ["the row", "a store that has lost the quota"])
def test_use_that_is_written_while_its_row_is_being_read_counts_once(
    one, memory, monkeypatch, asker
):
    def after_a_write(row_keys, read=one.ledger._read):
        one.write()
        return read(row_keys)

    assert one.spend(3) == 3
    monkeypatch.setattr(one.ledger, "_read", after_a_write)
    memory.clear()
    assert (one.ledger.row(charge()) if asker == "the row" else one.balance()).used == 3


def test_a_stopping_worker_saves_a_refund_that_bills_nothing(one, memory, clock, tmp_path):
    stopping, asked, began = Worker(memory, state_dir=tmp_path), charge(cost=30), clock.ms
    one.ledger.grant(charge(), 100, "a", True)
    reading = stopping.ask(Op.HIT, asked)
    assert one.ledger.reset([charge()])
    assert one.balance().granted == 80
    clock.advance(1)
    stopping.ledger.add(ChargeRecord(asked, reading.receipt, reading.balance, began), 0)
    assert stopping.ledger.save()
    Worker(memory, state_dir=tmp_path).ledger.write_left_behind()
    assert (one.balance().granted, bill("used", "lasting_spent")) == (100, [(0, 0)])


def test_a_row_that_handed_credit_back_goes_once_no_present_period_counts_on_it(one, clock):
    address = charge("ip:192.0.2.1")
    one.ledger.grant(address, 5, None)
    one.spend(subject=address.subject, cost=15)
    one.write()
    one.ledger.reset([address])
    one.write()
    clock.ms = address.ends.end + rows.KEEP_ACCOUNT
    one.spend(subject=address.subject)
    one.write()
    rows.prune()
    assert bill("credit_returned") == [(5,), (0,)]
    clock.ms = charge().ends.end
    rows.prune()
    assert not bill()


@pytest.mark.parametrize("migrated", ["sqlite"], indirect=True)
def test_an_override_forgives_no_overage_in_whatever_order_workers_write(
    one, memory, clock, tmp_path
):
    def spend(worker, limit, cost):
        clock.advance(1)
        reading = worker.ask(Op.HIT, asked := charge(limit=limit, cost=cost))
        worker.ledger.add(ChargeRecord(asked, reading.receipt, reading.balance, clock.ms), cost)

    plan = replace(QUOTA, overage=50, thresholds=())
    override = replace(plan, quota=100, capacity=100, raised_by=90)
    stopping = Worker(memory, state_dir=tmp_path)
    spend(one, plan, 25)
    one.write()
    spend(one, plan, 0)
    spend(stopping, override, 30)
    stopping.ledger.save()
    Worker(memory, state_dir=tmp_path).ledger.write_left_behind()
    one.write()
    assert bill("used", "overage") == [(55, 15)]
    spend(stopping, override, 10)
    spend(one, plan, 2)
    one.write()
    stopping.write()
    assert (bill("used", "overage"), one.balance().past_plan) == ([(67, 17)], 17)
