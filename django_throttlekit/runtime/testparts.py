"""The parts that a runtime is built from under a test runner. docs/testing.md says what they do.

These parts start no thread, make no file, and use the test's own database connection.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from django.core.signals import request_finished, request_started
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

from django_throttlekit.audit.totals import Totals
from django_throttlekit.compat.wrapping import wrap_on_class
from django_throttlekit.conf import Config
from django_throttlekit.core.lazy import Lazy
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.overrides import bans
from django_throttlekit.runtime.config_reader import StoredConfig
from django_throttlekit.runtime.database import model
from django_throttlekit.runtime.loader import Loader
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.runtime.writer import Buffer, Writer
from django_throttlekit.stores import selection
from django_throttlekit.stores.base import Store
from django_throttlekit.stores.failover.failover import Failover, Result
from django_throttlekit.stores.memory import MemoryStore

if TYPE_CHECKING:  # production imports this module too, and may have no use for the ledger
    from django_throttlekit.quotas.inline import Traces


class RecordingFailover(Failover):
    """Notes each counter that it is asked about, so that a test's own can be deleted."""

    def __init__(self, stores: list[Store], on_error: str) -> None:
        super().__init__(stores, on_error, threaded=False)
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


scope = Scope()


class InlineWriter(Writer):
    """Writes before the request returns."""

    urgent = True

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        super().__init__(buffers)
        self._connection: BaseDatabaseWrapper | None = None
        request_started.connect(self._forget)
        request_finished.connect(self._write_held)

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


def _clear(clear_cache: Callable[..., object], *args: object, **kwargs: object) -> None:
    """Make a test's `cache.clear()` empty the counters too. A cache sends no signal for that."""
    scope.memory.clear()
    scope.ledger.get().erase()
    clear_cache(*args, **kwargs)


def _stores(config: Config) -> list[Store]:
    if server := selection.cache_server(config.cache, config.store_timeout, scope.namespace):
        return [server, scope.memory]
    wrap_on_class(selection.backend(config.cache), "clear", _clear)
    return [scope.memory]


class InlineRuntime(Runtime):
    def __init__(self, config: Config) -> None:
        from django_throttlekit.quotas.inline import InlineLedger

        stores = RecordingFailover(_stores(config), config.on_store_error)
        if scope.namespace:
            scope.used.append(stores)
        super().__init__(config, stores)
        ledger = InlineLedger(stores, scope.namespace, scope.ledger.get())
        self._ledger, self._catch_up = Lazy(lambda: ledger), ledger.catch_up
        self.loader = Loader(config.policies, stores)
        self.totals = Totals(config.audit_days)  # written only when a page of the admin reads them
        self.bans = bans.Bans(self.loader.announce)
        self.writer = InlineWriter([self.bans, self.audit, ledger])
        self.renewer.close()  # no thread renews the slots of a test

    def refresh(self) -> None:
        """Read before each request, so that a test's rows count and never outlive it."""
        self.metrics.look_for_provider()
        self._catch_up()
        try:
            self.loader.load()
        except Exception:  # each runner has its own way to refuse a test the database
            self.loader.install(StoredConfig(rows=[]))
