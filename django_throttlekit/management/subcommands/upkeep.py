"""Checking the store and the database, and deleting old rows."""

from argparse import ArgumentParser
from collections.abc import Iterator
from dataclasses import asdict

from django.core.management.base import CommandError
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.audit import denial_buffer
from django_throttlekit.management.base import Options, Subcommand, read
from django_throttlekit.overrides import bans
from django_throttlekit.policies.options import whole
from django_throttlekit.quotas import rows
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import health


class Doctor(Subcommand):
    summary = gettext_lazy("Try the store and the database, and say what is wrong.")
    prints_json = True

    def handle(self, options: Options) -> None:
        report = health.examine()
        self.show({"ok": not report.faults, **asdict(report)}, _lines(report))
        if report.faults:
            raise CommandError(_("Faults found: %d.") % len(report.faults))


def _lines(report: health.Report) -> Iterator[str]:
    stores = {
        "hosts": _("Store: %s, shared by all hosts"),
        "host": _("Store: %s, shared by the workers of this host"),
        "process": _("Store: %s, in this process alone"),
    }
    yield stores[report.reach] % report.store
    yield _("Database: %(database)s, on %(vendor)s") % asdict(report)
    if report.proxies is None:
        yield _("Proxies: not declared")
    else:
        yield _("Proxies: %(proxies)s, from %(proxies_from)s") % asdict(report)
    yield from (_("Warning: %s") % text for text in report.warnings)
    yield from (_("Fault: %s") % text for text in report.faults)
    if not report.faults:
        yield _("The store and the database work.")


class Prune(Subcommand):
    summary = gettext_lazy("Delete old denials, bans and quota periods now.")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--days", help=_("the days of denials to keep; by default AUDIT_DAYS"))

    def handle(self, options: Options) -> None:
        if options["days"] is None:
            days = current_runtime().config.audit_days
        else:
            days = read("--days", whole, options["days"], 0, 3660)
        total = sum(iter(lambda: denial_buffer.prune(days, denial_buffer.PRUNE_BATCH), 0))
        self.say(_("Denials deleted: %d.") % total)
        while bans.prune():
            pass
        if expired := sum(iter(rows.prune, 0)):
            self.say(_("Rows of the ledger deleted: %d.") % expired)
