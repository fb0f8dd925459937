"""`throttlekit prune`."""

from argparse import ArgumentParser

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.audit import denial_buffer
from django_throttlekit.management.base import Options, Subcommand, read
from django_throttlekit.overrides import bans
from django_throttlekit.policies.options import whole
from django_throttlekit.quotas import rows
from django_throttlekit.runtime.lifetime import current_runtime


class Command(Subcommand):
    summary = gettext_lazy("Delete old denials, bans and quota periods now.")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--days", help=_("the days of denials to keep; by default AUDIT_DAYS"))

    def handle(self, options: Options) -> None:
        given = options["days"]
        days = (
            current_runtime().config.audit_days
            if given is None
            else read("--days", whole, given, 0, 3660)
        )
        total = sum(iter(lambda: denial_buffer.prune(days, denial_buffer.PRUNE_BATCH), 0))
        self.say(_("Denials deleted: %d.") % total)
        while bans.prune():
            pass
        if expired := sum(iter(rows.prune, 0)):
            self.say(_("Rows of the ledger deleted: %d.") % expired)
