"""The audit under a test runner, where no thread may write and rows must exist on return."""

from contextlib import suppress
from typing import Any

from django.core.signals import request_finished, request_started
from django.db import connections, router

from django_throttlekit.db.access import model
from django_throttlekit.db.audit import Audit, Slot, Tally, write

_held: list[tuple[Any, dict[Slot, Tally]]] = []


def flush(audit: Audit, in_request: bool) -> None:
    batch, audit.buffer = audit.buffer, {}
    with suppress(Exception):  # each runner has its own way to refuse a test the database
        connection = connections[router.db_for_write(model("Denial"))]
        if not (in_request and connection.settings_dict["ATOMIC_REQUESTS"]):
            write(batch)
            return
        # The view's transaction may be rolled back, so wait until it is over.
        _held.append((connection, batch))
        request_started.connect(_forget)
        request_finished.connect(_write_held)


def _forget(**kwargs: Any) -> None:
    _held.clear()  # of a view that a test called directly


def _write_held(**kwargs: Any) -> None:
    while _held:
        connection, batch = _held.pop()
        # The async test client ends a request on another thread, outside the test's transaction.
        own, connections[connection.alias] = connections[connection.alias], connection
        connection.inc_thread_sharing()
        with suppress(Exception):
            write(batch)
        connection.dec_thread_sharing()
        connections[connection.alias] = own
