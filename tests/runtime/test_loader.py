"""How a worker keeps up with stored policies and overrides."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connections, transaction

from django_throttlekit.core.clock import moment
from django_throttlekit.models import Counter, Override, StoredPolicy
from django_throttlekit.overrides.index import Rule
from django_throttlekit.runtime import config_reader, loader
from django_throttlekit.runtime.lifetime import current_runtime
from tests.support import statuses
from tests.support.servers import wait_for

PAGE = 2**config_reader.PAGE_BITS


@pytest.fixture
def worker(production):
    """A loader with three pages of overrides, which reads only when a test tells it to."""
    Override.objects.bulk_create(
        Override(pk=n, action="block", subject=f"user:{n}") for n in range(1, 3 * PAGE)
    )
    other = loader.Loader({}, current_runtime().stores)
    other.load()
    return other


@pytest.fixture
def rules_read(worker, monkeypatch):
    read, of = [], Rule.of
    monkeypatch.setattr(Rule, "of", lambda values: read.append(values) or of(values))
    return read


def actions(snapshot, subject):
    return [rule.action for rule in snapshot.overrides.get(subject)]


def test_a_change_or_a_deletion_reads_one_page_and_leaves_old_snapshots_alone(worker, rules_read):
    before = worker.snapshot
    Override(pk=7, action="allow", subject="user:7", created_at=moment(0)).save()
    changed = worker.load(thorough=False)
    assert len(rules_read) < PAGE
    Override.objects.get(pk=7).delete()
    deleted = worker.load(thorough=False)
    assert len(rules_read) < 2 * PAGE
    assert [actions(s, "user:7") for s in (before, changed, deleted)] == [["block"], ["allow"], []]
    assert actions(deleted, f"user:{2 * PAGE}") == ["block"]
    assert deleted.router is before.router


def test_a_thorough_look_reads_no_rule_while_nothing_has_changed(worker, rules_read):
    before = worker.snapshot
    assert (worker.load() is before, rules_read) == (True, [])


@pytest.mark.parametrize(
    "change",
    [
        {"action": "allow"},
        {"subject": "user:8"},
        {"alias": "field:a"},
        {"policy": "site"},
        {"rate": "1/h"},
        {"expires_at": moment(4 * 10**12)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_thorough_look_finds_an_unannounced_change_to_any_field(worker, rules_read, change):
    Override.objects.filter(pk=7).update(**change)
    row = Override.objects.get(pk=7)
    assert row.rule() in worker.load().overrides.get(row.subject)
    assert len(rules_read) <= PAGE


def test_a_thorough_look_drops_what_was_deleted_by_sql_or_has_expired(worker, clock):
    Override.objects.filter(pk=1).update(expires_at=moment(clock.ms) + timedelta(hours=1))
    with connections[Override.objects.db].cursor() as cursor:
        cursor.execute("DELETE FROM django_throttlekit_override WHERE id > 1")
    assert (actions(worker.load(), "user:1"), actions(worker.snapshot, "user:2")) == (["block"], [])
    clock.advance(3600)
    assert not worker.load().overrides


def test_a_bare_announcement_covers_an_update(worker):
    Override.objects.update(action="allow")
    current_runtime().loader.announce()
    assert actions(worker.load(thorough=False), "user:7") == ["allow"]


def test_a_transaction_is_announced_once(production, monkeypatch):
    announced = []
    monkeypatch.setattr(current_runtime().loader, "announce", announced.append)
    with transaction.atomic():
        for pk in 1, 2, PAGE:
            Override.objects.create(pk=pk, action="block", subject="user:1")
        StoredPolicy.objects.create(name="p")
    assert [parts >= {"0", "1", "policies"} for parts in announced] == [True]


@pytest.mark.parametrize("thorough", [True, False])
def test_of_two_overlapping_loads_the_newer_stands(worker, monkeypatch, thorough):
    has_read, may_end, read = threading.Event(), threading.Event(), config_reader.read

    def slow_at_first(*args):
        found = read(*args)
        if not has_read.is_set():
            has_read.set()
            may_end.wait(20)
        return found

    monkeypatch.setattr(config_reader, "read", slow_at_first)
    policy = StoredPolicy.objects.create(name="p", rate="1/h")
    with ThreadPoolExecutor(1) as thread:
        older = thread.submit(worker.load)
        assert has_read.wait(20)
        policy.delete()
        Override.objects.get(pk=7).delete()
        worker.load(thorough)
        may_end.set()
        older.result()
    assert (worker.snapshot.rows, actions(worker.snapshot, "user:7")) == ({}, [])


def test_after_idling_the_first_request_obeys_even_an_unannounced_change(
    production, monkeypatch, web
):
    monkeypatch.setattr(loader, "IDLE", 0.2)
    monkeypatch.setattr(loader, "WAIT", 20)
    assert statuses(web, "/ok/", 1) == [200]
    time.sleep(loader.FRESH + 0.3)
    Override.objects.bulk_create([Override(action="block", subject="ip:127.0.0.1")])
    assert statuses(web, "/ok/", 1) == [403]


def test_a_hung_database_holds_up_one_request_and_no_more(production, monkeypatch, client):
    answers, read = threading.Event(), config_reader.read
    monkeypatch.setattr(config_reader, "read", lambda *args: answers.wait(20) and read(*args))
    monkeypatch.setattr(loader, "FIRST_WAIT", 0.1)
    Override.objects.create(action="block", subject="ip:127.0.0.1")
    assert statuses(client, "/ok/", 1) == [200]
    assert not current_runtime().loader.stale
    answers.set()
    wait_for(lambda: client.get("/ok/").status_code == 403)


class ReadsFromAReplica:
    def db_for_read(self, model, **hints):
        return "replica" if model._meta.app_label == "django_throttlekit" else None


def test_nothing_of_ours_reads_a_replica(db, settings, configure, client):
    settings.DATABASE_ROUTERS = [ReadsFromAReplica()]  # there is no such alias, so a read raises
    configure(site={"rate": "1/h", "paths": "/*"})
    assert statuses(client, "/ok/", 2, REMOTE_ADDR="192.0.2.7") == [200, 429]
    call_command("throttlekit", "reset", "--ip", "192.0.2.0/24", stdout=io.StringIO())
    assert statuses(client, "/ok/", 1, REMOTE_ADDR="192.0.2.7") == [200]
    ours = set(apps.get_app_config("django_throttlekit").get_models()) - {Counter}
    assert {model._default_manager.all().db for model in ours} == {"default"}
