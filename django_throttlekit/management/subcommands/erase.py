"""`throttlekit erase`."""

from argparse import ArgumentParser

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand
from django_throttlekit.support import clients, erasure, targets
from django_throttlekit.support.targets import Target


class Command(Subcommand):
    summary = gettext_lazy("Delete a person's denials, overrides, ledger rows and history.")
    uses_counters = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        who = parser.add_mutually_exclusive_group(required=True)
        who.add_argument("--user", help=_("a user's name, email or ID"))
        who.add_argument("--subject", help=_("a subject, such as user:42 of a deleted user"))

    def handle(self, options: Options) -> None:
        if options["user"] is not None:
            target = targets.of_user(options["user"])
        else:
            target = Target(options["subject"].strip())
        client = clients.load(target)
        self.say(*erasure.at_stake(client))
        self.say(erasure.erase(client))
