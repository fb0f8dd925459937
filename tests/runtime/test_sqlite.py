"""Background writes to the project's SQLite database, in WAL mode."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from django.contrib.auth.models import Group
from django.db import connection, transaction

from django_throttlekit.audit import denial_buffer
from django_throttlekit.models import Denial
from django_throttlekit.runtime import database
from django_throttlekit.runtime.writer import BackgroundWriter
from django_throttlekit.stores import base

pytestmark = pytest.mark.skipif(connection.vendor != "sqlite", reason="WAL mode is SQLite's")


@pytest.fixture(autouse=True)
def _wal(transactional_db):
    connection.cursor().execute("PRAGMA journal_mode = WAL")
    yield
    connection.cursor().execute("PRAGMA journal_mode = DELETE")


@pytest.fixture
def write(clock):
    """Starts to write one denial, on a thread of its own."""
    buffer = denial_buffer.Audit(30)
    buffer.record("p", "s", "denied", clock.ms, dict)
    with ThreadPoolExecutor(1) as thread:
        yield lambda: thread.submit(BackgroundWriter([buffer], in_use=lambda: False).write)


@pytest.fixture
def tried(monkeypatch):
    """Is set once a try at the lock has failed."""
    event = Event()

    def attempts(**options):
        for waited in base.attempts(**options):
            yield waited
            event.set()

    monkeypatch.setattr(database, "attempts", attempts)
    return event


@pytest.mark.parametrize("options", [{}, {"init_command": "PRAGMA journal_mode=WAL"}])
def test_a_view_that_reads_and_then_writes_is_not_failed(monkeypatch, write, tried, options):
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)
    with transaction.atomic():
        assert not Group.objects.exists()
        written = write()
        assert tried.wait(10)
        Group.objects.create(name="editors")
    connection.close()  # as at the end of a request
    written.result()
    assert (Group.objects.count(), Denial.objects.count()) == (1, 1)


def test_a_connection_that_stays_open_only_delays_a_write(monkeypatch, write, tried):
    monkeypatch.setattr(base, "PATIENCE", 0.05)
    assert not Denial.objects.exists()
    write().result()
    assert (tried.is_set(), Denial.objects.count()) == (True, 1)


@pytest.mark.parametrize(
    ("name", "value"), [("OPTIONS", {"transaction_mode": "IMMEDIATE"}), ("CONN_MAX_AGE", None)]
)
def test_a_write_does_not_wait_where_waiting_cannot_help(monkeypatch, write, tried, name, value):
    monkeypatch.setitem(connection.settings_dict, name, value)
    assert not Denial.objects.exists()
    write().result()
    assert (tried.is_set(), Denial.objects.count()) == (False, 1)
