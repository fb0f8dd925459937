"""The runtime, and the parts that it is built from in production."""

from collections.abc import Callable
from dataclasses import dataclass

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import close_old_connections

from django_throttlekit.audit.denial_buffer import Audit
from django_throttlekit.audit.summaries import Summariser
from django_throttlekit.audit.totals import Totals
from django_throttlekit.conf import Config
from django_throttlekit.policies.addresses import Addressing
from django_throttlekit.quotas.ledger import Ledger
from django_throttlekit.runtime.hosts import HostTrace
from django_throttlekit.runtime.keywatch import KeyWatch
from django_throttlekit.runtime.loader import Loader, PollingLoader
from django_throttlekit.runtime.metrics import Metrics
from django_throttlekit.runtime.renewals import SlotRenewer
from django_throttlekit.runtime.writer import BackgroundWriter, Writer
from django_throttlekit.stores.failover.denial_cache import DenialCache
from django_throttlekit.stores.failover.failover import Failover
from django_throttlekit.stores.selection import choose


@dataclass(frozen=True, slots=True, kw_only=True)
class Runtime:
    config: Config
    addressing: Addressing
    stores: Failover
    loader: Loader
    audit: Audit
    ledger: Ledger
    totals: Totals
    keys: KeyWatch
    writer: Writer
    renewer: SlotRenewer
    metrics: Metrics
    at_start_up: Callable[[], None]  # called as the middleware loads
    close_old_connections: Callable[[], None]  # for an entry point that is outside Django's handler

    def refresh(self) -> None:
        """Get ready for a request. It blocks, and is needed only while the loader is `stale`."""
        self.metrics.look_for_provider()
        self.writer.start()
        self.ledger.wake()  # first: once the loader is fresh, other requests do not come this way
        self.loader.refresh()

    def close(self) -> None:
        for part in self.writer, self.loader, self.renewer, self.stores:
            part.close()


def _raise_check_errors() -> None:
    """Gunicorn and uvicorn run no system checks."""
    if not apps.is_installed("django_throttlekit"):
        raise ImproperlyConfigured(
            'Add "django_throttlekit" to INSTALLED_APPS, and run migrate. Without its tables, '
            "quotas and denials are not kept."
        )
    for problem in checks.run_checks(tags=["throttlekit"]):
        if problem.is_serious() and not problem.is_silenced():
            raise ImproperlyConfigured(f"({problem.id}) {problem.msg}")


def in_production(config: Config) -> Runtime:
    metrics, audit = Metrics(), Audit(config.audit_days)
    stores = Failover(
        choose(config.cache, config.state_dir, config.store_timeout),
        config.on_store_error,
        meter=metrics,
        recent=DenialCache(),
    )
    ledger = Ledger(stores)
    loader = PollingLoader(config.policies, stores, on_poll=metrics.look_for_provider)
    totals = Totals(config.audit_days, due_now=lambda: writer.stopping or not loader.in_use)
    writer: Writer = BackgroundWriter(
        [audit, ledger, totals],
        in_use=lambda: loader.in_use,
        chores=[HostTrace(stores.primary.store).leave, Summariser().work],
    )
    return Runtime(
        config=config,
        addressing=config.addressing(),
        stores=stores,
        loader=loader,
        audit=audit,
        ledger=ledger,
        totals=totals,
        keys=KeyWatch(),
        writer=writer,
        renewer=SlotRenewer(),
        metrics=metrics,
        at_start_up=_raise_check_errors,
        close_old_connections=close_old_connections,
    )
