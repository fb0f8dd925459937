"""`throttlekit grant`."""

import re
from argparse import ArgumentParser

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.audit import export
from django_throttlekit.management.base import Options, Subcommand, add_client, read, target
from django_throttlekit.models import QuotaGrant
from django_throttlekit.overrides import editing
from django_throttlekit.policies.options import whole
from django_throttlekit.quotas import operations as quotas


class Command(Subcommand):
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
        value = options["key"] and options["key"].strip()
        subject, exact = target(options).subject, options["subject"] is not None
        row = quotas.grant(
            subject,
            policy,
            amount,
            options["reference"],
            lasting=options["lasting"],
            value=value,
            exact=exact,
        )
        if row is None:
            self.say(_("That reference has been granted already. Nothing was added."))
            return
        if options["lasting"]:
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
