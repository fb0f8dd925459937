"""`throttlekit denials`."""

from argparse import ArgumentParser

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.audit import denial_search, export
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import parse_duration
from django_throttlekit.management.base import Options, Subcommand, add_client, clients, read
from django_throttlekit.models import Denial
from django_throttlekit.overrides import editing
from django_throttlekit.policies.options import whole
from django_throttlekit.support.clients import spelled


class Command(Subcommand):
    summary = gettext_lazy("List denials, newest first.")
    prints_json = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser, required=False)
        parser.add_argument("--since", help=_("how far back, such as 2h"))
        parser.add_argument("--limit", default="50")

    def handle(self, options: Options) -> None:
        rows = Denial.objects.order_by("-minute", "-id")
        for client in (named := clients(options)):
            rows = rows.filter(denial_search.about_any(client))
        if policy := editing.policy_name(options["policy"]):
            rows = rows.filter(policy=policy)
        if options["since"] is not None:
            rows = rows.filter(
                last_at__gte=moment(clock.now() - read("--since", parse_duration, options["since"]))
            )
        data = list(
            rows.values(*denial_search.FIELDS)[: read("--limit", whole, options["limit"], 1, 10**6)]
        )
        line = "{last_at:%Y-%m-%d %H:%M:%S%z}  {outcome}  {count}x  {policy}  {rate}  {subject}"
        line += "  {method} {route}"
        shown = spelled(named, (row["subject"] for row in data))
        lines = [
            line.format_map(
                {**row, "last_at": export.local(row["last_at"]), "subject": shown[row["subject"]]}
            )
            for row in data
        ]
        self.show(data, lines or [_("No denials.")])
