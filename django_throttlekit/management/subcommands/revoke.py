"""`throttlekit revoke`."""

from argparse import ArgumentParser

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand, add_client, target
from django_throttlekit.overrides import editing
from django_throttlekit.quotas import operations as quotas


class Command(Subcommand):
    summary = gettext_lazy("Take back what is unspent of a grant.")
    uses_counters = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("reference", help=_("the reference that the grant was made with"))
        add_client(parser)

    def handle(self, options: Options) -> None:
        if not (policy := editing.policy_name(options["policy"])):
            raise ValueError(_("Name the policy of the grant, with --policy."))
        value = options["key"] and options["key"].strip()
        subject, exact = target(options).subject, options["subject"] is not None
        made = quotas.find_grant(subject, policy, options["reference"], value=value, exact=exact)
        if taken := quotas.revoke(made):
            done = _("Took back %(taken)d of %(amount)d. %(subject)s has %(credit)d of credit.")
        else:
            done = _("Nothing is left of that grant. %(subject)s has %(credit)d of credit.")
        facts = {"taken": taken, "amount": made.amount, "subject": made.subject}
        self.say(done % {**facts, "credit": quotas.unspent(made.subject, policy)})
