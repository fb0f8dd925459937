"""Health checks: quick warnings for the admin's pages, and a full report for `doctor`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from django.apps import apps
from django.core import checks
from django.db import connections, router, transaction
from django.db.migrations.executor import MigrationExecutor
from django.utils.translation import gettext as _

from django_throttlekit.audit import denial_buffer
from django_throttlekit.core import clock
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.models import Denial
from django_throttlekit.policies.editing import failures
from django_throttlekit.runtime import hosts
from django_throttlekit.runtime.database import UNUSABLE, session, writing
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores.base import PROBE, Busy, Store, StoreError

_APP = "django_throttlekit"


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    store: str
    reach: str  # "hosts", "host" or "process"
    database: str  # the alias that holds our tables
    vendor: str
    proxies: int | list[str] | None
    proxies_from: str  # the setting that gave them
    faults: list[str]
    warnings: list[str]


def warnings() -> list[str]:
    """What makes limits wrong at this moment, in plain words. It costs a few small queries."""
    return [*_outage(), *_shared_proxy(), *_hosts_alone(), *failures.warnings()]


def _outage() -> Iterator[str]:
    breaker, mode = current_runtime().stores.primary, current_runtime().config.on_store_error
    if breaker.error:
        meanwhile = {
            "local": _("each host counts by itself"),
            "allow": _("requests are not limited"),
            "deny": _("limited requests are refused"),
        }
        yield _(
            "The %(store)s store is down. Until it is back, %(meanwhile)s, unless their policy "
            "says otherwise."
        ) % {"store": breaker.store.name, "meanwhile": meanwhile[mode]}


def _shared_proxy() -> Iterator[str]:
    if subject := current_runtime().addressing.shared_proxy:
        text = _(
            "Several visitors are counted as one client, %s, because they come through a proxy. "
            "Set THROTTLEKIT['TRUSTED_PROXIES'] to the number of proxies in front of the site, "
            "and 'CLIENT_IP_HEADER' if they do not use X-Forwarded-For."
        )
        yield text % subject


def _hosts_alone() -> Iterator[str]:
    names = []
    if current_runtime().stores.primary.store.reach == "host":
        with suppress(*UNUSABLE):  # a page that needs the database will say so itself
            names = hosts.counting_alone()
    if names:
        yield _(
            "Several hosts serve this site (%s), and each counts by itself, so a client gets "
            "every limit once from each. Give them a cache that they share, such as Redis."
        ) % ", ".join(names)


def examine() -> Report:
    """Try the store and the database. It leaves nothing behind in the database."""
    runtime = current_runtime()
    config, store = runtime.config, runtime.stores.primary.store
    alias = router.db_for_write(Denial)
    found = checks.run_checks(tags=["throttlekit"], include_deployment_checks=True)
    notes = [f"({note.id}) {note.msg}" for note in found if not note.is_silenced()]
    for fallback in runtime.stores.all[1:]:
        notes += [_("In an outage: %s") % fault for fault in fallback.store.diagnose()]
    if not config.enabled:
        notes.append(_("THROTTLEKIT['ENABLED'] is off, so nothing is limited."))
    proxies = config.trusted_proxies
    return Report(
        store=store.name,
        reach=store.reach,
        database=alias,
        vendor=connections[alias].vendor,
        proxies=list(map(str, proxies)) if isinstance(proxies, tuple) else proxies,
        proxies_from=config.proxies_from,
        faults=[*_store_faults(store), *_database_faults(alias), *_hosts_alone()],
        warnings=notes,
    )


def _store_faults(store: Store) -> list[str]:
    if faults := store.diagnose():
        return faults
    try:
        store.run(Op.HIT, [Charge("doctor", PROBE)])
    except StoreError as error:
        reason = _("The %(store)s store cannot count (%(error)s).")
        return [reason % {"store": store.name, "error": error}]
    except Busy:
        return [_("The %s store is too busy to answer.") % store.name]
    return []


def _database_faults(alias: str) -> Iterator[str]:
    step = _("The database cannot be reached (%s).")
    try:
        if missing := _unapplied(alias):
            yield _("Some migrations are not applied (%s). Run migrate.") % ", ".join(missing)
            return
        step = _("One of our tables cannot be read (%s).")
        for model in apps.get_app_config(_APP).get_models():
            with session(model.__name__) as rows:
                rows.first()
        problems = current_runtime().loader.load().problems.values()
        yield from (_("A stored policy is skipped: %s") % problem.text for problem in problems)
        step = _("Our tables cannot be written (%s).")
        _write_and_undo()
    except UNUSABLE as error:
        yield step % str(error).strip().partition("\n")[0]


def _unapplied(alias: str) -> list[str]:
    with session("Denial"):  # for its connect timeout
        executor = MigrationExecutor(connections[alias])
    plan = executor.migration_plan(executor.loader.graph.leaf_nodes(_APP))
    return [migration.name for migration, _backwards in plan]


def _write_and_undo() -> None:
    trial = denial_buffer.Audit(days=1)
    trial.record("doctor", "global", Denial.Outcome.DENIED, clock.now(), dict)
    with writing("Denial") as denials:
        trial.flush()
        denials.filter(policy="doctor").delete()
        transaction.set_rollback(True, denials.db)
