"""The parts that a runtime is built from under a test runner. docs/testing.md says what they do.

These parts start no thread, make no file, and use the test's own database connection.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from django.core.signals import request_finished, request_started
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

from django_throttlekit.audit.denial_buffer import Audit
from django_throttlekit.audit.reached import Reached
from django_throttlekit.audit.totals import Totals
from django_throttlekit.compat.testrunner import on_clear
from django_throttlekit.conf import Config
from django_throttlekit.core.lazy import Lazy
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.overrides import bans
from django_throttlekit.runtime.config_reader import StoredConfig
from django_throttlekit.runtime.database import model
from django_throttlekit.runtime.keywatch import KeyWatch
from django_throttlekit.runtime.loader import Loader
from django_throttlekit.runtime.metrics import Metrics
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.runtime.queue_time import QueueTime
from django_throttlekit.runtime.renewals import SlotRenewer
from django_throttlekit.runtime.writer import Buffer, Writer
from django_throttlekit.stores import selection
from django_throttlekit.stores.base import Store
from django_throttlekit.stores.failover.failover import Failover, Result
from django_throttlekit.stores.memory import MemoryStore

if TYPE_CHECKING:  # production imports this module too, and may have no use for the ledger
    from django_throttlekit.quotas.inline import Traces


class RecordingFailover(Failover):
    """Notes each counter that it is asked about, so that a test's own can be deleted."""

    def __init__(self, stores: list[Store], on_error: str, metrics: Metrics) -> None:
        super().__init__(stores, on_error, meter=metrics, threaded=False)
        self._touched: dict[str, Charge] = {}

    def run(self, op: Op, charges: Sequence[Charge]) -> Result:
        self._touched.update((charge.key, charge) for charge in charges)
        return super().run(op, charges)

    async def arun(self, op: Op, charges: Sequence[Charge]) -> Result:
        self._touched.update((charge.key, charge) for charge in charges)
        return await super().arun(op, charges)

    def delete_touched(self) -> None:
        if self._touched:
            self.reset(list(self._touched.values()))
            self.close()


def _new_traces() -> "Traces":
    from django_throttlekit.quotas.inline import Traces

    return Traces()


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What the tools of `django_throttlekit.testing` set around a test."""

    namespace: str = ""  # a prefix that keeps its counters apart
    limits_off: bool = False
    # The fields below outlive a change of settings, as the counters on a server would.
    memory: MemoryStore = field(default_factory=MemoryStore)
    ledger: Lazy["Traces"] = field(default_factory=lambda: Lazy(_new_traces))
    used: list[RecordingFailover] = field(default_factory=list)

    def applied_to(self, config: Config) -> Config:
        return replace(config, enabled=False) if self.limits_off else config


scope = Scope()


class InlineLoader(Loader):
    """Reads before each request, so that a test's rows count and never outlive it."""

    def refresh(self) -> None:
        try:
            self.load()
        except Exception:  # each runner has its own way to refuse a test the database
            self.install(StoredConfig(rows=[]))


class InlineWriter(Writer):
    """Writes before the request returns."""

    urgent = True

    def __init__(self, buffers: Sequence[Buffer], on_start: Callable[[], None]) -> None:
        super().__init__(buffers)
        self._on_start = on_start
        self._connection: BaseDatabaseWrapper | None = None
        request_started.connect(self._forget)
        request_finished.connect(self._write_held)

    def start(self) -> None:
        self._on_start()

    def write_now(self, in_request: bool) -> None:
        if not self.pending:
            return
        with suppress(LookupError):  # the app is not installed
            connection = connections[router.db_for_write(model("Denial"))]
            if in_request and connection.settings_dict["ATOMIC_REQUESTS"]:
                self._connection = connection  # the view's transaction may yet be rolled back
            else:
                self._write()

    def close(self) -> None:
        request_started.disconnect(self._forget)
        request_finished.disconnect(self._write_held)

    def _write(self) -> None:
        for buffer in self.buffers:
            with suppress(Exception):  # each runner has its own way to refuse a test the database
                buffer.flush()

    def _forget(self, **kwargs: object) -> None:
        self._connection = None  # of a view that a test called directly

    def _write_held(self, **kwargs: object) -> None:
        connection, self._connection = self._connection, None
        if connection:
            # The async test client ends a request on another thread, outside the transaction.
            own, connections[connection.alias] = connections[connection.alias], connection
            connection.inc_thread_sharing()
            self._write()
            connection.dec_thread_sharing()
            connections[connection.alias] = own


class IdleRenewer(SlotRenewer):
    def start(self) -> None:
        """No thread renews the slots of a test."""


def _empty_memory() -> None:
    scope.memory.clear()
    scope.ledger.get().erase()


def _stores(config: Config) -> list[Store]:
    if server := selection.cache_server(config.cache, config.store_timeout, scope.namespace):
        return [server, scope.memory]
    on_clear(selection.backend(config.cache), _empty_memory)
    return [scope.memory]


def for_tests(config: Config) -> Runtime:
    from django_throttlekit.quotas.inline import InlineLedger

    addressing, metrics, audit = config.addressing(), Metrics(), Audit(config.audit_days)
    stores = RecordingFailover(_stores(config), config.on_store_error, metrics)
    if scope.namespace:
        scope.used.append(stores)
    ledger = InlineLedger(stores, scope.namespace, scope.ledger.get())
    loader = InlineLoader(config.policies, stores)
    banned = bans.Bans(loader.announce)
    return Runtime(
        config=config,
        addressing=addressing,
        stores=stores,
        loader=loader,
        audit=audit,
        lazy_ledger=Lazy(lambda: ledger),
        totals=Totals(config.audit_days),  # written only when a page of the admin reads them
        keys=KeyWatch(),
        bans=banned,
        reached=Reached(stores),
        queue=QueueTime(addressing),
        writer=InlineWriter([banned, audit, ledger], on_start=ledger.catch_up),
        renewer=IdleRenewer(),
        metrics=metrics,
        at_start_up=lambda: None,  # the test runner has run the checks
        close_old_connections=lambda: None,  # that would end the test's transaction
    )
