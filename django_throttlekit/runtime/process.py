"""The runtime, and its parts in production. `testparts.py` has those under a test runner."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import close_old_connections

from django_throttlekit.audit import summaries
from django_throttlekit.audit.denial_buffer import Audit
from django_throttlekit.audit.reached import Reached
from django_throttlekit.audit.totals import Totals
from django_throttlekit.compat.servers import at_worker_exit
from django_throttlekit.conf import Config
from django_throttlekit.core.background import Periodic
from django_throttlekit.core.lazy import Lazy
from django_throttlekit.overrides import bans
from django_throttlekit.quotas import rows
from django_throttlekit.quotas.spool import Spool
from django_throttlekit.runtime import hosts
from django_throttlekit.runtime.keywatch import KeyWatch
from django_throttlekit.runtime.loader import Loader, PollingLoader
from django_throttlekit.runtime.queue_time import QueueTime
from django_throttlekit.runtime.renewals import SlotRenewer
from django_throttlekit.runtime.writer import BackgroundWriter, Writer
from django_throttlekit.stores.failover.failover import Failover
from django_throttlekit.stores.selection import choose

if TYPE_CHECKING:
    from django_throttlekit.quotas.ledger import Ledger

PRUNE = 3600.0  # seconds between prunings of each table
FOLLOW, LOOK_FOR_FILES = 0.4, 2.0  # seconds between looks at the ledger's cursor, and at STATE_DIR


class Runtime:
    """The parts that a process has anywhere. A subclass builds those that are only named here."""

    loader: Loader
    totals: Totals
    bans: bans.Bans
    writer: Writer
    _ledger: Lazy["Ledger"]

    def __init__(self, config: Config, stores: Failover) -> None:
        self.config, self.stores, self.metrics = config, stores, stores.metrics
        self.addressing = config.addressing()
        self.audit = Audit(config.audit_days)
        self.keys = KeyWatch()
        self.reached = Reached(stores)
        self.queue = QueueTime(self.addressing)
        self.renewer = SlotRenewer()

    @property
    def ledger(self) -> "Ledger":
        """The ledger, which is loaded when the process first meets a quota."""
        return self._ledger.get()

    def refresh(self) -> None:
        """Get ready for a request. It blocks, and is needed only while the loader is `stale`."""
        raise NotImplementedError

    def at_start_up(self) -> None:
        """Called as the middleware loads. A test runner has run the checks by then."""

    def close_old_connections(self) -> None:
        """Called by an entry point outside Django's handler. A test keeps its transaction."""

    def close(self) -> None:
        for part in self.writer, self.loader, self.renewer, self.queue, self.stores:
            part.close()


class ProductionRuntime(Runtime):
    loader: PollingLoader
    writer: BackgroundWriter

    def __init__(self, config: Config, last_job: Callable[[], None]) -> None:
        """`last_job` is run at the end of a pool's worker, which skips `atexit`."""
        chosen = choose(config.cache, config.state_dir, config.store_timeout)
        stores = Failover(chosen, config.on_store_error, cache_denials=True)
        super().__init__(config, stores)
        self._last_job = last_job
        self._spool, self._ledger = Spool(config.state_dir), Lazy(self._load_ledger)
        self.loader = PollingLoader(config.policies, stores, on_poll=self.metrics.look_for_provider)
        self.totals = Totals(
            config.audit_days, due_now=lambda: self.writer.stopping or not self.loader.in_use
        )
        self.bans = bans.Bans(self.loader.announce)
        self.writer = BackgroundWriter(
            [self.bans, self.audit, self.totals],
            in_use=lambda: self.loader.in_use,
            chores=[
                Periodic(self._write_left_behind, LOOK_FOR_FILES),
                Periodic(self.audit.prune, PRUNE),
                Periodic(rows.prune, PRUNE),
                Periodic(self.totals.prune, PRUNE),
                Periodic(bans.prune, bans.PRUNE),
                Periodic(lambda: hosts.trace(chosen[0]), hosts.EVERY, first=hosts.FIRST),
                Periodic(summaries.keep_up, summaries.INTERVAL),
            ],
        )

    def refresh(self) -> None:
        self.metrics.look_for_provider()
        if self.writer.thread.start():
            at_worker_exit(self._last_job)
        if ledger := self._ledger.built:
            ledger.wake()  # first: once the loader is fresh, other requests do not come this way
        self.loader.refresh()

    def at_start_up(self) -> None:
        """Raise the first error of our system checks, since gunicorn and uvicorn run none."""
        if not apps.is_installed("django_throttlekit"):
            raise ImproperlyConfigured(
                'Add "django_throttlekit" to INSTALLED_APPS, and run migrate. Without its tables, '
                "quotas and denials are not kept."
            )
        for problem in checks.run_checks(tags=["throttlekit"]):
            if problem.is_serious() and not problem.is_silenced():
                raise ImproperlyConfigured(f"({problem.id}) {problem.msg}")

    def close_old_connections(self) -> None:
        close_old_connections()

    def _load_ledger(self) -> "Ledger":
        from django_throttlekit.quotas.ledger import Ledger

        write_now = partial(self.writer.write_now, in_request=False)
        ledger = Ledger(self.stores, write_now=write_now, spool=self._spool)
        self.writer.add(ledger, Periodic(ledger.poll, FOLLOW), ledger.save)
        return ledger

    def _write_left_behind(self) -> None:
        if self._spool.has_files():
            self.ledger.write_left_behind()
