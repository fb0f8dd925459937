"""The runtime, and the parts that it is built from in production."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import close_old_connections

from django_throttlekit.audit import summaries
from django_throttlekit.audit.denial_buffer import Audit
from django_throttlekit.audit.reached import Reached
from django_throttlekit.audit.totals import Totals
from django_throttlekit.conf import Config
from django_throttlekit.core.background import Periodic
from django_throttlekit.core.lazy import Lazy
from django_throttlekit.overrides import bans
from django_throttlekit.policies.addresses import Addressing
from django_throttlekit.quotas import rows
from django_throttlekit.quotas.spool import Spool
from django_throttlekit.runtime.hosts import HostTrace
from django_throttlekit.runtime.keywatch import KeyWatch
from django_throttlekit.runtime.loader import Loader, PollingLoader
from django_throttlekit.runtime.metrics import Metrics
from django_throttlekit.runtime.queue_time import QueueTime
from django_throttlekit.runtime.renewals import SlotRenewer
from django_throttlekit.runtime.writer import BackgroundWriter, Writer
from django_throttlekit.stores.failover.denial_cache import DenialCache
from django_throttlekit.stores.failover.failover import Failover
from django_throttlekit.stores.selection import choose

if TYPE_CHECKING:
    from django_throttlekit.quotas.ledger import Ledger

PRUNE = 3600.0  # seconds between prunings of each table
FOLLOW, LOOK_FOR_FILES = 0.4, 2.0  # seconds between looks at the ledger's cursor, and at STATE_DIR


@dataclass(frozen=True, slots=True, kw_only=True)
class Runtime:
    config: Config
    addressing: Addressing
    stores: Failover
    loader: Loader
    audit: Audit
    lazy_ledger: Lazy["Ledger"]
    totals: Totals
    keys: KeyWatch
    bans: bans.Bans
    reached: Reached
    queue: QueueTime
    writer: Writer
    renewer: SlotRenewer
    metrics: Metrics
    at_start_up: Callable[[], None]  # called as the middleware loads
    close_old_connections: Callable[[], None]  # for an entry point that is outside Django's handler

    @property
    def ledger(self) -> "Ledger":
        """The ledger, which is loaded when the process first meets a quota."""
        return self.lazy_ledger.get()

    def refresh(self) -> None:
        """Get ready for a request. It blocks, and is needed only while the loader is `stale`."""
        self.metrics.look_for_provider()
        self.writer.start()
        if ledger := self.lazy_ledger.built:
            ledger.wake()  # first: once the loader is fresh, other requests do not come this way
        self.loader.refresh()

    def close(self) -> None:
        for part in self.writer, self.loader, self.renewer, self.queue, self.stores:
            part.close()


def _raise_check_errors() -> None:
    """Raise the first error of our system checks, since gunicorn and uvicorn run none."""
    if not apps.is_installed("django_throttlekit"):
        raise ImproperlyConfigured(
            'Add "django_throttlekit" to INSTALLED_APPS, and run migrate. Without its tables, '
            "quotas and denials are not kept."
        )
    for problem in checks.run_checks(tags=["throttlekit"]):
        if problem.is_serious() and not problem.is_silenced():
            raise ImproperlyConfigured(f"({problem.id}) {problem.msg}")


def in_production(config: Config) -> Runtime:
    addressing, metrics, audit = config.addressing(), Metrics(), Audit(config.audit_days)
    stores = Failover(
        choose(config.cache, config.state_dir, config.store_timeout),
        config.on_store_error,
        meter=metrics,
        denial_cache=DenialCache(),
    )
    loader = PollingLoader(config.policies, stores, on_poll=metrics.look_for_provider)
    totals = Totals(config.audit_days, due_now=lambda: writer.stopping or not loader.in_use)
    banned = bans.Bans(loader.announce)
    spool = Spool(config.state_dir)

    def write_left_behind() -> None:
        if spool.has_files():
            lazy_ledger.get().write_left_behind()

    writer: BackgroundWriter = BackgroundWriter(
        [banned, audit, totals],
        in_use=lambda: loader.in_use,
        chores=[
            Periodic(write_left_behind, LOOK_FOR_FILES),
            Periodic(audit.prune, PRUNE),
            Periodic(rows.prune, PRUNE),
            Periodic(totals.prune, PRUNE),
            Periodic(bans.prune, bans.PRUNE),
            HostTrace(stores.primary.store).leave,
            Periodic(summaries.keep_up, summaries.INTERVAL),
        ],
    )

    def load_ledger() -> "Ledger":
        from django_throttlekit.quotas.ledger import Ledger

        ledger = Ledger(stores, write_now=lambda: writer.write_now(in_request=False), spool=spool)
        writer.add(ledger, Periodic(ledger.poll, FOLLOW), ledger.save)
        return ledger

    lazy_ledger = Lazy(load_ledger)
    return Runtime(
        config=config,
        addressing=addressing,
        stores=stores,
        loader=loader,
        audit=audit,
        lazy_ledger=lazy_ledger,
        totals=totals,
        keys=KeyWatch(),
        bans=banned,
        reached=Reached(stores),
        queue=QueueTime(addressing),
        writer=writer,
        renewer=SlotRenewer(),
        metrics=metrics,
        at_start_up=_raise_check_errors,
        close_old_connections=close_old_connections,
    )
