"""The one database connection that the workers of a host share."""

import time
import uuid
from contextlib import closing

import pytest
from django.db.utils import ConnectionHandler

from django_throttlekit.stores import host_lock as module
from django_throttlekit.stores.batching import Contended
from django_throttlekit.stores.host_lock import hang_up, host_lock
from tests.support.relay import Relay


@pytest.fixture
def place():
    return {"HOST": "", "PORT": "", "USER": "", "NAME": uuid.uuid4().hex}


@pytest.fixture
def connect(postgres, django_db_blocker):
    def opened(**more):
        connection = ConnectionHandler({"default": postgres.database(**more)})["default"]
        connection.ensure_connection()
        return connection

    with django_db_blocker.unblock():
        yield opened


def test_a_worker_waits_and_then_goes_ahead_of_one_that_is_frozen_with_the_host_lock(place):
    began = time.monotonic()
    with host_lock(place, lambda: 1), host_lock(place, lambda: 0.05):
        assert time.monotonic() - began >= 0.05


def test_a_worker_does_not_go_ahead_while_the_host_lock_changes_hands(place, monkeypatch):
    def another_worker_gets_it_first(file, patience):
        monkeypatch.undo()
        time.sleep(0.02)  # a file's time is only as fine as the kernel's tick
        with host_lock(place, lambda: 1):
            return False

    monkeypatch.setattr(module, "_lock", another_worker_gets_it_first)
    with pytest.raises(Contended), host_lock(place, lambda: 1):
        pass


def test_a_connection_is_no_longer_counted_once_we_have_hung_up(connect, postgres, monkeypatch):
    monkeypatch.setattr(module, "HANGING_UP", 30)
    connection = connect()
    with connection.cursor() as cursor:  # the process has these to drop before it ends
        cursor.execute("".join(f"CREATE TEMP TABLE t{n} (a text);" for n in range(500)))
    alive = f"SELECT 1 FROM pg_stat_activity WHERE pid = {connection.connection.info.backend_pid}"
    with closing(postgres.connect("postgres")) as watcher:
        assert watcher.execute(alive).fetchall()
        hang_up(connection)
        assert not watcher.execute(alive).fetchall()


def test_hanging_up_on_a_server_that_is_hung_or_gone_raises_nothing(connect, postgres):
    with Relay(postgres.port) as relay:
        hung, gone = connect(PORT=relay.port), connect(PORT=relay.port)
        with relay.stalled():
            hang_up(hung)
    gone.connection.close()
    hang_up(gone)
    assert (hung.connection, gone.connection) == (None, None)
