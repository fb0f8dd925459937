"""`throttlekit unblock`."""

from argparse import ArgumentParser
from functools import reduce
from operator import or_

from django.core.management.base import CommandError
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand, add_client, clients
from django_throttlekit.models import Override
from django_throttlekit.overrides import editing, effects


class Command(Subcommand):
    summary = gettext_lazy("Remove a client's blocks.")

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser)
        parser.add_argument("--all", action="store_true", help=_("remove its other overrides too"))

    def handle(self, options: Options) -> None:
        [client] = clients(options)
        found = Override.objects.filter(reduce(or_, map(editing.naming, client)))
        if policy := options["policy"].strip():
            # An override can outlive its policy.
            exact = found.filter(policy=policy)
            found = exact if exact else found.filter(policy=editing.policy_name(policy))
        removed, _counts = (found if options["all"] else found.filter(action="block")).delete()
        subject, still = client[0].subject, effects.still_blocked(client)
        if not removed:
            raise CommandError(" ".join([_("%s has no such override.") % subject, *still]))
        done = _("Removed for %(subject)s: %(count)d.") % {"subject": subject, "count": removed}
        self.say(done, *still)
