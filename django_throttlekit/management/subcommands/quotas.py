"""Adding to a quota, taking that back, and showing what is used."""

import re
from argparse import ArgumentParser
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.audit import export
from django_throttlekit.management.base import (
    Options,
    Subcommand,
    add_client,
    clients,
    read,
    target,
)
from django_throttlekit.models import QuotaGrant
from django_throttlekit.overrides import editing
from django_throttlekit.policies.options import whole
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.support import targets


class Grant(Subcommand):
    summary = gettext_lazy("Add to a client's quota, for this period or for good.")
    uses_counters = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("amount", help=_("how much to add"))
        add_client(parser)
        parser.add_argument("--reference", help=_("such as an invoice's number; it counts once"))
        parser.add_argument("--lasting", action="store_true", help=_("it never lapses"))

    def handle(self, options: Options) -> None:
        digits = re.sub(r"(?<=[0-9])[, _](?=[0-9]{3}(?![0-9]))", "", options["amount"])
        amount = read("amount", whole, digits, 1)
        if not (policy := editing.policy_name(options["policy"])):
            raise ValueError(_("Name the policy whose quota is to grow, with --policy."))
        reference, lasting = options["reference"], options["lasting"]
        row = quotas.grant(
            policy=policy, amount=amount, reference=reference, lasting=lasting, **_client(options)
        )
        if row is None:
            self.say(_("That reference has been granted already. Nothing was added."))
            return
        if lasting:
            done = _("Added %(amount)d, which never lapses. %(subject)s has %(credit)d of credit.")
        elif QuotaGrant.objects.filter(policy=policy, subject=row.subject, lasting=True).exists():
            done = _("Added %(amount)d until %(end)s. %(subject)s has %(credit)d of credit.")
        else:
            done = _(
                "Added %(amount)d. %(subject)s has used %(used)d, "
                "and has %(granted)d extra until %(end)s."
            )
        facts = {name: getattr(row, name) for name in ("subject", "used", "granted", "credit")}
        end = f"{export.local(row.ends_at):%Y-%m-%d %H:%M%z}"
        self.say(done % {**facts, "amount": amount, "end": end})


class Revoke(Subcommand):
    summary = gettext_lazy("Take back what is unspent of a grant.")
    uses_counters = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("reference", help=_("the reference that the grant was made with"))
        add_client(parser)

    def handle(self, options: Options) -> None:
        if not (policy := editing.policy_name(options["policy"])):
            raise ValueError(_("Name the policy of the grant, with --policy."))
        made = quotas.find_grant(policy=policy, reference=options["reference"], **_client(options))
        if taken := quotas.revoke(made):
            done = _("Took back %(taken)d of %(amount)d. %(subject)s has %(credit)d of credit.")
        else:
            done = _("Nothing is left of that grant. %(subject)s has %(credit)d of credit.")
        facts = {"taken": taken, "amount": made.amount, "subject": made.subject}
        self.say(done % {**facts, "credit": quotas.unspent(made.subject, policy)})


class Usage(Subcommand):
    summary = gettext_lazy("Show the use of quotas, by one client or by all.")
    prints_json = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser, required=False)
        parser.add_argument(
            "--period",
            help=_("the periods that start in a year, month or day, such as 2027-01"),
        )
        parser.add_argument("--grants", action="store_true", help=_("list the client's grants"))
        parser.add_argument("--csv", action="store_true", help=_("print CSV"))

    def handle(self, options: Options) -> None:
        if options["csv"] and self.json:
            raise ValueError(_("Give --csv or --json, not both."))
        names = [name for client in clients(options) for each in client for name in each if name]
        policy = options["policy"].strip()
        if not quotas.periods(policy=policy).exists():  # a policy's bills outlive it
            policy = editing.policy_name(policy)
        if options["user"] is not None:
            names += quotas.subjects_of(targets.one_user(options["user"]), policy)
        if options["grants"]:
            if not names or options["period"] is not None or options["csv"]:
                raise ValueError(_("--grants needs a client, and takes no --period or --csv."))
            made = [_grant_record(status) for status in quotas.grants(names, policy)]
            self.show(made, map(_grant_line, made) if made else [_("No grant is recorded.")])
            return
        found = quotas.periods(names or None, policy)
        if options["period"] is not None:
            start, end = _span(options["period"])
            found = found.filter(starts_at__gte=start, starts_at__lt=end)
        elif not names:
            found = quotas.present(policy=policy)
        records = quotas.records(found)
        if options["csv"]:
            for chunk in export.csv_chunks(quotas.FIELDS, (each.values() for each in records)):
                self.stdout.write(chunk, ending="")
        elif self.json:
            self.show(list(records), [])
        else:
            self.show(None, map(_line, records) if found.exists() else [_("No use is recorded.")])


def _client(options: Options) -> dict[str, Any]:
    """The arguments by which a grant is made and found again."""
    value, exact = options["key"] and options["key"].strip(), options["subject"] is not None
    return {"subject": target(options).subject, "value": value, "exact": exact}


def _line(record: dict[str, Any]) -> str:
    start, end = export.local(record["starts_at"]), export.local(record["ends_at"])
    figures = _("%(used)d used, %(granted)d granted, %(remaining)d left") % record
    if record["overage"]:
        figures += _(", %(overage)d in overage") % record
    words = record["policy"], record["rate"], figures, record["subject"], record["name"]
    return "  ".join([f"{start:%Y-%m-%d %H:%M} - {end:%Y-%m-%d %H:%M}", *words])


def _grant_record(status: quotas.GrantStatus) -> dict[str, Any]:
    names = "created_at", "ends_at", "policy", "subject", "reference", "amount", "revoked"
    return {**{name: getattr(status.grant, name) for name in names}, "left": status.left}


def _grant_line(record: dict[str, Any]) -> str:
    end = f"{export.local(record['ends_at']):%Y-%m-%d %H:%M}" if record["ends_at"] else _("lasting")
    figures = _("%(amount)d granted, %(revoked)d revoked, %(left)d left") % record
    words = record["policy"], figures, record["subject"], record["reference"] or ""
    return "  ".join([f"{export.local(record['created_at']):%Y-%m-%d %H:%M} - {end}", *words])


def _span(text: str) -> tuple[datetime, datetime]:
    """The start and end of a year, a month or a day, in the project's time zone."""
    zone = timezone.get_default_timezone() if settings.USE_TZ else None
    found = re.fullmatch(r"(2[0-9]{3})(?:[-/. ]([0-9]{1,2})(?:[-/. ]([0-9]{1,2}))?)?", text.strip())
    with suppress(ValueError):  # there is no such month or day
        if found:
            year, month, day = found.groups()
            start = datetime(int(year), int(month or 1), int(day or 1), tzinfo=zone)
            later = start + timedelta(1 if day else 31 if month else 366)
            return start, later if day else later.replace(day=1)
    reason = _("--period %r: Give a year, a month or a day, such as 2027-01 or 2027-01-15.")
    raise ValueError(reason % text)
